# SmolVLM learns to say a scripted expert's actions, from pixels alone. tokens_grpo.yaml goes on from it.
output_dir: ../../runs/tokens_clone
env: {name: metaworld, task: button-press-topdown-v3, pixels: 128, camera: corner4, workers: 2}
policy: {name: tokens, instruction: Press the button., image_size: 128, chunk: 6, bins: 5}
control: {expert_episodes: 20, expert_noise: 0.3, reward: success, max_episode_steps: 90}
loop: {iterations: 14, batch_size: 4, num_substeps: 32, epochs: 1, learning_rate: 1e-3, lr_schedule: linear}
eval: {every_steps: 100, max_tasks: 50}
