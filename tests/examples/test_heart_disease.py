"""The heart-disease app and its scripts, on made-up patients and a tiny model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from servers import SAPWOOD, server

import sapwood
from sapwood.examples.heart_disease.app import build_app
from sapwood.examples.heart_disease.patients import read_patients, split

ROOT = Path(__file__).parents[2]
HEADER = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,target\n"


@pytest.fixture
def data(tmp_path):
    """A quarter of them are ill."""
    rows = (f"{40 + i}.0,1.0,4.0,120.0,200.0,0.0,0.0,150.0,0.0,1.5,2.0,?,7.0,{3 * (i < 8)}\n" for i in range(32))
    (tmp_path / "patients.data").write_text("".join(rows))
    return tmp_path / "patients.data"


@pytest.fixture
def quick(folder_of):
    warm = ["warm_start.steps=1", "warm_start.batch_size=2", "warm_start.group_size=4", "warm_start.warmup_steps=0"]
    return [f"model.name={folder_of('long')}", "loop.iterations=1", "loop.batch_size=2", "loop.group_size=4", *warm]


def test_both_forms_give_the_same_patient_and_a_repeat_is_dropped(data, tmp_path):
    rows = [f"{40 + i},1,4,120,200,0,0,150,0,1.5,2,,reversible,{int(i < 8)}\n" for i in range(32)]
    (tmp_path / "heart.csv").write_text(HEADER + "".join(rows) + "40,1,0,120,200,0,1,150,0,1.5,1,2,1,0\n")
    assert read_patients(data) == read_patients(tmp_path / "heart.csv")
    assert "unknown vessels, reversible defect scan" in read_patients(data)[0].describe()
    data.write_text(data.read_text().replace("41.0", "old"))
    with pytest.raises(sapwood.InputError, match="line 2: age should be a number"):
        read_patients(data)


@pytest.mark.parametrize(("name", "rows", "ill"), [("processed.cleveland.data", 303, 139), ("heart.csv", 297, 83)])
def test_the_real_tables_are_read_and_split_with_no_overlap(name, rows, ill):
    path = Path(os.environ.get("SAPWOOD_TEST_DATA", "absent"), name)
    if not path.exists():
        pytest.skip(f"SAPWOOD_TEST_DATA doesn't name a folder with {name}")
    patients = read_patients(path)
    assert (len(patients), sum(patient.has_disease for patient in patients)) == (rows, ill)
    training, test = ({patient.describe() for patient in side} for side in split(patients, 0))
    assert len(training | test) == len(training) + len(test) == rows


def test_training_is_class_balanced_and_balanced_accuracy_is_the_mean_of_the_classes(data, quick, tmp_path):
    with sapwood.InProcessTaskApp(build_app(data)) as app:
        whole_pass = ["loop.batch_size=36", "loop.group_size=2", "eval.temperature=2", f"output_dir={tmp_path}/run"]
        run = sapwood.train(
            sapwood.load_config({"env": "task_app"}, [*quick, *whole_pass, "warm_start=null", f"env.url={app.url}"])
        )
    assert sum("accuracy_disease" in episode["metrics"] for episode in run.rollouts.read(1, "train")) == 36
    for row in run.evaluations():
        assert row["episodes"] == 8
        assert row["balanced_accuracy"] == pytest.approx((row["accuracy_disease"] + row["accuracy_healthy"]) / 2)


def test_the_module_does_it_all(data, quick):
    command = [sys.executable, "-m", "sapwood.examples.heart_disease", "--data", data, *quick]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Prediction: ") == 2 and "not medical advice" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "expected"),
    [("basic.py", "model rl:"), ("with_metrics.py", "16/16"), ("in_process.py", "classification"), ("cli.sh", "2/2")],
)
def test_the_scripts_run(data, quick, folder_of, script, expected):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with server([*SAPWOOD, "task-app", "heartdisease", "--data", data, "--port", 0]) as app:
        source = data if script in ("in_process.py", "cli.sh") else f"task_app.url={app.url}"
        command = [ROOT / "examples/heart_disease" / script, ROOT / "configs/rl_cpu.toml", source, *quick]
        result = subprocess.run(
            [sys.executable if script.endswith(".py") else "bash", *command],
            env=os.environ | {"PATH": path, "MODEL": str(folder_of("long"))},
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0 and expected in result.stdout, result.stdout + result.stderr
