# Trains on a table of your own. Change the path and the {columns}, then see the tasks with: sapwood preview own_data.yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # a hub id or a folder
env:
  name: dataset
  path: tickets.csv # CSV, TSV, JSON, JSON Lines or Parquet
  system: Is this ticket urgent?
  prompt: "{subject}: {body}"
  answer: "{urgent}"
  choices: [yes, no] # remove it for free replies
  reward: exact_match # or score.py:reward, for def reward(completion, row) -> float
  holdout: 0.25
loop:
  iterations: 30
  batch_size: 8 # rows a step
  group_size: 8 # samples of each
  learning_rate: 1e-4
sampling:
  max_new_tokens: 64
