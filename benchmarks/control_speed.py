"""PPO beside Stable-Baselines3's, at equal settings, each on one thread in its own process."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from statistics import fmean

import torch
from measuring import processor

ENVS, HORIZON, MINIBATCH, EPOCHS, EPISODES = 8, 256, 64, 10, 20


def ours(env_id: str, iterations: int, seed: int) -> tuple[float, float]:
    """The time includes writing the logs. Nothing is normalised but advantages, as in SB3's defaults."""
    import sapwood

    with tempfile.TemporaryDirectory() as folder:
        config = {
            "seed": seed,
            "output_dir": folder,
            "env": {"name": "gymnasium", "id": env_id},
            "policy": {"normalize": False},
            "control": {"horizon": HORIZON, "scale_rewards": False},
            "loop": {
                "iterations": iterations,
                "batch_size": ENVS,
                "epochs": EPOCHS,
                "num_substeps": ENVS * HORIZON // MINIBATCH,
                "value_coef": 1.0,  # SB3's 0.5 weighs the squared error, and ours weighs half of it
                "value_clip": None,
            },
            "eval": {"every_steps": iterations, "max_tasks": EPISODES},
        }
        ends: list[float] = []
        run = sapwood.train(config, on_step=lambda _: ends.append(time.perf_counter()))
        return (ends[-1] - ends[0]) / (iterations - 1), run.evaluations()[-1]["reward_mean"]


def theirs(env_id: str, iterations: int, seed: int) -> tuple[float, float]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    envs = make_vec_env(env_id, ENVS, seed=seed)
    model = PPO("MlpPolicy", envs, n_steps=HORIZON, batch_size=MINIBATCH, n_epochs=EPOCHS, seed=seed, device="cpu")
    model.learn(ENVS * HORIZON)
    began = time.perf_counter()
    model.learn((iterations - 1) * ENVS * HORIZON, reset_num_timesteps=False)
    seconds = (time.perf_counter() - began) / (iterations - 1)
    return seconds, float(evaluate_policy(model, make_vec_env(env_id, 4, seed=10_000), EPISODES)[0])


TRAINERS = {"Sapwood": ours, "SB3": theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "HalfCheetah-v5"])
    parser.add_argument("--iterations", type=int, default=40, help="the first is not timed")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--one", choices=TRAINERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        torch.set_num_threads(1)
        print(json.dumps(TRAINERS[options.one](options.envs[0], options.iterations, options.seeds[0])))
        return
    print("| environment | trainer | steps a second | return, by seed |\n|---|---|---|---|")
    for env_id in options.envs:
        results: dict[str, list] = {name: [] for name in TRAINERS}
        for seed in options.seeds:
            for name in TRAINERS:
                flags = ["--one", name, "--envs", env_id, "--seeds", str(seed), "--iterations", str(options.iterations)]
                results[name].append(json.loads(subprocess.check_output([sys.executable, __file__, *flags])))
        for name, runs in results.items():
            returns = ", ".join(f"{reward:.0f}" for _, reward in runs)
            print(f"| {env_id} | {name} | {ENVS * HORIZON / fmean(s for s, _ in runs):.0f} | {returns} |", flush=True)
    print(f"\n{processor()}; torch {version('torch')}, stable-baselines3 {version('stable_baselines3')}")


if __name__ == "__main__":
    main()
