# GRPO by flow-SDE on Meta-World's dense reward, from the policy that pi0_reach_clone.yaml leaves.
model: {init_from: ../../runs/pi0_reach/clone}
env: {name: metaworld, task: reach-v3, workers: 2}
policy: {name: pi0, model: ../../runs/pi0_reach/model, instruction: reach the goal, noise_level: 1.0}
control: {max_episode_steps: 60, num_envs: 16, micro_batch_size: 512, adam_eps: 1e-8}
loop:
  advantage: grpo
  iterations: 100
  batch_size: 16
  group_size: 4
  num_substeps: 4
  epochs: 2
  learning_rate: 2e-4
  lr_schedule: linear
eval: {every_steps: 50, max_tasks: 100}
