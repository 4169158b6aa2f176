"""Writes a model in `transformers`' format without ever holding more than a file's worth of it."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import dot_natural_key, revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from sapwood.engine.model.tensor_files import write_tensors
from sapwood.system.progress import note_progress

FILE_BYTES = 10**9
"""A file ends with the layer that takes it past this size."""
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def write_by_layer(module: Any, names: Iterable[str], read: Callable[[str], Tensor], folder: Path) -> None:
    """`read` gives a tensor by its name in memory. `module` gives the config, and the names that a checkpoint uses."""
    folder.mkdir(parents=True, exist_ok=True)
    files: list[list[str]] = []
    sizes: dict[Any, int] = defaultdict(int)
    for tensors in _file_contents(module, names, read):
        write_tensors(folder / f"{len(files)}.safetensors", tensors)
        files.append(list(tensors))
        for x in tensors.values():
            sizes[x.dtype] += x.nbytes
    for path in filter(lambda x: _WEIGHT_FILE.fullmatch(x.name), list(folder.iterdir())):
        path.unlink()  # a loader would take an earlier single file, and not the new index
    places: dict[str, str] = {}
    for number, keys in enumerate(files):
        name = f"model-{number + 1:05d}-of-{len(files):05d}.safetensors" if len(files) > 1 else SAFE_WEIGHTS_NAME
        (folder / f"{number}.safetensors").rename(folder / name)
        places |= dict.fromkeys(keys, name)
    if len(files) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")
    _write_configs(module, max(sizes, key=sizes.__getitem__), folder)


def _file_contents(module: Any, names: Iterable[str], read: Callable[[str], Tensor]) -> Iterator[dict[str, Tensor]]:
    """A layer is converted together, since a checkpoint may join tensors that are apart in memory."""
    layers = defaultdict(list)
    for name in sorted(names, key=dot_natural_key):
        layers[re.sub(r"(\.\d+)\..*", r"\1", name)].append(name)
    held, own = dict[str, Tensor](), module.state_dict().keys()
    for keys in layers.values():
        if sum(x.nbytes for x in held.values()) >= FILE_BYTES:
            yield held
            held.clear()
        converted = revert_weight_conversion(module, {key: read(key).detach().cpu() for key in keys if key in own})
        # safetensors refuses tensors that share memory, as the experts that were split from one stack do.
        held |= {key: x.clone() if x.nbytes < x.untyped_storage().nbytes() else x for key, x in converted.items()}
        held |= {key: read(key) for key in keys if key not in own}
        note_progress()
    yield held


def _write_configs(module: Any, dtype: Any, folder: Path) -> None:
    config = module.config
    config.architectures = [type(module).__name__]
    for each in filter(None, (config, *(getattr(config, key, None) for key in config.sub_configs))):
        each.dtype = dtype
    config.save_pretrained(folder)
    if module.can_generate():
        module.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)
