"""Reads a PEFT adapter's `adapter_config.json`, and refuses by name whatever plain LoRA can't honour."""

import json
import math
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.types import PositiveFloat, PositiveInt

from sapwood.core.errors import InputError
from sapwood.system.files import read_text

CONFIG_FILE = "adapter_config.json"
MERGE_ADVICE = "Merge it with PEFT's merge_and_unload, and use that folder as model.name."
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "megatron_core", "qalora_group_size"),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "ensure_weight_tying"),
    *("eva_config", "lora_dropout", "revision"),
}
"""Keys that don't change what saved tensors compute. The tensors themselves tell which layers are adapted."""
_PLAIN_VALUES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # PiSSA and the like also change the base weights
}


class PeftConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    r: PositiveInt
    lora_alpha: PositiveFloat
    base_model_name_or_path: str | None = None
    use_rslora: bool = False
    target_modules: list[str] | str = []
    target_parameters: list[str] = []
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], PositiveFloat] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in data.items() if value is not None}

    @property
    def rank(self) -> int:
        """The largest of any layer."""
        return max([self.r, *self.rank_pattern.values()])

    @property
    def alpha(self) -> float:
        """The alpha that gives plain LoRA of that rank the same scale."""
        return self.lora_alpha * (self.rank / self._divisor(self.r))

    def scale(self, name: str, rank: int) -> float:
        """That of a module or parameter, by its name in the model that the adapter was made on."""
        alphas = (x for key, x in self.alpha_pattern.items() if re.fullmatch(rf"(.*\.)?({key.pattern})", name))
        return next(alphas, self.lora_alpha) / self._divisor(rank)

    def _divisor(self, rank: int) -> float:
        return math.sqrt(rank) if self.use_rslora else rank


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file() and not (folder / "config.json").exists()


def is_foreign_adapter(folder: Path) -> bool:
    """Whether it is an adapter, and not a checkpoint. One that Sapwood exported counts too."""
    own = folder / "trainer_state.pt", folder / "trainer_state.json", folder / "metadata.json"
    return (folder / CONFIG_FILE).is_file() and not any(path.exists() for path in own)


def read_peft_config(folder: Path) -> PeftConfig:
    path = folder / CONFIG_FILE
    try:
        data = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(data, dict) or not data.get("peft_type"):
        raise InputError(f"{path} is not a PEFT config: it has no peft_type")
    for key in "peft_type", *sorted(data.keys() - PeftConfig.model_fields.keys() - _WITHOUT_EFFECT):
        if data[key] and data[key] not in _PLAIN_VALUES.get(key, ()):
            setting = f"{key}: {json.dumps(data[key]):.80}"
            raise InputError(f"{path} has {setting}, and only plain LoRA can go on training. {MERGE_ADVICE}")
    try:
        return PeftConfig.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path}: {fault['loc'][0]}: {fault['msg']}") from None
