"""The whole example: starts the app, trains on it as a job, and asks the trained model about held-out patients."""

import asyncio
import json
from pathlib import Path
from typing import Annotated

import typer

from sapwood.cli.process import as_command
from sapwood.core.errors import SapwoodError
from sapwood.examples.heart_disease.app import build_app, classify, messages_for
from sapwood.examples.heart_disease.patients import Patient, read_patients, split
from sapwood.runs.reports import JobStatus
from sapwood.sdk.clients import InferenceClient, RLJob
from sapwood.sdk.task_app import InProcessTaskApp

CONFIG = {
    "env": "task_app",
    "warm_start": {"source": "samples", "steps": 80, "learning_rate": 5e-4, "warmup_steps": 5},
    "loop": {
        "iterations": 20,
        "group_size": 16,
        "learning_rate": 5e-5,
        "lr_schedule": "linear",
        "beta_kl": 0.1,
        "kl_mode": "loss",
    },
    "eval": {"every_steps": 40},
    "checkpoint": {"every_steps": 20},
    "log": {"every_steps": 5},
}
"""The same run as configs/rl_cpu.toml, which an installed package doesn't have."""
_WORDS = ("no heart disease", "heart disease")


def train(data: Path | None, split_seed: int, overrides: list[str]) -> str:
    shown = {0}

    def show(status: JobStatus) -> None:
        if status["step"] not in shown:
            shown.add(status["step"])
            print(
                f"step {status['step']}/{status['progress']['total_steps']}  reward {status['reward']:.3f}", flush=True
            )

    with InProcessTaskApp(build_app(data, split_seed)) as app:
        job = RLJob.from_config(CONFIG, task_app_url=app.url, overrides=overrides)
        print(f"Submitted {job.submit()}.", flush=True)
        try:
            result = job.poll_until_complete(on_status=show)
        except KeyboardInterrupt:
            result = job.cancel()  # the task app is about to stop
    if result["status"] != "succeeded" or not result["model_id"]:
        raise SapwoodError(f"the job {result['status']}. {result['error'] or ''}")
    for row in job.get_metrics()["evaluations"]:
        print(f"Held-out balanced accuracy at step {row['global_step']}: {row['balanced_accuracy']:.3f}")
    print(f"The model is {result['model_id']}, and its run is in {result['run_folder']}.")
    return result["model_id"]


async def predict(model_id: str, patient: Patient) -> None:
    reply = await InferenceClient().create_chat_completion(
        model_id, messages_for(patient), tools=[classify.spec], tool_choice="required", temperature=0
    )
    arguments = json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])
    print(f"\n{patient.describe()}")
    print(f"Prediction: {_WORDS[int(arguments['classification'])]}. On record: {_WORDS[patient.has_disease]}.")


def main(
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Config overrides.")] = None,
    data: Annotated[Path | None, typer.Option(help="A copy of the table. By default it comes from the hub.")] = None,
    split_seed: Annotated[int, typer.Option(help="Which rows are held out.")] = 0,
) -> None:
    """Train a small model to predict heart disease. It is a demonstration, and not medical advice."""
    _, test = split(read_patients(data), split_seed)
    model_id = train(data, split_seed, overrides or [])
    for patient in (test[0], test[-1]):  # one of each class
        asyncio.run(predict(model_id, patient))
    print("\nThis is a demonstration, and not medical advice.")


if __name__ == "__main__":
    with as_command():
        typer.run(main)
