# PPO on Pendulum, in the real simulator alone. pendulum_model.yaml is compared with it.
env: {name: gymnasium, id: Pendulum-v1}
loop: {iterations: 40, num_substeps: 16, learning_rate: 1e-3, advantage: {gamma: 0.9}}
eval: {every_steps: 1, max_tasks: 50}
