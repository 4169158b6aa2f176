"""RL on choices from a reward alone: `loop.exact_gradient` against GRPO, which is given at least as much time.

python benchmarks/exact_gradient.py banking77_train.csv FOLDER. It scores a quarter of the training rows.
"""

import sys
from pathlib import Path
from statistics import fmean

import pandas as pd
from banking import TEN_INTENTS
from learning import CONFIGS, trained

METHODS = {
    "exact": ("loop.iterations=60",),
    "grpo": ("loop.iterations=60", "loop.exact_gradient=false", "loop.group_size=16"),
}


def main(rows: pd.DataFrame, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows[rows.category.isin(TEN_INTENTS)].to_csv(folder / "train.csv", index=False)
    shared = f"env.path={folder}/train.csv", "env.answer='{category}'", "warm_start=null", "loop.learning_rate=5e-4"
    print("| | accuracy, by seed | seconds in steps |\n|---|---|---|")
    for name, own in METHODS.items():
        runs = [
            trained(CONFIGS / "classify.yaml", folder / f"{name}-{i}", *shared, *own, f"seed={i}")[0] for i in range(3)
        ]
        scores = ", ".join(f"{run.evaluations()[-1]['correct']:.3f}" for run in runs)
        print(f"| {name} | {scores} | {fmean(sum(x['step_seconds'] for x in run.metrics()) for run in runs):.0f} |")


if __name__ == "__main__":
    main(pd.read_csv(sys.argv[1]), Path(sys.argv[2]).resolve())
