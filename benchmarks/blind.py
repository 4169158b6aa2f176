"""How far a policy that observes nothing gets on the held-out starts of a Meta-World config: blind.py CONFIG"""

import sys
from contextlib import closing

import torch

import sapwood
from sapwood.config.schema import Config
from sapwood.control.rollout.rollout_runner import start_seed

DEMONSTRATIONS = 10


def blind_success(config: Config) -> tuple[list[float], list[list[float]]]:
    """The success at each held-out start: of random actions, and of each demonstration when replayed open-loop."""
    count, length = config.eval.max_tasks, config.control.max_episode_steps
    with closing(config.env.bind()()) as env:
        env.open(count, renders=False)

        def success(actions: torch.Tensor) -> list[float]:
            env.reset({row: start_seed(True, "eval", row) for row in range(count)})
            return env.step(actions.expand(count, -1, -1), [length] * count).success.float().tolist()

        env.reset({row: start_seed(False, config.seed, "demonstration", row) for row in range(count)})
        shown = []
        for _ in range(length):
            shown.append(env.expert_actions())
            env.step(shown[-1][:, None], [int(row < DEMONSTRATIONS) for row in range(count)])
        replays = [success(actions) for actions in torch.stack(shown, dim=1)[:DEMONSTRATIONS]]
        generator = torch.Generator().manual_seed(0)
        return success(torch.rand(count, length, env.spaces.action_size, generator=generator) * 2 - 1), replays


if __name__ == "__main__":
    uniform, replays = blind_success(sapwood.load_config(sys.argv[1], ["env.pixels=null"]))
    means = [sum(replay) / len(replay) for replay in replays]
    print(f"random actions: {sum(uniform) / len(uniform):.2f}")
    print(f"one demonstration, replayed: {sum(means) / len(means):.2f} ({min(means):.2f} to {max(means):.2f})")
