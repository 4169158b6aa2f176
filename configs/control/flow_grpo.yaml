# GRPO on success alone, over the denoising paths of the policy that flow_clone.yaml leaves.
model: {init_from: ../../runs/flow_clone}
env: {name: metaworld, task: push-v3, workers: 2}
policy: {name: flow, chunk: 4, steps: 4, std: 0.3}
control: {reward: success, max_episode_steps: 100}
loop: {advantage: grpo, iterations: 60, batch_size: 16, group_size: 4, num_substeps: 4, epochs: 4, lr_schedule: linear}
eval: {every_steps: 20, max_tasks: 100}
checkpoint: {every_steps: 20}
