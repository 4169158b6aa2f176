"""Runs each recipe, prints its gain, and draws the curves. A run that is in the folder is kept."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sapwood.runs.run_folder import Run

COMMANDS = {
    "rlvr_math": "rlvr_math",
    "rlhf_toy": "rlhf_toy",
    "rlhf_toy-no-kl": "rlhf_toy --beta-kl 0",
    "twenty_questions": "twenty_questions",
    "twenty_questions-transcript": "twenty_questions --mode transcript",
    "twenty_questions-self-play": "twenty_questions --mode self-play",
    "tool_agent": "tool_agent",
    "search_agent": "search_agent",
    "search_agent-xquad": "search_agent --warm-steps 4 --iterations 6 --data",
    "primitives": "primitives",
}


def run(name: str, folder: Path, xquad: Path) -> None:
    module, *flags = COMMANDS[name].split() + [str(xquad)] * name.endswith("xquad")
    began = time.perf_counter()
    command = [sys.executable, "-m", f"sapwood.examples.{module}", *flags, "--output-dir", folder / name]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    (folder / f"{name}.txt").write_text(f"{printed}\n{(time.perf_counter() - began) / 60:.1f} minutes\n")


def draw(axes, name: str, folder: Path) -> None:
    axes.set_title(name, loc="left", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    if name == "primitives":  # it has no run folder
        rewards = list(map(float, re.findall(r"step \d+  reward (.*)", (folder / f"{name}.txt").read_text())))
    else:
        rewards, rows = [line["reward"] for line in Run(folder / name).metrics()], Run(folder / name).evaluations()
        steps, means = ([row[column] for row in rows] for column in ("global_step", "reward_mean"))
        errors = [[abs(row[end] - row["reward_mean"]) for row in rows] for end in ("reward_low", "reward_high")]
        axes.errorbar(steps, means, errors, fmt="o", color="#23654a", capsize=3, label="held out, with 95% interval")
    axes.plot(range(1, len(rewards) + 1), rewards, color="#b08d57", linewidth=1.2, label="training batch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--xquad", type=Path, default="xquad.en.json")
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    figure = Figure(figsize=(12, 5), dpi=100, layout="constrained")
    for name, axes in zip(options.only, figure.subplots(2, 5).flat, strict=False):
        if not (options.folder / f"{name}.txt").exists():
            run(name, options.folder, options.xquad)
        lines = (options.folder / f"{name}.txt").read_text().splitlines()
        print(name, *(line for line in lines if re.search("95%|minutes$", line)), sep="\n  ", flush=True)
        draw(axes, name, options.folder)
    figure.supxlabel("step")
    figure.supylabel("mean reward")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(options.folder / "recipes.png")
