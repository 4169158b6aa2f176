# Distils SmolLM2-360M into the 135M model on small sums. The reward is only reported, and never trained on.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct # or a run; or give the student a hint: "The answer is {answer}."
env:
  name: arithmetic
  max_number: 49
loop:
  iterations: 60
  batch_size: 16
  group_size: 4
  advantage: teacher_only # without it, the reward counts too
  learning_rate: 3e-4
  lr_schedule: linear
sampling:
  max_new_tokens: 8
eval:
  every_steps: 30
