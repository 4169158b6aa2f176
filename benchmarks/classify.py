"""The `classify` starter on BANKING77's official test rows, beside TF-IDF. Only its `env` keys are changed."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from banking import intents, tf_idf, without_repeats
from learning import CONFIGS, by_row, difference, trained


def measure(name: str, training: pd.DataFrame, test: pd.DataFrame, folder: Path, seeds: list[int]) -> None:
    chosen = intents(training, name)
    training, test = (rows[rows.category.isin(chosen)] for rows in (training, test))
    test = without_repeats(test, training)
    folder.mkdir(parents=True, exist_ok=True)
    training.to_csv(folder / "train.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)
    env = [f"env.path={folder}/train.csv", f"env.test_path={folder}/test.csv", "env.answer='{category}'"]
    runs = [trained(CONFIGS / "classify.yaml", folder / f"seed-{seed}", *env, f"seed={seed}") for seed in seeds]
    before, after = (np.array([by_row(run, step) for run, _ in runs]) for step in (0, runs[0][0].saved_step()))
    baseline = (tf_idf(training).predict(test.text) == test.category).to_numpy(float)
    cells = [name, len(test), f"{baseline.mean():.3f}", f"{before.mean():.3f}"]
    cells += [", ".join(f"{x:.3f}" for x in after.mean(1)), difference(baseline, after.mean(0))]
    print("|", *(f"{cell} |" for cell in cells), f"{max(minutes for _, minutes in runs):.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=pd.read_csv)
    parser.add_argument("test", type=pd.read_csv)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+", default=["ten", "random-0", "random-1", "all"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    print("| intents | test rows | TF-IDF | untrained | trained, by seed | mean minus TF-IDF | minutes |")
    print("|---" * 7 + "|")
    for name in options.sets:
        measure(name, options.training, options.test, options.folder.resolve() / name, options.seeds)
