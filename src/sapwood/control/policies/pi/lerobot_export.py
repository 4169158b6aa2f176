"""Writes a trained policy as a whole LeRobot folder."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.pi.lerobot_config import (
    ACTION,
    CONFIG,
    POSTPROCESSOR,
    PREPROCESSOR,
    STATE,
    WEIGHTS,
    read_json,
)
from sapwood.control.policies.pi.processors import FORMER_NAMES, NORMALIZE, TOKENIZE, UNNORMALIZE, Processors
from sapwood.control.policies.pi.weight_file import EMBEDDING, VLM_HEAD, WeightFile

_OF_THE_BASE = ("pretrained_path", "pretrained_revision", "repo_id", "text_tokenizer_name")
"""Where the base checkpoint was trained from and published to. These may be private paths."""


@torch.no_grad()
def write_weights(base: WeightFile, network: nn.Module, lora: nn.ModuleDict, folder: Path) -> None:
    """One tensor at a time. Those that changed are float32, since bfloat16 would round small updates away.

    The VLM's unused head becomes a copy of the embedding, because transformers' loader takes it for that.
    """
    trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    adapters: dict[str, Any] = {str(adapter.target): adapter for adapter in lora.values()}
    sources = {saved: EMBEDDING if name == VLM_HEAD else name for name, saved in base.names.items()}
    dtypes = {
        saved: "F32" if name in trained or name in adapters else base.dtypes[base.names[name]]
        for saved, name in sources.items()
    }
    order = sorted(sources, key=lambda saved: (dtypes[saved] != "F32", saved))  # so that each tensor is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for saved in order:
        shape = base.shapes[base.names[sources[saved]]]
        start, end = end, end + math.prod(shape) * (4 if dtypes[saved] == "F32" else 2)
        header[saved] = {"dtype": dtypes[saved], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with base.open() as file, (folder / WEIGHTS).open("wb") as written:
        written.write(len(text).to_bytes(8, "little") + text)
        for name in map(sources.__getitem__, order):
            tensor = trained[name].detach().cpu() if name in trained else file.get_tensor(base.names[name])
            if name in adapters:
                tensor = tensor.float() + adapters[name].delta().cpu()
            written.write(tensor.flatten().view(torch.uint8).numpy().data)


def write_config(source: Path, folder: Path, spaces: Spaces, chunk: int, horizon: int, steps: int) -> None:
    config = {key: value for key, value in read_json(source / CONFIG).items() if key not in _OF_THE_BASE}
    config |= {"n_action_steps": chunk, "chunk_size": horizon, "num_inference_steps": steps}
    config.setdefault("input_features", {})[STATE] = {"type": "STATE", "shape": spaces.observations["state"]}
    config["output_features"] = {ACTION: {"type": "ACTION", "shape": [spaces.action_size]}}
    _write_json(folder / CONFIG, config)


def write_processors(source: Path, folder: Path, processors: Processors, tokenizer: Any) -> None:
    """With the statistics and the tokenizer that the run used. It follows `write_config`."""
    config = read_json(folder / CONFIG)
    statistics = {
        NORMALIZE: processors.state.statistics | processors.targets.statistics,
        UNNORMALIZE: processors.actions.statistics,
    }
    features = {NORMALIZE: config["input_features"] | config["output_features"], UNNORMALIZE: config["output_features"]}
    tokenizer.save_pretrained(folder / "tokenizer")
    for file in (PREPROCESSOR, POSTPROCESSOR):
        pipeline = read_json(source / file)
        for number, step in enumerate(pipeline["steps"]):
            name = step["registry_name"] = FORMER_NAMES.get(step["registry_name"], step["registry_name"])
            options = step.setdefault("config", {})
            if name == TOKENIZE:
                options["tokenizer_name"], step["artifacts"] = "tokenizer", {"tokenizer_name": "tokenizer"}
            if statistics.get(name):
                options["features"] = features[name]
                options.pop("normalize_observation_keys", None)
                step["state_file"] = f"{Path(file).stem}_step_{number}_{name}.safetensors"
                save_file({key: x.clone() for key, x in statistics[name].items()}, folder / step["state_file"])
            else:
                step.pop("state_file", None)
        _write_json(folder / file, pipeline)


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
