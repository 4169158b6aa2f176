seed: 0
output_dir: /tmp/sapwood-format/service/jobs/job_2ce464c476c56d21/run
model:
  name: /tmp/sapwood-format/model
  init_from: null
  lora_rank: 2
  lora_alpha: 32.0
  lora_attention: true
  lora_mlp: true
  lora_head: false
  lora_experts: auto
  lora_routers: false
  quantization: null
  device: cpu
  dtype: auto
  share_prefixes: true
  gradient_checkpointing: false
  token_budget: auto
  kv_cache_gb: auto
  activation_cache_gb: auto
  max_seq_length: null
  image_size: null
  cuda_graphs: auto
  fast_paths: true
env:
  name: dataset
  path: /tmp/sapwood-format/service/jobs/job_2ce464c476c56d21/data.csv
  system: null
  prompt: null
  answer: null
  image: null
  image_folder: null
  choices:
  - y
  - n
  reward:
    name: exact_match
  holdout: 0.25
  encoding: utf-8
  split: train
  test_path: null
  test_split: null
  test_encoding: null
  test_image_folder: null
loop:
  iterations: 2
  batch_size: 2
  group_size: 8
  balance_classes: false
  num_substeps: 1
  epochs: 1
  advantage:
    name: gae
    gamma: 1.0
    lam: 0.95
  loss:
    name: ppo
    clip_low_threshold: 0.8
    clip_high_threshold: 1.2
    dual_clip: null
  normalize_advantages: false
  aggregation: token_mean
  entropy_coef: 0.0
  value_coef: 0.5
  value_clip: 0.2
  max_refills: 0
  max_staleness: 0
  tis_cap: auto
  mask_cut_off: false
  length_penalty: 0.0
  beta_kl: 0.01
  kl_mode: reward
  kl_target: null
  learning_rate: 0.03
  lr_schedule: constant
  warmup_steps: 0
  max_grad_norm: 1.0
  weight_decay: 0.0
data:
  version: 2
chat:
  template_options: {}
  allowed_special: []
  version: 2
sampling:
  max_new_tokens: 256
  thinking_budget: null
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  stop: []
  stop_token_ids: []
scoring:
  timeout_seconds: 30.0
  workers: 8
eval:
  every_steps: 10
  max_tasks: 256
  temperature: 1.0
  samples: 4
  inspect: []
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
