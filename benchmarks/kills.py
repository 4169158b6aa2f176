"""Kills `sapwood train` with SIGKILL at random moments, resumes each run, and compares it with an unbroken one."""

import argparse
import importlib
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from sapwood.cli.main import main
from sapwood.config.syntax import to_yaml
from sapwood.runs.run_folder import Run

STEPS = 12
SHAPE = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 8}
# Commands are forked from a process that has made the slow imports, so that kills fall on work and not on those.
IMPORTED = [
    "sapwood.text.factories",
    "sapwood.control.learner",
    "sapwood.runs.plot",
    "transformers.models.qwen3.modeling_qwen3",
    "gymnasium",
]


def configs(folder: Path) -> dict[str, dict]:
    importlib.import_module("random_model").save(str(folder / "model"), **SHAPE)
    (folder / "score.py").write_text("def reward(completion, row):\n    return sum(completion.encode()) % 7\n")
    often = {"checkpoint": {"every_steps": 2, "keep_last": 1}, "eval": {"every_steps": 3, "max_tasks": 4}}
    text = {
        "model": {"name": str(folder / "model")},
        "env": {"name": "arithmetic", "count": 100, "reward": f"{folder}/score.py:reward"},
        "loop": {"iterations": STEPS, "batch_size": 2, "beta_kl": 0.05, "num_substeps": 2, "lr_schedule": "linear"},
        "sampling": {"max_new_tokens": 6},
        "scoring": {"workers": 1},
    }
    control = {
        "env": {"name": "gymnasium", "id": "CartPole-v1"},
        "loop": {"iterations": STEPS, "epochs": 2, "num_substeps": 4},
        "control": {"horizon": 32},
    }
    return {"text": text | often, "control": control | often}


def command(*arguments: str) -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    sys.argv = ["sapwood", *arguments]
    main()


def run_for(seconds: float | None, config: Path, run: Run) -> int:
    """Starts or resumes the run. Returns the exit status, which is -9 if it was killed."""
    arguments = ["resume", str(run.folder)] if run.exists() else ["train", str(config), f"output_dir={run.folder}"]
    process = multiprocessing.Process(target=command, args=arguments)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    return process.exitcode


def outcome(run: Run) -> tuple:
    lines = [{name: value for name, value in line.items() if name != "step_seconds"} for line in run.metrics()]
    files = [*run.checkpoint_path(STEPS).glob("*.safetensors"), *sorted(run.folder.glob("rollouts/*.gz"))]
    return lines, run.evaluations(), [(path.name, path.read_bytes()) for path in files]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="for each kind of run")
    options, rng, failures = parser.parse_args(), random.Random(0), 0
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(IMPORTED)
    with tempfile.TemporaryDirectory() as name:
        for kind, keys in configs(folder := Path(name)).items():
            (config := folder / f"{kind}.yaml").write_text(to_yaml(keys))
            for attempt in ("first", "whole"):  # the first warms the caches
                began, whole = time.perf_counter(), Run(folder / f"{kind}-{attempt}")
                assert run_for(None, config, whole) == 0
            seconds, exact, places, tries = time.perf_counter() - began, 0, Counter(), 0
            while places.total() < options.kills:
                run = Run(folder / f"{kind}-{(tries := tries + 1)}")
                if (status := run_for(rng.uniform(0, seconds), config, run)) == 0:
                    continue  # it finished first
                assert status == -9
                steps, is_saving = len(run.metrics()), any(run.folder.rglob(".*partial*"))
                places["writing" if is_saving else {0: "starting", STEPS: "finishing"}.get(steps, "training")] += 1
                exact += run_for(None, config, run) == 0 and outcome(run) == outcome(whole)
            failures += options.kills - exact
            print(f"{kind}: {exact} of {options.kills} resumed exactly. Killed while: {dict(places)}", flush=True)
    sys.exit(bool(failures))
