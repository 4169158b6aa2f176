"""Runs configs/rl/distil.yaml on three seeds: python benchmarks/distillation.py FOLDER"""

import sys
from pathlib import Path

from learning import CONFIGS, trained

from sapwood import load_config
from sapwood.core.figures import number
from sapwood.runs.account import Account


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIGS / "distil.yaml"
    as_student = f"model.name={load_config(config).teacher.name}", "teacher=null", "loop.advantage=grpo"
    teacher, _ = trained(config, folder / "teacher", *as_student, "loop.iterations=1")
    print(f"The teacher, before any step: {teacher.evaluations()[0]['correct']:.3f} correct\n")
    print("| seed | KL before | after | correct before | after | gain in reward | minutes |\n" + "|---" * 7 + "|")
    for seed in range(3):
        run, minutes = trained(config, folder / f"seed-{seed}", f"seed={seed}")
        (before, *_, after), gain = run.evaluations(), Account.of(run).gain
        scores = (f"{row[name]:.3f} |" for name in ("teacher_kl", "correct") for row in (before, after))
        print(f"| {seed} |", *scores, f"{number(gain.mean, gain.low, gain.high)} | {minutes:.1f} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
