"""Pickles any Python value, with its tensors and Ray references kept out of band.

Ray then moves the tensors' bytes through shared memory, and torch.distributed sends them raw. A view sends only its
own elements, where torch's pickling would send its whole storage.
"""

import io
import pickle
import sys
from dataclasses import dataclass
from typing import Any

from sapwood.system.pickling import CodePickler


@dataclass(frozen=True)
class Packed:
    skeleton: bytes
    parts: list[Any]
    """The out-of-band values: each tensor as a flat array of bytes, and each Ray reference as it is."""

    def open(self, device: str = "cpu") -> Any:
        def part(index: int, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Any:
            if shape is None:
                return self.parts[index]
            import torch

            tensor = torch.empty(shape, dtype=dtype)
            _bytes_of(tensor)[:] = self.parts[index]  # copied, since Ray's shared memory is read-only
            return tensor.to(device)

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return part if (module, name) == (__name__, _part.__name__) else super().find_class(module, name)

        return Unpickler(io.BytesIO(self.skeleton)).load()


def pack(value: Any) -> Packed:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return Packed(file.getvalue(), pickler.parts)


def _part() -> None:
    """A placeholder in the pickle. `Packed.open` substitutes the function that rebuilds the part."""


def _bytes_of(tensor: Any) -> Any:
    return tensor.reshape(-1).view(sys.modules["torch"].uint8).numpy() if tensor.numel() else bytearray()


class _Pickler(CodePickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.parts: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value).__module__, type(value).__name__
        if kind == ("torch", "Tensor"):
            flat = value.detach().cpu().reshape(-1)
            self.parts.append(_bytes_of(flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)))
            return _part, (len(self.parts) - 1, tuple(value.shape), value.dtype)
        if kind[0].partition(".")[0] == "ray" and kind[1] in ("ObjectRef", "ActorHandle"):
            self.parts.append(value)  # Ray can't count a reference inside a pickle, and would never free it
            return _part, (len(self.parts) - 1,)
        return super().reducer_override(value)
