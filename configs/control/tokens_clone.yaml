# SmolVLM learns to say a scripted expert's actions, from pixels alone. tokens_grpo.yaml goes on from it.
output_dir: ../../runs/tokens_clone
env: {name: metaworld, task: button-press-topdown-v3, pixels: 128, camera: corner4, workers: 2}
policy: {name: tokens, instruction: Press the button., image_size: 128, chunk: 5}
control: {expert_episodes: 16, expert_noise: 0.4, reward: success, max_episode_steps: 90, num_envs: 25}
loop: {iterations: 16, batch_size: 4, num_substeps: 32, epochs: 1, learning_rate: 1e-3, lr_schedule: linear}
eval: {every_steps: 16, max_tasks: 50}
