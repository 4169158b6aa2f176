"""`ModelFiles`: a model's files, in a folder or on the hub. Weights are downloaded only when they are read."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from sapwood.core.errors import InputError
from sapwood.system.hub import loading


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    """As safetensors names it."""


class ModelFiles:
    def __init__(self, name: str) -> None:
        self.name = name
        with loading(name) as source:
            self._folder = folder = Path(source) if Path(source).is_dir() else None
            if folder:
                self.names = sorted(x.relative_to(folder).as_posix() for x in folder.glob("*"))
            else:
                self.names = sorted({file.partition("/")[0] for file in hub.list_repo_files(name)})

    def path(self, file: str) -> Path:
        if file not in self.names:
            raise InputError(f"{self.name} has no {file}")
        if self._folder:
            return self._folder / file
        with loading(self.name, f"{file} of"):
            return Path(hub.hf_hub_download(self.name, file))

    def json(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        try:
            fields = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"can't read {file} of {self.name}: {error}") from None
        if not isinstance(fields, dict):
            raise InputError(f"{file} of {self.name} must hold a JSON object")
        return fields

    def weight_files(self) -> list[str]:
        if SAFE_WEIGHTS_NAME in self.names:
            return [SAFE_WEIGHTS_NAME]
        if SAFE_WEIGHTS_INDEX_NAME not in self.names:
            raise InputError(f"{self.name} has no weights: neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}")
        return sorted(set(self.json(SAFE_WEIGHTS_INDEX_NAME).get("weight_map", {}).values()))

    def headers(self) -> dict[str, Header]:
        return {name: header for file in self.weight_files() for name, header in self._headers(file).items()}

    def _headers(self, file: str) -> dict[str, Header]:
        with loading(self.name, f"{file} of"):
            if file in self.names and not (self._folder or hub.try_to_load_from_cache(self.name, file)):
                remote = hub.parse_safetensors_file_metadata(self.name, file).tensors
                return {name: Header(tuple(x.shape), x.dtype) for name, x in remote.items()}
            with safe_open(self.path(file), "pt") as opened:
                slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (it is no dict)
                return {name: Header(tuple(x.get_shape()), x.get_dtype()) for name, x in slices.items()}

    def tensors(self, prefixes: tuple[str, ...] = ("",)) -> Iterator[tuple[str, Tensor]]:
        """Those whose names start with one of `prefixes`, mapped into memory."""
        for file in self.weight_files():
            with safe_open(self.path(file), "pt") as opened:
                names = (name for name in opened.keys() if name.startswith(prefixes))  # noqa: SIM118
                yield from ((name, opened.get_tensor(name)) for name in names)
