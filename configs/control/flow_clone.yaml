# Clones a flow-matching policy from a few scripted demonstrations. flow_grpo.yaml goes on from it.
output_dir: ../../runs/flow_clone
env: {name: metaworld, task: push-v3, workers: 2}
policy: {name: flow, chunk: 4, steps: 4, std: 0.3}
control: {expert_episodes: 4, reward: success, max_episode_steps: 100}
loop: {iterations: 120, num_substeps: 4, epochs: 20, learning_rate: 1e-3}
eval: {every_steps: 30, max_tasks: 100}
checkpoint: {every_steps: 30}
