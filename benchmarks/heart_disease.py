"""The heart-disease example on three splits, beside two baselines: python benchmarks/heart_disease.py UCI_FILE"""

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

from sapwood.examples.heart_disease.patients import Patient, read_patients, split
from sapwood.runs.run_folder import Run

CONFIG = Path(__file__).parents[1] / "configs/rl_cpu.toml"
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


def main(data: str) -> None:
    print("| split | constant answer | untrained | trained | on healthy | on ill | logistic regression | minutes |")
    print("|---" * 8 + "|")
    rows = []
    for seed in range(3):
        training, test = split(read_patients(data), seed)
        (before, *_, after), seconds = train(data, seed)
        constant = balanced_accuracy_score([patient.has_disease for patient in test], [False] * len(test))
        scores = [after[name] for name in ("balanced_accuracy", "accuracy_healthy", "accuracy_disease")]
        rows.append([constant, before["balanced_accuracy"], *scores, logistic_regression(training, test)])
        print(f"| {seed} |", *(f"{x:.3f} |" for x in rows[-1]), f"{seconds / 60:.1f} |", flush=True)
    print("| mean |", *(f"{fmean(column):.3f} |" for column in zip(*rows, strict=True)), "|")


if __name__ == "__main__":
    main(sys.argv[1])
