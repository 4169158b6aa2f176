"""Writes a trained OpenVLA in upstream's layout: the merged model, and the adapter alone in `lora_adapter`."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from sapwood.control.policies.openvla.checkpoint import LANGUAGE_MODEL, Checkpoint
from sapwood.engine.model.tensor_files import match_permissions
from sapwood.engine.model.weights import Weights, write_weights

SHARD_BYTES = 4 * 10**9
_COPIED = (
    *("config.json", "generation_config.json", "dataset_statistics.json"),
    *("preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("configuration_prismatic.py", "modeling_prismatic.py", "processing_prismatic.py"),
)


def write_merged(checkpoint: Checkpoint, weights: Weights, folder: Path) -> None:
    """Only one shard is in memory at a time."""
    weights = weights.renamed(lambda name: LANGUAGE_MODEL + name)
    places, size, shards = dict[str, int](), 0, 0
    for shards, shard in enumerate(_shards(checkpoint, weights), 1):
        try:
            save_file(shard, folder / f"{shards}.part", metadata={"format": "pt"})
        except SafetensorError as error:  # safetensors reports a full disk this way
            raise OSError(f"{folder}: {error}") from error
        places |= dict.fromkeys(shard, shards)
        size += sum(x.nbytes for x in shard.values())
    files = {number: f"model-{number:05}-of-{shards:05}.safetensors" for number in range(1, shards + 1)}
    for number, file in files.items():
        (folder / f"{number}.part").rename(folder / file)
    index = {"metadata": {"total_size": size}, "weight_map": {name: files[n] for name, n in sorted(places.items())}}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")
    match_permissions(folder)
    for file in set(_COPIED).intersection(checkpoint.files.names):
        shutil.copyfile(checkpoint.files.path(file), folder / file)
    (folder / "lora_adapter").mkdir()
    write_weights(weights, folder / "lora_adapter", checkpoint.name)


def _shards(checkpoint: Checkpoint, weights: Weights) -> Iterator[dict[str, Tensor]]:
    """Adapted layers are in fp32, since rounding the sum to half precision can lose most of a small update."""
    shard, size = dict[str, Tensor](), 0
    for name, tensor in checkpoint.files.tensors(("vision_backbone.", "projector.", LANGUAGE_MODEL)):
        if size >= SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        if adapter := weights.adapters.get(name.removesuffix(".weight")):
            down, up, scale = adapter
            tensor = tensor.float().addmm(up.detach().cpu(), down.detach().cpu(), alpha=scale)
        shard[name], size = tensor, size + tensor.nbytes
    yield shard
