# Clones a small π0 from a LeRobot data set. benchmarks/pi0_reach.py writes both, and then runs pi0_reach_grpo.yaml.
output_dir: ../../runs/pi0_reach/clone
env: {name: metaworld, task: reach-v3}
policy: {name: pi0, model: ../../runs/pi0_reach/model, instruction: reach the goal}
control:
  demonstrations: ../../runs/pi0_reach/data
  max_episode_steps: 60
  num_envs: 1
  micro_batch_size: 512
  adam_eps: 1e-8
loop: {iterations: 30, batch_size: 8, num_substeps: 1, epochs: 20, learning_rate: 2e-3, lr_schedule: cosine}
eval: {every_steps: 0}
