# PPO on ManiSkill's PushCube, on the CPU. docs/guides/control.md says how to get the Vulkan device that it needs.
env: {name: maniskill, id: PushCube-v1, workers: 2, kwargs: {control_mode: pd_ee_delta_pos}}
policy: {hidden: [128, 128], std: 0.6}
control: {horizon: 250}
loop: {iterations: 160, num_substeps: 16, epochs: 8, learning_rate: 5e-4, lr_schedule: linear, advantage: {gamma: 0.8, lam: 0.9}}
eval: {every_steps: 40, max_tasks: 100}
checkpoint: {every_steps: 40}
