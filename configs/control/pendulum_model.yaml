# The same PPO, mostly in a world model: every fifth step adds two real episodes.
extends: pendulum.yaml
control: {world_model: {every_steps: 5, real_batch_size: 2}}
