# Classifies the rows of a table, after a warm start on their labels. Change the path and the {columns} under env.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: dataset
  path: train.csv # CSV, TSV, Excel, JSON, JSON Lines or Parquet
  # test_path: test.csv # without it, a quarter of the rows is held out
  system: Classify the text.
  prompt: "{text}"
  answer: "{label}"
  choices: auto # every label in the file; or list them
  reward: exact_match # or score.py:reward, if some mistakes cost more than others
warm_start:
  steps: 400
  batch_size: 16
  learning_rate: 1e-3 # for a model of billions of parameters, try 2e-4
  warmup_steps: 10
loop:
  iterations: 0 # steps of RL after the warm start. Labels alone need none; try 100 with your own reward
  batch_size: 16
  group_size: 16
  learning_rate: 1e-4
  lr_schedule: linear
eval:
  every_steps: 200
  max_tasks: 4000
checkpoint:
  every_steps: 100
log:
  every_steps: 20
