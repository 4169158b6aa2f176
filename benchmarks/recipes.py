"""Runs each recipe on three seeds, prints its gains, and draws the curves. A run that is in the folder is kept."""

import argparse
import math
import re
import subprocess
import sys
import time
from pathlib import Path

from learning import CONFIGS
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sapwood.core.figures import number
from sapwood.runs.account import Account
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
    "sql_agent": "sql_agent",
    "visual_counting": "visual_counting",
    "primitives": "primitives",
    "search_agent-xquad": "search_agent --warm-steps 4 --iterations 6 --data",
}
GSM8K = (
    *("model.name=HuggingFaceTB/SmolLM2-135M-Instruct", "env.holdout=0.2", "sampling.max_new_tokens=192"),
    *("loop.iterations=8", "loop.batch_size=8", "loop.learning_rate=2e-4"),
)
"""What cuts configs/rl/gsm8k.yaml, which is for a GPU, down to a CPU's size."""
NAMES = [*COMMANDS, "gsm8k"]


def run(name: str, seed: int, folder: Path, options: argparse.Namespace) -> None:
    if name == "gsm8k":
        module, flags = "sapwood", ["train", CONFIGS / "gsm8k.yaml", *GSM8K, f"env.path={options.gsm8k}"]
        flags += [f"seed={seed}", f"output_dir={folder / name}"]
    else:
        recipe, *flags = COMMANDS[name].split() + [options.xquad] * name.endswith("xquad")
        module, flags = f"sapwood.examples.{recipe}", [*flags, "--seed", str(seed), "--output-dir", folder / name]
    folder.mkdir(parents=True, exist_ok=True)
    began = time.perf_counter()
    printed = subprocess.run(
        [sys.executable, "-m", module, *flags], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    (folder / f"{name}.txt").write_text(f"{printed}\n{(time.perf_counter() - began) / 60:.1f} minutes\n")


def result(name: str, folder: Path) -> tuple[float, str, float]:
    """The held-out reward before RL, the gain with its interval, and the minutes."""
    printed = (folder / f"{name}.txt").read_text()
    minutes = float(printed.split()[-2])
    if name == "primitives":
        before, gain, margin = map(float, re.search(r"reward (\S+), then a gain of (\S+) ± (\S+)", printed).groups())
        return before, number(gain, gain - margin, gain + margin), minutes
    account = Account.of(Run(folder / name))
    return account.first["reward_mean"], account.result()["gain"]["text"], minutes


def draw(axes, name: str, folder: Path) -> None:
    axes.set_title(name, loc="left", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    if name == "primitives":  # it has no run folder
        rewards = list(map(float, re.findall(r"step \d+  reward (.*)", (folder / f"{name}.txt").read_text())))
    else:
        rewards, rows = [line["reward"] for line in Run(folder / name).metrics()], Run(folder / name).evaluations()
        steps, means = ([row[column] for row in rows] for column in ("global_step", "reward_mean"))
        axes.plot(steps, means, "o", color="#23654a", markersize=4, zorder=3, label="held out")
    axes.plot(range(1, len(rewards) + 1), rewards, color="#b08d57", linewidth=0.8, alpha=0.8, label="training batch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--xquad", type=Path, default="xquad.en.json")
    parser.add_argument("--gsm8k", type=Path, default="gsm8k_train.jsonl")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    options = parser.parse_args()
    folders = [options.folder / f"seed-{seed}" for seed in range(3)]
    figure = Figure(figsize=(12, 7), dpi=100, layout="constrained")
    print("| recipe | before | gain (paired, 95%), seed 0 | seed 1 | seed 2 | minutes |\n" + "|---" * 6 + "|")
    for place, name in enumerate(options.only, start=1):
        axes = figure.add_subplot(3, math.ceil(len(options.only) / 3), place)
        for seed, folder in enumerate(folders):
            if not (folder / f"{name}.txt").exists():
                run(name, seed, folder, options)
            draw(axes, name, folder)
        starts, gains, minutes = zip(*(result(name, folder) for folder in folders), strict=True)
        before = " to ".join(dict.fromkeys(f"{x:.2f}" for x in (min(starts), max(starts))))
        print(f"| `{name}` | {before} |", *(f"{gain} |" for gain in gains), f"{max(minutes)} |", flush=True)
    figure.supxlabel("step")
    figure.supylabel("mean reward")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles[:2], labels[:2], loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(options.folder / "recipes.png")
