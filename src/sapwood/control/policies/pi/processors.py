"""Reads the steps that LeRobot runs before and after the model, and refuses any that Sapwood wouldn't reproduce."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, PositiveInt
from safetensors.torch import load_file
from torch import Tensor

from sapwood.control.policies.pi.lerobot_config import (
    ACTION,
    POSTPROCESSOR,
    PREPROCESSOR,
    STATE,
    Feature,
    Kind,
    read_json,
    reading,
)
from sapwood.control.policies.pi.normalizer import Normalizer
from sapwood.core.errors import InputError

NORMALIZE, UNNORMALIZE, TOKENIZE = "normalizer_processor", "unnormalizer_processor", "tokenizer_processor"
_RENAME, _RELATIVE = "rename_observations_processor", "relative_actions_processor"
_ABSOLUTE = "absolute_actions_processor"
FORMER_NAMES = {"delta_actions_processor": _RELATIVE}
"""Steps as lerobot 0.5.1 saved them."""
_PROMPT = {"pi0": "pi0_new_line_processor", "pi05": "pi05_prepare_state_tokenizer_processor_step"}
_PLUMBING = {"to_batch_processor": set(), "device_processor": {"device", "float_dtype"}}
_NORMALIZER_KEYS = {"eps", "features", "norm_map", "normalize_observation_keys"}
_KEYS = _PLUMBING | {
    _RENAME: {"rename_map"},
    _RELATIVE: {"enabled", "exclude_joints", "action_names"},
    _ABSOLUTE: {"enabled"},
    NORMALIZE: _NORMALIZER_KEYS,
    UNNORMALIZE: _NORMALIZER_KEYS,
    TOKENIZE: {"tokenizer_name", "max_length", "truncation", "task_key", "padding", "padding_side"},
    _PROMPT["pi0"]: set(),
    _PROMPT["pi05"]: {"max_state_dim", "task_key"},
}
"""Each step's options that are implemented, or that can't change the actions."""


class _Options(BaseModel):
    """The options of every kind of step, with LeRobot's defaults."""

    rename_map: dict[str, str] = {}
    enabled: bool = False
    exclude_joints: list[str] = []
    action_names: list[str] | None = None
    eps: float = 1e-8
    features: dict[str, Feature] = {}
    norm_map: dict[str, str] = {}
    normalize_observation_keys: list[str] | None = None
    tokenizer_name: str = "google/paligemma-3b-pt-224"
    max_length: PositiveInt = 512
    truncation: bool = True


class _Step(BaseModel):
    registry_name: str | None = None
    config: dict[str, Any] = {}
    state_file: str | None = None
    artifacts: dict[str, str] = {}


class _Pipeline(BaseModel):
    steps: list[_Step]


@dataclass(frozen=True)
class Processors:
    rename_map: dict[str, str]
    tokenizer: str
    """A hub id or a folder."""
    max_tokens: int
    truncates: bool
    state: Normalizer
    targets: Normalizer
    """For demonstrated actions."""
    actions: Normalizer
    """For the model's actions."""
    _relative: _Options

    def relative_dimensions(self, size: int) -> list[bool]:
        """Which numbers of an action are offsets from the same numbers of the state."""
        excluded = [joint.lower() for joint in self._relative.exclude_joints if joint]
        names = [*(self._relative.action_names or ()), *[""] * size][:size]
        return [self._relative.enabled and not any(joint in name.lower() for joint in excluded) for name in names]


def read_processors(folder: Path, kind: Kind, statistics: Path | None) -> Processors:
    """`statistics`, a data set's `meta/stats.json`, replaces the folder's own, as LeRobot's fine-tuning does."""
    numbers, text = [_RENAME, _RELATIVE, NORMALIZE], [_PROMPT[kind], TOKENIZE]
    before = _read_steps(folder / PREPROCESSOR, [numbers + text] if kind == "pi05" else [numbers, text])
    after = _read_steps(folder / POSTPROCESSOR, [[UNNORMALIZE, _ABSOLUTE]])
    steps = before | after
    with reading(folder / PREPROCESSOR):
        options = {name: _Options.model_validate(steps.get(name, _Step()).config) for name in _KEYS}
    if options[_RELATIVE].enabled != options[_ABSOLUTE].enabled:
        raise InputError(f"{folder} enables only one of {_RELATIVE} and {_ABSOLUTE}")
    if statistics:
        given = returned = _dataset_statistics(statistics)
    else:
        given, returned = (_saved_statistics(folder, steps[name]) for name in (NORMALIZE, UNNORMALIZE))
    inputs, outputs, tokens = options[NORMALIZE], options[UNNORMALIZE], options[TOKENIZE]
    if (mode := inputs.norm_map.get("VISUAL", "IDENTITY")) != "IDENTITY":
        raise InputError(f"{folder / PREPROCESSOR} normalises images by {mode}, and only IDENTITY is implemented")
    only = inputs.normalize_observation_keys
    scales_state = statistics or (STATE in inputs.features and (only is None or STATE in only))
    tokenizer = steps[TOKENIZE].artifacts.get("tokenizer_name")
    return Processors(
        options[_RENAME].rename_map,
        str(_inside(folder, tokenizer)) if tokenizer else tokens.tokenizer_name,
        tokens.max_length,
        tokens.truncation,
        Normalizer(STATE, inputs.norm_map.get("STATE"), given if scales_state else {}, inputs.eps),
        Normalizer(ACTION, inputs.norm_map.get("ACTION"), given, inputs.eps),
        Normalizer(ACTION, outputs.norm_map.get("ACTION"), returned, outputs.eps),
        options[_RELATIVE],
    )


def _read_steps(path: Path, orders: list[list[str]]) -> dict[str, _Step]:
    """Each of `orders` lists steps that must come in that order."""
    entries = read_json(path)
    with reading(path):
        steps = _Pipeline.model_validate(entries).steps
    known = {name for order in orders for name in order}
    names = [step.registry_name or str(entry.get("class")) for step, entry in zip(steps, entries["steps"], strict=True)]
    names = [FORMER_NAMES.get(name, name) for name in names]
    for name, step in zip(names, steps, strict=True):
        if name not in known and name not in _PLUMBING:
            raise InputError(f"{path} has the step {name}, which Sapwood doesn't implement")
        if unknown := sorted(set(step.config) - _KEYS[name]):
            raise InputError(f"{path} gives {name} the option {unknown[0]}, which Sapwood doesn't implement")
    for order in orders:
        expected = [name for name in order if name in names or name not in (_RENAME, _RELATIVE, _ABSOLUTE)]
        if (found := [name for name in names if name in order]) != expected:
            raise InputError(f"{path} must have the steps {expected}, in that order, and has {found}")
    return dict(zip(names, steps, strict=True))


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"a processor of {folder} names {name}, which is outside that folder")
    return folder / name


def _saved_statistics(folder: Path, step: _Step) -> dict[str, Tensor]:
    if step.state_file is None:
        return {}
    with reading(path := _inside(folder, step.state_file)):
        return load_file(path)


def _dataset_statistics(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"policy.statistics must be a data set's meta/stats.json, and {path} is not a file")
    columns = read_json(path)
    try:
        return {f"{key}.{name}": torch.tensor(x).float() for key in (STATE, ACTION) for name, x in columns[key].items()}
    except (KeyError, AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(f"{path} must give statistics of {STATE} and {ACTION}, as lists of numbers") from None
