"""The heart-disease example on three splits, beside a baseline: python benchmarks/heart_disease.py UCI_FILE"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sapwood import load_config
from sapwood.examples.heart_disease.patients import Patient, read_patients, split
from sapwood.runs.run_folder import Run

CONFIG = Path(__file__).parents[1] / "configs/rl_cpu.toml"
WARM_STEPS = load_config(CONFIG).warm_steps
SAPWOOD = [sys.executable, "-m", "sapwood"]
CATEGORIES = ("cp", "restecg", "slope", "thal")


def logistic_regression(training: list[Patient], test: list[Patient]) -> float:
    def rows(patients: list[Patient]) -> list[dict]:
        return [{k: str(x) if k in CATEGORIES else x or 0 for k, x in p.features.items()} for p in patients]

    model = make_pipeline(DictVectorizer(sparse=False), StandardScaler(), LogisticRegression(class_weight="balanced"))
    model.fit(rows(training), [patient.has_disease for patient in training])
    return balanced_accuracy_score([patient.has_disease for patient in test], model.predict(rows(test)))


def train(data: str, seed: int) -> tuple[list[dict], float]:
    serve = [*SAPWOOD, "task-app", "heartdisease", "--data", data, "--split-seed", str(seed), "--port", "0"]
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as app:
        try:
            url = next(word.rstrip(".") for word in app.stdout.readline().split() if word.startswith("http://"))
            began = time.perf_counter()
            overrides = [f"task_app.url={url}", f"seed={seed}", f"output_dir={folder}"]
            subprocess.run([*SAPWOOD, "train", CONFIG, *overrides], check=True, stdout=sys.stderr)
            return Run(folder).evaluations(), time.perf_counter() - began
        finally:
            app.terminate()


def margin_of(scores: dict, ill: int, total: int) -> float:
    """Half the 95% interval of a balanced accuracy."""
    classes = (scores["accuracy_disease"], ill), (scores["accuracy_healthy"], total - ill)
    return 1.96 * sum(accuracy * (1 - accuracy) / count for accuracy, count in classes) ** 0.5 / 2


def main(data: str) -> None:
    print("| split | untrained | warm start | then RL | logistic regression | then RL, 95% | minutes |")
    print("|---" * 7 + "|")
    rows = []
    for seed in range(3):
        training, test = split(read_patients(data), seed)
        evaluations, seconds = train(data, seed)
        by_step = {row["global_step"]: row["balanced_accuracy"] for row in evaluations}
        rows.append([by_step[0], by_step[WARM_STEPS], by_step[max(by_step)], logistic_regression(training, test)])
        margin = margin_of(evaluations[-1], sum(patient.has_disease for patient in test), len(test))
        print(f"| {seed} |", *(f"{x:.3f} |" for x in rows[-1]), f"± {margin:.2f} | {seconds / 60:.1f} |", flush=True)
    print("| mean |", *(f"{fmean(column):.3f} |" for column in zip(*rows, strict=True)), "| |")


if __name__ == "__main__":
    main(sys.argv[1])
