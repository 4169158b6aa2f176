"""A checkpoint's tensors under llama.cpp's names and in its layouts, one at a time."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import gguf
import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from sapwood.commands.gguf.source import Source, Unsupported
from sapwood.engine.model.stored_model import weight_files

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_NOT_THE_TEXT_MODEL = re.compile(r"(model\.)?(visual|mtp)\.")
_EXPERT = re.compile(r"(?<=\.experts)\.\d+(?=\.)")
_ALWAYS_FP32 = ("ssm_conv1d.weight", "ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight")
"""Besides vectors. llama.cpp's convolution takes nothing else, and rounding a router's input changes its choice."""


def converted_tensors(folder: Path, source: Source, *, shapes_only: bool) -> Iterator[tuple[str, Tensor]]:
    """With `shapes_only`, they are on the `meta` device and no weights are read."""
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == source.architecture)
    names = gguf.get_tensor_name_map(architecture, source.config.num_hidden_layers)
    for stored_name, stored in _stored_tensors(folder, shapes_only):
        for name, tensor in _converted(stored_name, stored, source):
            if (new_name := names.get_name(name, (".weight", ".bias"))) is None:
                raise Unsupported("this model", f"llama.cpp has no place for its tensor {stored_name}")
            yield new_name, tensor.float() if tensor.ndim == 1 or new_name.endswith(_ALWAYS_FP32) else tensor
    if (rope := source.config.rope_parameters)["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, source.head_dim, 2) / source.head_dim)
        yield "rope_freqs.weight", plain / ROPE_INIT_FUNCTIONS["llama3"](source.config, "cpu")[0]


def _stored_tensors(folder: Path, shapes_only: bool) -> Iterator[tuple[str, Tensor]]:
    """The text model's tensors. Experts that are stored one by one are stacked."""
    parts = defaultdict(list)
    for path in weight_files(str(folder)):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                if not _NOT_THE_TEXT_MODEL.match(key):
                    parts[_EXPERT.sub("", key)].append((path, key))
    for name in sorted(parts, key=_natural_order):
        places = sorted(parts[name], key=lambda place: _natural_order(place[1]))
        is_stack = places[0][1] != name
        tensors = _read(places, shapes_only)
        yield name.replace("language_model.", ""), torch.stack([*tensors]) if is_stack else next(tensors)


def _natural_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]


def _read(places: list[tuple[str, str]], shapes_only: bool) -> Iterator[Tensor]:
    """Opens the files anew, since what was read through an open one stays in the process's resident memory."""
    for path, group in groupby(places, key=lambda place: place[0]):
        with safe_open(path, "pt") as file:
            for _, key in group:
                header = file.get_slice(key)
                empty = torch.empty(header.get_shape(), dtype=_DTYPES[header.get_dtype()], device="meta")
                yield empty if shapes_only else file.get_tensor(key)


def _converted(name: str, tensor: Tensor, source: Source) -> Iterator[tuple[str, Tensor]]:
    if name.endswith("experts.gate_up_proj"):
        for part, half in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
            yield name.replace("gate_up", part) + ".weight", half
    elif name.endswith("experts.down_proj"):
        yield f"{name}.weight", tensor
    elif source.architecture == "llama" and re.search(r"\.[qk]_proj\.", name):
        # llama.cpp rotates a Llama's neighbouring dimensions together, and `transformers` the two halves of a head.
        yield name, tensor.unflatten(0, (-1, 2, source.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    elif ".linear_attn." in name:
        yield name.replace("dt_bias", "dt_proj.bias"), _delta_net(name.partition(".linear_attn.")[2], tensor, source)
    elif source.is_hybrid and name.endswith("norm.weight"):
        yield name, tensor.float() + 1  # Qwen3.5 stores a norm's scale as its distance from 1
    else:
        yield name, tensor


def _delta_net(name: str, tensor: Tensor, source: Source) -> Tensor:
    """With K key heads, llama.cpp pairs value head i with key head i mod K. In `transformers`, neighbours share one."""
    config = source.config
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads

    def reordered(values: Tensor, dim: int = 0) -> Tensor:
        heads = values.unflatten(dim, (key_heads, value_heads // key_heads, -1))
        return heads.transpose(dim, dim + 1).flatten(dim, dim + 2)

    match name:
        case "norm.weight":
            return tensor
        case "A_log":
            return reordered(-tensor.float().exp())
        case "out_proj.weight":
            return reordered(tensor, dim=1)
        case "in_proj_qkv.weight" | "conv1d.weight":
            rows, values_start = tensor.flatten(1), 2 * key_heads * config.linear_key_head_dim
            return torch.cat([rows[:values_start], reordered(rows[values_start:])])
    return reordered(tensor)
