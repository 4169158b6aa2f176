import logging
import os
from functools import cache

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # the second means loopback
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", TINKER_TELEMETRY="0")

os.environ.update(SAPWOOD_URL="", SAPWOOD_API_KEY="", ENVIRONMENT_API_KEY="")  # not the developer's own
if "PYTEST_XDIST_WORKER" in os.environ:  # workers that each used every core would slow one another severalfold
    os.environ["OMP_NUM_THREADS"] = "1"

import torch

if not torch.cuda.is_available():  # Triton's kernels then run on the CPU. It reads this when it is first imported.
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
import tiny
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def own_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SAPWOOD_DATA_DIR", str(tmp_path / "data"))


@pytest.fixture(autouse=True)
def default_log_level():
    """A command that runs in this process raises it, and a later test would then capture more."""
    yield
    logging.getLogger("sapwood").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The folder of a tiny model, by the name of its architecture."""
    return cache(lambda architecture: tiny.save_model(architecture, tmp_path_factory.mktemp(architecture)))


@pytest.fixture
def model_of(folder_of):
    from sapwood import Model

    return lambda architecture="llama", **settings: Model(folder_of(architecture), **{"device": "cpu"} | settings)


@pytest.fixture
def config_of(folder_of, tmp_path):
    """A small run: a tiny model learns to answer "no" to eight questions."""
    from sapwood import load_config

    data = tmp_path / "rows.csv"
    data.write_text("prompt,answer\n" + "".join(f"Question {i}?,no\n" for i in range(8)))
    base = {
        "output_dir": str(tmp_path / "run"),
        "model": {"name": str(folder_of("llama")), "lora_rank": 4, "device": "cpu"},
        "env": {"name": "dataset", "path": str(data), "choices": ["yes", "no"]},
        "loop": {"iterations": 3, "batch_size": 2, "group_size": 6, "learning_rate": 1e-3},
        "sampling": {"max_new_tokens": 6},
    }
    return lambda *overrides: load_config(base, overrides)
