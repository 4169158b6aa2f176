"""`StoredModel`: a pretrained model's files, read one parameter or one shard at a time, under its names in memory.

`transformers` renames some tensors as it loads them, and fuses a mixture's experts. Its own rules are applied here.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from sapwood.engine.model.fingerprint import FIRST_VALUES
from sapwood.engine.model.pretrained import auto_class, load_config
from sapwood.engine.model.quantization import stored_quantization
from sapwood.engine.model.shards import Index, Shard, ShardedTensors, StoredShard
from sapwood.engine.model.tensor_files import open_tensors
from sapwood.system.hub import loading


class NotSliceableError(Exception):
    """The model can only be loaded whole. The message says why."""


def find_files(name: str, files: Iterable[str]) -> list[str]:
    """The paths of those that the model has."""
    with loading(name, "the files of") as source:
        found = [cached_file(source, file, _raise_exceptions_for_missing_entries=False) for file in files]
    return list(filter(None, found))


def weight_files(name: str) -> list[str]:
    """The paths of a model's safetensors files."""
    if whole := find_files(name, [SAFE_WEIGHTS_NAME]):
        return whole
    if not (index := find_files(name, [SAFE_WEIGHTS_INDEX_NAME])):
        return []
    return find_files(name, sorted({*json.loads(Path(index[0]).read_bytes())["weight_map"].values()}))


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers stay real, since those such as RoPE's frequencies are computed as a model is built, and never stored."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def empty_model(name: str, dtype: torch.dtype) -> Any:
    """The model that `from_pretrained` would give, with its parameters on the meta device."""
    config = load_config(name)
    with loading(name) as source:
        with _parameters_on_meta():
            module = auto_class(config).from_config(config, dtype=dtype, trust_remote_code=False)
        with suppress(OSError):  # `from_pretrained` too does without one that is missing or unreadable
            module.generation_config = GenerationConfig.from_pretrained(source)
    for key, parameter in module.named_parameters():
        if any(re.search(pattern, key) for pattern in module._keep_in_fp32_modules_strict or ()):  # noqa: SLF001
            parameter.data = parameter.data.float()
    return module


class StoredModel:
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.module = module = empty_model(name, dtype)
        if quantization := stored_quantization(module.config):
            raise NotSliceableError(f"it is stored in {quantization}")
        with loading(name):
            self._files = open_tensors(weight_files(name))
        if not self._files:
            raise NotSliceableError("it has no safetensors files")
        self._first_values: dict[str, Tensor] = {}
        self.unused = list[str]()
        """The stored tensors that the model's class has no place for."""
        stored = self._by_own_name()
        self.tensors = ShardedTensors({key: [part] for key, part in stored.items()})
        for key, parameter in module.named_parameters():
            if self.tensors.shapes.get(key) != tuple(parameter.shape):
                raise NotSliceableError(f"its files have no {key} of the shape that its config gives")

    def read_unused(self, key: str) -> Tensor:
        return self._files[key]

    def first_values(self, name: str) -> Tensor:
        if name not in self._first_values:
            whole = Shard.all_of(self.tensors.shapes[name])
            rows = -(-FIRST_VALUES * whole.shape[0] // max(1, whole.numel)) if whole.shape else 0
            first = whole.narrow(0, 0, min(rows, whole.shape[0])) if whole.shape else whole
            self._first_values[name] = self.tensors.read(name, first).flatten()[:FIRST_VALUES].clone()
        return self._first_values[name]

    def _by_own_name(self) -> dict[str, StoredShard]:
        own, rules = self.module.state_dict(keep_vars=True), get_model_conversion_mapping(self.module)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        found, sources, prefix = {}, defaultdict(list), self.module.base_model_prefix
        for key in sorted(self._files, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, own)
            if name not in own and key in own:
                name, pattern = key, None
            if name not in own:
                self.unused.append(key)
            elif pattern:
                sources[name].append((key, pattern))
            else:
                found[name] = StoredShard(Shard.all_of(self._files.shapes[key]), partial(self._read, key))
        for first, keys in sources.items():
            converter = next(rule for rule in converters if keys[0][1] in rule.source_patterns)
            convert = partial(self._convert, converter, first, keys)
            for name, x in convert(lambda key: torch.empty(self._files.shapes[key], device="meta")).items():
                found[name] = StoredShard(Shard.all_of(x.shape), partial(self._read_converted, convert, name))
        self.module._weight_conversions = [x for x in rules if x.was_used()]  # noqa: SLF001 (it saves as it was stored)
        return _with_tied_names(found, own)

    def _read(self, key: str, index: Index) -> Tensor:
        shard = Shard.all_of(self._files.shapes[key])
        for dim, span in enumerate(index):
            shard = shard.narrow(dim, span.start, span.stop)
        return self._files.read(key, shard)

    def _convert(
        self, rule: Any, first: str, keys: Sequence[tuple[str, str]], read: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        rule = deepcopy(rule)
        for key, pattern in keys:
            rule.add_tensor(first, key, pattern, read(key))
        results = rule.convert(first, model=self.module, config=self.module.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}

    def _read_converted(self, convert: Callable[..., dict[str, Tensor]], name: str, index: Index) -> Tensor:
        """It is made whole for a moment, so its first values are kept to spare doing that again."""
        whole = convert(self._files.read)[name]
        self._first_values[name] = whole.flatten()[:FIRST_VALUES].clone()
        return whole[index].clone(memory_format=torch.contiguous_format)


def _with_tied_names(found: Mapping[str, StoredShard], own: Mapping[str, Tensor]) -> dict[str, StoredShard]:
    """A tied weight may be stored under either of its names. `transformers` unties one whose two copies differ."""
    stored, sources = ShardedTensors({name: [part] for name, part in found.items()}), dict[int, str]()
    for name in sorted(found.keys() & own.keys()):
        if (first := sources.setdefault(id(own[name]), name)) != name and not torch.equal(stored[first], stored[name]):
            raise NotSliceableError(f"its config ties {first} to {name}, which differ in its files")
    return {name: found[sources[id(x)]] for name, x in own.items() if id(x) in sources} | dict(found)
