"""How far a policy that observes nothing gets on the held-out starts of a Meta-World config: blind.py CONFIG"""

import sys

import torch

import sapwood
from sapwood.control.rollout.rollout_runner import start_seed

DEMONSTRATIONS = 10

if __name__ == "__main__":
    config = sapwood.load_config(sys.argv[1], ["env.pixels=null"])
    env, count, length = config.env.bind()(), config.eval.max_tasks, config.control.max_episode_steps
    env.open(count, renders=False)

    def success(actions: torch.Tensor) -> float:
        env.reset({row: start_seed(True, "eval", row) for row in range(count)})
        return env.step(actions.expand(count, -1, -1), [length] * count).success.float().mean().item()

    env.reset({row: start_seed(False, config.seed, "demonstration", row) for row in range(count)})
    shown = []
    for _ in range(length):
        shown.append(env.expert_actions())
        env.step(shown[-1][:, None], [1] * count)
    replays = [success(actions) for actions in torch.stack(shown, dim=1)[:DEMONSTRATIONS]]
    uniform = torch.rand(count, length, env.spaces.action_size, generator=torch.Generator().manual_seed(0)) * 2 - 1
    print(f"random actions: {success(uniform):.2f}")
    print(f"one demonstration, replayed: {sum(replays) / len(replays):.2f} ({min(replays):.2f} to {max(replays):.2f})")
    env.close()
