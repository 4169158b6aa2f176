# GRPO on LIBERO-Spatial from SimpleVLA-RL's OpenVLA-OFT, which was cloned from one demonstration of each task. It needs a
# GPU. The figures are from RLinf's libero_spatial_grpo_openvlaoft.yaml and model/openvla_oft.yaml.
# See docs/guides/openvla.md for what differs from RLinf, and for what has been run.
env: {name: libero, suite: spatial, cameras: [image], max_steps: 512, workers: 16}
policy:
  name: openvla
  variant: oft
  model: Haozhan72/Openvla-oft-SFT-libero-spatial-traj1
  unnorm_key: libero_spatial_no_noops
  chunk: 8
  temperature: 1.6
  resize: lanczos
  center_crop: true
  gripper: binary_negated
  lora_rank: 32
control: {num_envs: 64, reward: success, micro_batch_size: 16, adam_eps: 1e-8}
loop:
  iterations: 1000
  batch_size: 128
  group_size: 8
  advantage: {name: grpo, scale_by_std: true}
  loss: {name: ppo, clip_low_threshold: 0.8, clip_high_threshold: 1.28, dual_clip: 3.0}
  epochs: 1
  num_substeps: 4
  learning_rate: 2e-5
  weight_decay: 0.01
  max_grad_norm: 1.0
eval: {every_steps: 25, max_tasks: 500}
checkpoint: {every_steps: 25}
