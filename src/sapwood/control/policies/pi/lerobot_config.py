"""Finds a LeRobot policy's folder, and reads its `config.json`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from sapwood.core.errors import InputError
from sapwood.system.hub import loading

Kind = Literal["pi0", "pi05"]
STATE, ACTION = "observation.state", "action"
CONFIG, WEIGHTS = "config.json", "model.safetensors"
PREPROCESSOR, POSTPROCESSOR = "policy_preprocessor.json", "policy_postprocessor.json"

_IGNORED_PREFIXES = ("optimizer_", "scheduler_", "compile_", "memory_", "pretrained_")
_IGNORED = {
    *("device", "dtype", "use_amp", "gradient_checkpointing", "freeze_vision_encoder", "train_expert_only"),
    *("push_to_hub", "repo_id", "private", "tags", "license", "trust_remote_code"),
    *("normalization_mapping", "tokenizer_max_length", "text_tokenizer_name"),
    *("use_relative_actions", "relative_exclude_joints", "action_feature_names"),
}
"""Keys about LeRobot's own training and publishing, and those that take effect only through the processors' files."""


class Feature(BaseModel):
    type: str
    shape: tuple[PositiveInt, ...]


class LeRobotConfig(BaseModel):
    """The keys that decide the actions, with LeRobot's defaults."""

    model_config = ConfigDict(extra="allow")

    type: Kind
    input_features: dict[str, Feature] = {}
    output_features: dict[str, Feature] = {}
    paligemma_variant: str = "gemma_2b"
    action_expert_variant: str = "gemma_300m"
    n_obs_steps: Literal[1] = 1
    chunk_size: PositiveInt = 50
    n_action_steps: PositiveInt = 50
    max_state_dim: PositiveInt = 32
    max_action_dim: PositiveInt = 32
    num_inference_steps: PositiveInt = 10
    time_sampling_beta_alpha: PositiveFloat = 1.5
    time_sampling_beta_beta: PositiveFloat = 1.0
    time_sampling_scale: PositiveFloat = 0.999
    time_sampling_offset: float = 0.001
    min_period: PositiveFloat = 4e-3
    max_period: PositiveFloat = 4.0
    image_resolution: tuple[PositiveInt, PositiveInt] = (224, 224)
    empty_cameras: NonNegativeInt = 0

    @property
    def may_pad_state(self) -> bool:
        """Whether lerobot 0.4 may have written it. No file records a version, but 0.5.1 added this key."""
        return self.type == "pi05" and "use_relative_actions" not in (self.model_extra or {})

    @property
    def cameras(self) -> list[str]:
        """In the order of their tokens."""
        named = [key for key, feature in self.input_features.items() if feature.type == "VISUAL"]
        empty = [f"observation.images.empty_camera_{number}" for number in range(self.empty_cameras)]
        return list(dict.fromkeys(named + empty))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a missing or malformed file of a checkpoint into an `InputError` that names it."""
    from safetensors import SafetensorError

    if not path.is_file():
        raise InputError(f"{path.parent} has no {path.name}, so it is not a whole LeRobot policy")
    try:
        yield
    except InputError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"can't read {path}, which may be damaged or partly downloaded: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        if not isinstance(content := json.loads(path.read_bytes()), dict):
            raise ValueError("it is not a JSON object")
    return content


def find_folder(name: str) -> Path:
    """A hub id is downloaded into the hub's cache."""
    with loading(name) as source:
        if Path(source).is_dir():
            return Path(source)
        from huggingface_hub import snapshot_download

        small = Path(snapshot_download(source, allow_patterns=["*.json", "policy_*.safetensors", "tokenizer/*"]))
        if (small / PREPROCESSOR).is_file():  # any other layout is refused, so its gigabytes would be wasted
            snapshot_download(source, revision=small.name, allow_patterns=[WEIGHTS])
        return small


def read_config(folder: Path, kind: Kind) -> LeRobotConfig:
    if not (folder / PREPROCESSOR).is_file() and any(folder.glob("**/norm_stats.json")):
        raise InputError(
            f"{folder} is in openpi's layout, as RLinf's checkpoints are, which records neither its prompt nor its "
            "cameras. Only LeRobot's layout is read: name a checkpoint such as lerobot/pi05_libero_finetuned_v044."
        )
    keys = read_json(folder / CONFIG)
    if (found := keys.get("type")) != kind:
        advice = f"Set policy.name={found}." if found in ("pi0", "pi05") else f"Name a {kind} folder of LeRobot's."
        raise InputError(f"{folder / CONFIG} has the type {found!r}, and policy.name is {kind}. {advice}")
    with reading(folder / CONFIG):
        config = LeRobotConfig.model_validate(keys)
    extra = (config.model_extra or {}).items()
    switched_on = [key for key, value in extra if (value.get("enabled", value) if isinstance(value, dict) else value)]
    if refused := [key for key in switched_on if key not in _IGNORED and not key.startswith(_IGNORED_PREFIXES)]:
        raise InputError(f"{folder / CONFIG} sets {', '.join(refused)}, which Sapwood's {kind} doesn't implement")
    if len(set(config.image_resolution)) > 1:
        raise InputError(f"{folder / CONFIG}: image_resolution must be square, not {list(config.image_resolution)}")
    return config
