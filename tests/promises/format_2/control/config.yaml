seed: 0
output_dir: /tmp/sapwood-format/control
model:
  init_from: null
  device: cpu
policy:
  name: mlp
  hidden:
  - 4
  chunk: 1
  std: 1.0
  learn_std: true
  normalize: true
env:
  name: gymnasium
  id: CartPole-v1
  kwargs: null
  workers: 0
  pixels: null
  kept_state: 0
  instruction_key: null
  nested_frames: false
loop:
  iterations: 2
  batch_size: 2
  group_size: 1
  balance_classes: false
  num_substeps: 1
  epochs: 1
  advantage:
    name: gae
    gamma: 0.99
    lam: 0.95
  loss:
    name: ppo
    clip_low_threshold: 0.8
    clip_high_threshold: 1.2
    dual_clip: null
  normalize_advantages: true
  aggregation: token_mean
  entropy_coef: 0.0
  value_coef: 0.5
  value_clip: 0.2
  max_refills: 0
  max_staleness: 0
  length_penalty: 0.0
  beta_kl: 0.0
  kl_mode: reward
  kl_target: null
  learning_rate: 0.0003
  lr_schedule: constant
  warmup_steps: 0
  max_grad_norm: 0.5
  weight_decay: 0.0
control:
  horizon: 8
  num_envs: null
  max_episode_steps: 10000
  reward: environment
  scale_rewards: true
  demonstrations: null
  demonstration_columns: {}
  expert_episodes: 0
  expert_noise: 0.0
  micro_batch_size: null
  critic_learning_rate: null
  adam_beta2: 0.999
  adam_eps: 1.0e-05
  world_model: null
eval:
  every_steps: 10
  max_tasks: 2
  temperature: 0.0
  samples: 1
  gifs: 0
checkpoint:
  every_steps: 10
  keep_last: 3
  keep_best: false
rollouts:
  max_mb: 200.0
  timeout_seconds: 3600.0
log:
  every_steps: 1
  tensorboard: false
  wandb_project: null
