"""Clones a small π0 from a LeRobot data set of Meta-World's reach, runs RL, and compares it with blind replay."""

import argparse
import sys
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
from blind import blind_success

import sapwood
from sapwood.config.schema import Config
from sapwood.control.rollout.rollout_runner import start_seed
from sapwood.runs.held_out import inline_rewards
from sapwood.runs.intervals import mean_interval, paired_gain
from sapwood.runs.run_folder import Run

sys.path.append(str(Path(__file__).parents[1] / "tests/control"))

from lerobot_sets import write_data_set
from tiny_pi import SMALL, statistics_of, write_pi

CONFIGS = Path(__file__).resolve().with_name("configs")
CLONE, GRPO = CONFIGS / "pi0_reach_clone.yaml", CONFIGS / "pi0_reach_grpo.yaml"
CHUNK, DENOISING_STEPS, FPS = 4, 2, 80
MIN_STD = 0.03
"""In a few demonstrations some numbers of the state barely vary, and would be magnified without bound."""


def demonstrate(config: Config, count: int) -> list[dict]:
    """Episodes of the scripted expert, each up to its first success."""
    episodes = []
    with closing(config.env.bind()()) as env:
        env.open(1, renders=False)
        for number in range(count):
            seen, states, actions = env.reset({0: start_seed(False, config.seed, "demonstration", number)}), [], []
            for _ in range(config.control.max_episode_steps):
                states.append(seen["state"][0].clone())
                actions.append(env.expert_actions()[0].clamp(-1, 1))
                step = env.step(actions[-1][None, None], [1])
                seen = step.observations
                if step.success:
                    break
            task = config.policy.options["instruction"]
            episodes.append({"observation.state": np.stack(states), "action": np.stack(actions), "task": task})
    return episodes


def write_model(folder: Path, episodes: list[dict], seed: int) -> None:
    """A π0 with random weights and no camera, which normalises by the statistics of `episodes`."""
    columns = {name: np.concatenate([x[name] for x in episodes]) for name in ("observation.state", "action")}
    statistics = {name: statistics_of(rows) for name, rows in columns.items()}
    for found in statistics.values():
        found["std"].clamp_(min=MIN_STD)
    state_size, action_size = (rows.shape[1] for rows in columns.values())
    sizes = {"state_size": state_size, "action_size": action_size, "max_action_dim": action_size}
    chunks = {"chunk_size": CHUNK, "num_inference_steps": DENOISING_STEPS}
    write_pi(folder, "pi0", SMALL, cameras=(), statistics=statistics, seed=seed, **sizes, **chunks)


def held_out_success(run: Run, step: int) -> list[float]:
    succeeded = inline_rewards(run, step).succeeded
    return [float(succeeded[task]) for task in sorted(succeeded)]


def row(name: str, successes: list[float], minutes: float | None = None) -> str:
    low, high = mean_interval(successes, (0, 1))
    return (
        f"| {name} | {fmean(successes):.2f} ({low:.2f} to {high:.2f}) | {'' if minutes is None else f'{minutes:.1f}'} |"
    )


def gain(before: list[float], after: list[float]) -> str:
    found = paired_gain(dict(enumerate(before)), dict(enumerate(after)), (0, 1))
    return f"{found.mean:+.2f} ({found.low:+.2f} to {found.high:+.2f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve(), help="an empty one, for the data and runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--demonstrations", type=int, default=3)
    parser.add_argument("--clone", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for cloning")
    parser.add_argument("--rl", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for RL")
    options = parser.parse_args()
    data, model, cloned, improved = (options.folder / name for name in ("data", "model", "clone", "grpo"))
    if options.folder.exists() and any(options.folder.iterdir()):
        parser.error(f"{options.folder} is not empty")
    model.mkdir(parents=True)
    shared, marks = [f"seed={options.seed}", f"policy.model={model}"], [time.perf_counter()]

    places = [f"control.demonstrations={data}", f"output_dir={cloned}"]
    config = sapwood.load_config(CLONE, [*shared, *places, *options.clone])
    episodes = demonstrate(config, options.demonstrations)
    write_data_set(data, episodes, fps=FPS)
    write_model(model, episodes, options.seed)
    sapwood.train(config)
    marks.append(time.perf_counter())

    config = sapwood.load_config(GRPO, [*shared, f"model.init_from={cloned}", f"output_dir={improved}", *options.rl])
    run = sapwood.train(config)
    marks.append(time.perf_counter())

    uniform, replays = blind_success(config)
    marks.append(time.perf_counter())

    before, after = (held_out_success(run, step) for step in (0, config.loop.iterations))
    best, minutes = max(replays, key=sum), [(end - start) / 60 for start, end in pairwise(marks)]
    print(f"| policy | success on {len(after)} unseen goals (95% interval) | minutes |\n|---|---|---|")
    print(row("random actions", uniform))
    print(row(f"the best of {len(replays)} demonstrations, replayed blind", best, minutes[2]))
    print(row(f"cloned from {len(episodes)} demonstrations", before, minutes[0]))
    print(row("after RL", after, minutes[1]))
    print(f"\nPaired gain of RL: over the clone {gain(before, after)}, over blind replay {gain(best, after)}")
    print(f"Largest logprob_gap: {max(x['logprob_gap'] for x in run.metrics() if x['logprob_gap'] is not None):.1e}")
    print(f"Environment steps of RL: {sum(x['env_steps'] for x in run.metrics()):,}")
    print(f"Minutes in all: {sum(minutes):.1f}")
