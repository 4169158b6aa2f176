"""Trains the configs of configs/control, prints their results and draws the curves. A run in the folder is kept."""

import argparse
import subprocess
import sys
import time
from itertools import accumulate
from pathlib import Path

from matplotlib.figure import Figure

from sapwood.runs.run_folder import Run

CONFIGS = Path(__file__).resolve().parents[1] / "configs/control"
PAGES = {
    "control": {"cartpole": 3, "half_cheetah": 1, "reach": 1, "push_clone": 1, "push_grpo": 1, "push_cube": 1},
    "embodied": {
        "tokens_clone": 1,
        "flow_clone": 1,
        "pendulum": 3,
        "tokens_grpo": 1,
        "flow_grpo": 1,
        "pendulum_model": 3,
    },
}
"""The configs of each page of the docs, with how many seeds each is run on."""
SEEDS = PAGES["control"] | PAGES["embodied"]
PENDULUM_GOAL = -250


def trained(name: str, seed: int, folder: Path) -> tuple[Run, float]:
    """With the minutes that the whole command took."""
    run, timing = Run(folder / f"{name}-{seed}"), folder / f"{name}-{seed}.minutes"
    if not timing.exists():
        start = [f"model.init_from={folder / name.replace('grpo', 'clone')}-{seed}"] * name.endswith("grpo")
        command = [sys.executable, "-m", "sapwood", "train", CONFIGS / f"{name}.yaml", f"seed={seed}", *start]
        began = time.perf_counter()
        subprocess.run([*command, f"output_dir={run.folder}"], stdout=sys.stderr, check=True)
        timing.write_text(str((time.perf_counter() - began) / 60))
    return run, float(timing.read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--page", choices=PAGES, default="control")
    parser.add_argument("--only", nargs="+", choices=SEEDS)
    options = parser.parse_args()
    figure = Figure(figsize=(11, 5.5), dpi=100, layout="constrained")
    print("| config | seed | held out | before | after | environment steps | minutes |\n" + "|---" * 7 + "|")
    for name, axes in zip(options.only or PAGES[options.page], figure.subplots(2, 3).flat, strict=False):
        for seed in range(SEEDS[name]):
            run, minutes = trained(name, seed, options.folder)
            rows, played = run.evaluations(), [0, *accumulate(line["env_steps"] for line in run.metrics())]
            if not rows:  # the run that goes on from it begins by evaluating it
                print(f"| {name} | {seed} | | | | | {minutes:.1f} |", flush=True)
                axes.plot(
                    *zip(*((line["step"], line["loss"]) for line in run.metrics()), strict=True), "o-", markersize=3
                )
                axes.set(xlabel="step", ylabel="training loss")
                continue
            column, measure = ("success", "success") if "success" in rows[0] else ("reward_mean", "return")
            scores = [row[column] for row in rows]
            cells = name, seed, measure, f"{scores[0]:.4g}", f"{scores[-1]:.4g}", f"{played[-1]:,.0f}", f"{minutes:.1f}"
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            steps = [int(row["global_step"]) for row in rows]
            if name.startswith("pendulum"):
                reached = (played[step] for step, score in zip(steps, scores, strict=True) if score >= PENDULUM_GOAL)
                print(f"  first at {PENDULUM_GOAL} or more after {next(reached, None)} real steps")
            axes.plot([played[step] / 1000 for step in steps] if played[-1] else steps, scores, "o-", markersize=3)
            axes.set(xlabel="thousand environment steps" if played[-1] else "step", ylabel=f"held-out {measure}")
            if measure == "success":
                axes.set_ylim(-0.03, 1.03)
        axes.set_title(name, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.folder / f"{options.page}.png")
