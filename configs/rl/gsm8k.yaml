# Grade-school maths on one GPU. It needs pip install "sapwood[data,rewards]", and has been run only cut down to a CPU's size.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  lora_rank: 32
env:
  name: dataset
  path: hf://openai/gsm8k/main
  system: Work step by step. End with "#### " and the answer.
  prompt: "{question}"
  reward: math
  holdout: 0.05
loop:
  iterations: 100
  batch_size: 32
  group_size: 8
  learning_rate: 4e-5
sampling:
  max_new_tokens: 384
eval:
  every_steps: 20
