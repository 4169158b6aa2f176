"""safetensors files, read a slice at a time. A file that holds shards says in its header where each one belongs."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sapwood.engine.model.shards import Index, Shard, ShardedTensors, StoredShard


def write_tensors(path: Path, tensors: Mapping[str, Tensor], shards: Mapping[str, Shard] | None = None) -> None:
    header = {"format": "pt"} if shards is None else {"shards": json.dumps({x: astuple(shards[x]) for x in tensors})}
    try:
        save_file({name: x.detach().cpu().contiguous() for name, x in tensors.items()}, path, metadata=header)
    except SafetensorError as error:  # safetensors reports a full disk this way
        raise OSError(f"{path}: {error}") from error
    match_permissions(path.parent, path.name)


def match_permissions(folder: Path, pattern: str = "*.safetensors") -> None:
    """safetensors writes files that only their owner can read, which stops a server that runs as another user."""
    for path in folder.glob(pattern):
        path.chmod(folder.stat().st_mode & 0o666)


def open_tensors(paths: Iterable[Path | str]) -> ShardedTensors:
    """Reads only the files' headers."""
    stored = defaultdict(list)
    for path in paths:
        with safe_open(path, "pt") as file:
            shards = json.loads((file.metadata() or {}).get("shards", "{}"))
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                whole = Shard.all_of(file.get_slice(name).get_shape())
                shard = Shard(*map(tuple, shards[name])) if name in shards else whole
                stored[name].append(StoredShard(shard, partial(_read, path, name)))
    return ShardedTensors(dict(stored))


def _read(path: Path | str, name: str, index: Index) -> Tensor:
    """The file is mapped anew each time, since the pages that a mapping has read count as this process's memory."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)[index].clone(memory_format=torch.contiguous_format)
