# Grade-school maths with Qwen3.5-4B on one GPU. It needs pip install "sapwood[data,rewards]", and has not been run.
# See whether it fits your card with: sapwood check qwen3_5.yaml --gpu-gb 24
model:
  name: Qwen/Qwen3.5-4B
  lora_rank: 16
  gradient_checkpointing: true
chat:
  template_options:
    enable_thinking: true # for direct answers, set it to false and remove thinking_budget
env:
  name: dataset
  path: hf://openai/gsm8k/main
  system: End your answer with "#### " and the number.
  prompt: "{question}"
  reward: math
  holdout: 0.05
loop:
  iterations: 100
  batch_size: 16
  group_size: 8
  learning_rate: 4e-5
sampling:
  max_new_tokens: 1024
  thinking_budget: 768 # the rest is for the answer
eval:
  every_steps: 20
