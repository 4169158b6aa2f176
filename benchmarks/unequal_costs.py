"""What RL adds to a warm start where a miss costs five times as much as a false alarm, on BANKING77."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from banking import tf_idf, without_repeats
from learning import CONFIGS, by_row, difference, trained

MISS, FALSE_ALARM = 5.0, 1.0
URGENT = (
    *("lost_or_stolen_card", "lost_or_stolen_phone", "compromised_card", "card_payment_not_recognised"),
    *("cash_withdrawal_not_recognised", "direct_debit_payment_not_recognised", "transaction_charged_twice"),
    *("extra_charge_on_statement", "wrong_amount_of_cash_received", "card_swallowed"),
)
"""The intents in which a customer may be losing money."""
WARM_STEPS, RL_STEPS = 100, 100


def cost(completion, row):
    return 0.0 if completion == row["label"] else -MISS if row["label"] == "yes" else -FALSE_ALARM


def labelled(path: str) -> pd.DataFrame:
    rows = pd.read_csv(path)
    return rows.assign(label=np.where(rows.category.isin(URGENT), "yes", "no"))


def show(name: str, rewards: np.ndarray, warm: np.ndarray) -> None:
    """Both are [seeds, rows]."""
    counts = (f"{(rewards == -price).sum(1).mean():.0f}" for price in (MISS, FALSE_ALARM))
    cells = name, ", ".join(f"{x:.3f}" for x in rewards.mean(1)), *counts, difference(warm.mean(0), rewards.mean(0))
    print("|", *(f"{cell} |" for cell in cells), flush=True)


def main(training: pd.DataFrame, test: pd.DataFrame, folder: Path, seeds: list[int]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    training.to_csv(folder / "train.csv", index=False)
    (test := without_repeats(test, training)).to_csv(folder / "test.csv", index=False)
    shared = [f"env.path={folder}/train.csv", f"env.test_path={folder}/test.csv", f"env.reward={__file__}:cost"]
    shared += ["env.system=May the customer be losing money?", "eval.every_steps=1000"]

    def runs(name: str, *own: str) -> list:
        config = CONFIGS / "classify.yaml"
        return [trained(config, folder / f"{name}-{seed}", *shared, *own, f"seed={seed}")[0] for seed in seeds]

    both = runs("rl", f"warm_start.steps={WARM_STEPS}", f"loop.iterations={RL_STEPS}")
    longer = runs("longer", f"warm_start.steps={WARM_STEPS + RL_STEPS}", "loop.iterations=0")
    warm = np.array([by_row(run, WARM_STEPS) for run in both])
    print("| | reward, by seed | misses | false alarms | mean minus the warm start's |\n" + "|---" * 5 + "|")
    show("warm start alone", warm, warm)
    for name, own in (("warm start, then RL", both), ("a warm start of as many steps as both", longer)):
        show(name, np.array([by_row(run, WARM_STEPS + RL_STEPS) for run in own]), warm)
    linear = tf_idf(training.assign(category=training.label), class_weight={"yes": MISS, "no": FALSE_ALARM})
    rewards = [
        cost(reply, {"label": label}) for reply, label in zip(linear.predict(test.text), test.label, strict=True)
    ]
    show("TF-IDF, with classes weighted by cost", np.array([rewards]), warm)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=labelled)
    parser.add_argument("test", type=labelled)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    main(options.training, options.test, options.folder.resolve(), options.seeds)
