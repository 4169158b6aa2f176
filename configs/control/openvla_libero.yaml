# PPO on LIBERO-Spatial from OpenVLA's own fine-tuned model. It needs a GPU. RLinf has no LIBERO config for plain OpenVLA,
# so the algorithm's figures are from its maniskill_ppo_openvla.yaml, and the time limit from its env/libero_spatial.yaml.
# See docs/guides/openvla.md for what differs from RLinf, and for what has been run.
env: {name: libero, suite: spatial, cameras: [image], max_steps: 240, workers: 16}
policy:
  name: openvla
  model: openvla/openvla-7b-finetuned-libero-spatial
  unnorm_key: libero_spatial
  resize: lanczos
  center_crop: true
  gripper: binary_negated
  lora_rank: 32
control: {horizon: null, num_envs: 64, reward: success, scale_rewards: false, micro_batch_size: 16, adam_eps: 1e-8}
loop:
  iterations: 1000
  batch_size: 128
  advantage: {name: gae, gamma: 0.99, lam: 0.95}
  loss: {name: ppo, dual_clip: 3.0}
  epochs: 1
  num_substeps: 32
  learning_rate: 1e-4
  weight_decay: 0.01
  max_grad_norm: 10.0
  value_coef: 1.0
eval: {every_steps: 40, max_tasks: 500}
checkpoint: {every_steps: 40}
