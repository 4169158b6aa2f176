"""Translates the tables of a Synth-style config into Sapwood's keys. Native keys may be mixed in, and take priority."""

import logging
import math
import shutil
import subprocess
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sapwood.config.base import Section
from sapwood.config.merging import COMMAND_LINE, OVERRIDES
from sapwood.config.sections import LoopConfig

log = logging.getLogger(__name__)

_VARIETIES: dict[str, dict[str, Any]] = {
    "grpo": {},
    "ppo": {"advantage": {"name": "gae"}, "normalize_advantages": True},
    "gspo": {"loss": {"name": "gspo"}, "aggregation": "sequence_mean"},
}
_NATIVE_KEYS = {
    "policy.model": "model.name",
    "task_app.url": "env.url",
    "hyperparameters.n_rollouts": "loop.iterations",
    "hyperparameters.batch_size": "loop.batch_size",
    "hyperparameters.gradient_accumulation_steps": "loop.batch_size",
    "hyperparameters.n_samples": "loop.group_size",
    "hyperparameters.learning_rate": "loop.learning_rate",
    "hyperparameters.max_seq_length": "model.max_seq_length",
    "hyperparameters.kl_coef": "loop.beta_kl",
    "logging.log_interval": "log.every_steps",
    "logging.checkpoint_interval": "checkpoint.every_steps",
}


class _Algorithm(Section):
    type: Literal["online"] = "online"
    variety: Literal["grpo", "ppo", "gspo"] = "grpo"


class _Policy(Section):
    model: str | None = None
    provider: str | None = None


class _TaskApp(Section):
    url: str | None = None


class _Hyperparameters(Section):
    n_rollouts: PositiveInt | None = None
    batch_size: PositiveInt = LoopConfig.model_fields["batch_size"].default
    n_samples: PositiveInt = 4
    learning_rate: PositiveFloat | None = None
    max_seq_length: PositiveInt | None = None
    kl_coef: NonNegativeFloat | None = None
    gamma: Annotated[float, Field(ge=0, le=1)] | None = None
    gradient_accumulation_steps: PositiveInt = 1


class _Logging(Section):
    log_interval: PositiveInt | None = None
    checkpoint_interval: NonNegativeInt | None = None


class _Compute(Section):
    gpu_type: str | None = None
    gpu_count: NonNegativeInt | None = None


class SynthTables(Section):
    algorithm: _Algorithm = _Algorithm()
    policy: _Policy = _Policy()
    task_app: _TaskApp = _TaskApp()
    hyperparameters: _Hyperparameters = _Hyperparameters()
    logging: _Logging = _Logging()
    compute: _Compute = _Compute()


def translate_synth(data: dict[str, Any], source_of: Callable[[str], str]) -> dict[str, Any]:
    """It logs the plan that it derives. A config that names its own `env` and has no `algorithm` is not Synth's."""
    tables = {name: data[name] for name in SynthTables.model_fields if name in data}
    names_env = isinstance(data.get("env"), dict) and "name" in data["env"]
    if not tables or (names_env and tables.keys().isdisjoint({"algorithm", "hyperparameters", "task_app"})):
        return data
    synth = SynthTables.parse(tables, source_of)
    given, variety = synth.hyperparameters, synth.algorithm.variety
    prompts = given.batch_size * given.gradient_accumulation_steps
    loop = _VARIETIES[variety] | {
        "iterations": given.n_rollouts and -(-given.n_rollouts // (prompts * given.n_samples)),
        "batch_size": prompts,
        "group_size": given.n_samples,
        "learning_rate": given.learning_rate,
        "beta_kl": given.kl_coef,
        "kl_mode": "loss" if given.kl_coef else None,
    }
    if variety == "ppo":
        loop["advantage"] = {"name": "gae", "gamma": given.gamma}
    elif given.gamma is not None:
        _note(f"hyperparameters.gamma is dropped, because {variety} has no discount.")
    if synth.policy.provider:
        _note(f"policy.provider is {synth.policy.provider}, and Sapwood's own engine runs the model whatever it is.")
    _compare_gpus(synth.compute)
    for key, native in _NATIVE_KEYS.items():  # overriding a native key is the usual way to change one
        if _is_set(data, key) and _is_set(data, native) and source_of(native) not in (COMMAND_LINE, OVERRIDES):
            _note(f"{key} has no effect, because {source_of(native)} sets {native}, which takes priority.", "warning")
    translated = {
        # The original string, which knows the config file that a folder is relative to.
        "model": {"name": synth.policy.model and data["policy"]["model"], "max_seq_length": given.max_seq_length},
        "env": {"name": "task_app", "url": synth.task_app.url},
        "loop": loop,
        "checkpoint": {"every_steps": synth.logging.checkpoint_interval},
        "log": {"every_steps": synth.logging.log_interval},
    }
    merged = _overlay(translated, {key: value for key, value in data.items() if key not in tables})
    _describe_plan(merged["loop"], variety)
    return merged


def _is_set(data: dict[str, Any], path: str) -> bool:
    section, key = path.split(".")
    return isinstance(data.get(section), dict) and data[section].get(key) is not None


def _overlay(translated: Any, own: Any) -> Any:
    """Merges `own` over `translated`, where None means not given. Changing a `name` drops the old entry's options."""
    if not (isinstance(translated, dict) and isinstance(own, dict)):
        return own
    is_choice = translated.get("name") in ("task_app", "gae", "gspo")
    if is_choice and own.get("name", translated["name"]) != translated["name"]:
        return own
    kept = {key: value for key, value in translated.items() if value is not None}
    return own | {key: _overlay(x, own.get(key, {} if isinstance(x, dict) else x)) for key, x in kept.items()}


def _describe_plan(loop: Any, variety: str) -> None:
    keys = ("iterations", "batch_size", "group_size")
    sizes = [loop.get(key, LoopConfig.model_fields[key].default) for key in keys] if isinstance(loop, dict) else [None]
    if all(isinstance(size, int) for size in sizes):
        steps, prompts, samples = sizes
        plan = f"{variety}, {steps} steps of {prompts} prompts with {samples} samples each"
        _note(f"{plan}: {math.prod(sizes)} episodes in all.", "plan")  # type: ignore[arg-type]


def _compare_gpus(compute: _Compute) -> None:
    count = 1 if compute.gpu_count is None else compute.gpu_count
    if not count or (compute.gpu_type is None and compute.gpu_count is None):
        return
    tool = shutil.which("nvidia-smi")
    query = [tool or "", "--query-gpu=name", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True) if tool else None
    names = found.stdout.splitlines() if found and found.returncode == 0 else []
    if count > 1 or not any((compute.gpu_type or "").lower() in name.lower() for name in names):
        has = ", ".join(names) or "no NVIDIA GPU"
        _note(f"compute asks for {count} {compute.gpu_type or 'GPU'}; this machine has {has}. A run uses one device.")


def _note(text: str, label: str = "note") -> None:
    log.warning("%s", text, extra={"label": label})
