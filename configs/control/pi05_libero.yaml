# PPO on LIBERO-Spatial from LeRobot's π0.5, with the settings of RLinf's libero_spatial_ppo_openpi_pi05. It needs a GPU.
# See docs/guides/pi0.md for what differs from RLinf, and for what has been run.
env: {name: libero, suite: spatial, max_steps: 240, workers: 16}
policy: {name: pi05, model: lerobot/pi05_libero_finetuned_v044, chunk: 5, steps: 3, noise_level: 0.5, pad_state: false}
control:
  horizon: null
  num_envs: 64
  reward: success
  scale_rewards: false
  micro_batch_size: 64
  critic_learning_rate: 1e-4
  adam_beta2: 0.95
  adam_eps: 1e-8
loop:
  iterations: 1000
  batch_size: 512
  advantage: {name: gae, gamma: 0.99, lam: 0.95}
  loss: {name: ppo, dual_clip: 3.0}
  epochs: 1
  num_substeps: 12
  learning_rate: 5e-6
  weight_decay: 0.01
  max_grad_norm: 1.0
  value_coef: 1.0
eval: {every_steps: 40, max_tasks: 500}
checkpoint: {every_steps: 40}
