# GRPO on success alone, from the policy that tokens_clone.yaml leaves. Each batch makes one update.
model: {init_from: ../../runs/tokens_clone}
env: {name: metaworld, task: button-press-topdown-v3, pixels: 128, camera: corner4, workers: 2}
policy: {name: tokens, instruction: Press the button., chunk: 5, bins: 5}
control: {reward: success, max_episode_steps: 90, num_envs: 17}
loop: {advantage: grpo, iterations: 4, batch_size: 4, group_size: 4, num_substeps: 1, epochs: 1, learning_rate: 1e-4}
eval: {every_steps: 4, max_tasks: 50}
