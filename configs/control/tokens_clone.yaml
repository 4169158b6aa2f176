# SmolVLM learns to say a scripted expert's actions, from pixels alone. tokens_grpo.yaml evaluates it, and goes on from it.
output_dir: ../../runs/tokens_clone
env: {name: metaworld, task: button-press-topdown-v3, pixels: 128, camera: corner4, workers: 2}
policy: {name: tokens, instruction: Press the button., chunk: 5, bins: 5}
control: {expert_episodes: 32, expert_noise: 0.2, reward: success, max_episode_steps: 90}
loop: {iterations: 8, batch_size: 8, num_substeps: 64, epochs: 1, learning_rate: 1e-3, lr_schedule: linear}
eval: {every_steps: 0, max_tasks: 50}
