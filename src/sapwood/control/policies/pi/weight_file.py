"""`WeightFile`: a LeRobot `model.safetensors`, its tensors under transformers' names, and the model that they fit."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn

from sapwood.control.policies.pi.lerobot_config import LeRobotConfig, reading
from sapwood.core.errors import InputError

EMBEDDING = "model.vlm.language_model.embed_tokens.weight"
VLM_HEAD, EXPERT_HEAD = "vlm_head.weight", "expert_head.weight"
"""LeRobot saves two language-model heads, which no action depends on."""
_VLM, _EXPERT, _TOWER = "model.vlm.language_model.", "model.dit.", "model.vlm.vision_tower."
_RENAMED = {
    "paligemma_with_expert.paligemma.model.vision_tower.vision_model.": _TOWER,  # saved before transformers 5.6
    "paligemma_with_expert.paligemma.model.": "model.vlm.",
    "paligemma_with_expert.paligemma.lm_head.": "vlm_head.",
    "paligemma_with_expert.gemma_expert.model.": _EXPERT,
    "paligemma_with_expert.gemma_expert.lm_head.": "expert_head.",
    "action_out_proj.": "action_out_proj.",
}
_VARIANTS = {"gemma_2b": (2048, 18), "gemma_300m": (1024, 18)}
"""Width and depth."""
_SIGLIP = 1152, 27
_SIGLIP_HEADS = 16


def transformers_name(saved: str) -> str:
    saved = saved.removeprefix("model.")
    for start, replacement in _RENAMED.items():
        if saved.startswith(start):
            return replacement + saved.removeprefix(start)
    return f"embed_action_time.{saved}"


def match_names(saved: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """The saved name of each tensor, by transformers' name."""
    names = {transformers_name(name): name for name in saved}
    if EMBEDDING not in names and VLM_HEAD in names:  # where both are saved they may differ, and the head is not used
        names[EMBEDDING] = names.pop(VLM_HEAD)
    return names


class WeightFile:
    def __init__(self, path: Path) -> None:
        """Reads only the header, which also shows whether the file is whole."""
        self.path = path
        with reading(path), self.open() as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            self.shapes = {name: tuple(part.get_shape()) for name, part in slices.items()}
            self.dtypes = {name: part.get_dtype() for name, part in slices.items()}
        self.names = match_names(self.shapes)
        if odd := [name for name, dtype in self.dtypes.items() if dtype not in ("F32", "BF16", "F16")]:
            raise InputError(f"{path} holds {odd[0]} as {self.dtypes[odd[0]]}, and quantised weights aren't read")

    def open(self) -> Any:
        return safe_open(self.path, "pt")

    def fingerprint(self) -> str:
        """Hashes the first values of each tensor, the same for any dtype that the file is in."""
        with self.open() as file:
            starts = [file.get_slice(name)[:1].flatten()[:64].bfloat16() for _, name in sorted(self.names.items())]
        return hashlib.sha256(torch.cat(starts).float().numpy().tobytes()).hexdigest()


def empty_model(config: LeRobotConfig, shapes: Mapping[str, tuple[int, ...]], source: object) -> nn.Module:
    """transformers' model on the meta device. `shapes`, by saved name, must be exactly its parameters'."""
    prefix, names = config.type.upper(), match_names(shapes)
    if not hasattr(transformers, f"{prefix}ForConditionalGeneration"):
        raise InputError(
            f"transformers {transformers.__version__} has no {config.type} model. "
            "Install a later one: pip install 'transformers>=5.27'"
        )
    found = {name: shapes[saved] for name, saved in names.items()}
    try:
        settings = getattr(transformers, f"{prefix}Config")(**_settings(config, found))
        with torch.device("meta"):
            model = getattr(transformers, f"{prefix}ForConditionalGeneration")(settings)
    except KeyError as error:
        raise InputError(f"{source} is not a whole {config.type} model: it lacks {error.args[0]}") from None
    except (ValueError, ZeroDivisionError) as error:
        raise InputError(f"the shapes in {source} are not those of a {config.type} model: {error}") from None
    model.model.dit.embed_tokens = None  # the expert reads no tokens
    expected = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    if missing := [name for name in expected if name not in found]:
        raise InputError(f"{source} is not a whole {config.type} model: it lacks {_some(missing)}")
    if unknown := [names[name] for name in found if name not in (*expected, VLM_HEAD, EXPERT_HEAD)]:
        raise InputError(f"{source} has tensors that a {config.type} model doesn't: {_some(unknown)}")
    for name, shape in expected.items():
        if found[name] != shape:
            raise InputError(
                f"{source} has {names[name]} of shape {list(found[name])}, where its config.json and its other "
                f"tensors need {list(shape)}"
            )
    return model


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _settings(config: LeRobotConfig, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    vocabulary, _ = shapes[EMBEDDING]
    text = _gemma(shapes, _VLM, config.paligemma_variant) | {"vocab_size": vocabulary}
    expert = _gemma(shapes, _EXPERT, config.action_expert_variant) | {"vocab_size": vocabulary}
    for shared in ("num_hidden_layers", "head_dim"):  # each layer of the expert attends to the same layer of the VLM
        text[shared] = expert[shared] = max(text[shared], expert[shared])
    width, _, patch, _ = shapes[f"{_TOWER}embeddings.patch_embedding.weight"]
    vision = {
        "model_type": "siglip_vision_model",
        "hidden_size": width,
        "intermediate_size": shapes[f"{_TOWER}encoder.layers.0.mlp.fc1.weight"][0],
        "num_hidden_layers": _depth(shapes, f"{_TOWER}encoder.", width, _SIGLIP),
        "num_attention_heads": _SIGLIP_HEADS,
        "patch_size": patch,
        "image_size": config.image_resolution[0],
        "vision_use_head": False,
    }
    vlm = {"model_type": "paligemma", "text_config": text, "vision_config": vision}
    sizes = {"projection_dim": text["hidden_size"], "hidden_size": text["hidden_size"]}
    state = {"max_state_dim": config.max_state_dim} if config.type == "pi0" else {}
    return {"vlm_config": vlm | sizes, "dit_config": expert, "max_action_dim": config.max_action_dim} | state


def _gemma(shapes: Mapping[str, tuple[int, ...]], start: str, variant: str) -> dict[str, Any]:
    """Every variant has one key head, so the shapes give the heads."""
    head_size, width = shapes[f"{start}layers.0.self_attn.k_proj.weight"]
    return {
        "model_type": "gemma",
        "hidden_size": width,
        "intermediate_size": shapes[f"{start}layers.0.mlp.up_proj.weight"][0],
        "num_hidden_layers": _depth(shapes, start, width, _VARIANTS.get(variant, (0, 0))),
        "num_attention_heads": shapes[f"{start}layers.0.self_attn.q_proj.weight"][0] // head_size,
        "num_key_value_heads": 1,
        "head_dim": head_size,
    }


def _depth(shapes: Mapping[str, tuple[int, ...]], start: str, width: int, published: tuple[int, int]) -> int:
    """A model of the published width must have the published depth, or lost last layers would go unnoticed."""
    if width == published[0]:
        return published[1]
    pattern = re.compile(rf"{re.escape(start)}layers\.(\d+)\.")
    return len({match[1] for match in map(pattern.match, shapes) if match})
