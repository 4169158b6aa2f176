"""`PackedWeights`: copies of weights in the layout that the matmul kernel reads fastest. They change no result."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sapwood.engine.backends.cpu.kernels.launch import capturing
from sapwood.engine.backends.cpu.kernels.matmul import pack
from sapwood.engine.model.linear import AdaptedLinear


@dataclass
class _Copies:
    state: tuple[int, int]
    """The weight's count of changes in place, and its address."""
    packed: dict[bool, Tensor | None] = field(default_factory=dict)
    """By whether it is the transpose. None where there was no room."""


class PackedWeights:
    """Only weights that have sampled are packed, which leaves out sharded ones. A copy is freed with its weight."""

    def __init__(self, spare_bytes: Callable[[], int]) -> None:
        self._spare_bytes, self._copies = spare_bytes, WeakIdKeyDictionary()

    def of(self, layer: AdaptedLinear, with_transpose: bool) -> tuple[Tensor | None, Tensor | None]:
        """The layer's matrix [out, in] and, for a backward pass, its transpose."""
        weight = layer.weight
        if weight.is_inference() or weight.requires_grad:  # cast for this pass, or changed by Adam with no count
            return None, None
        state, copies = (weight._version, weight.data_ptr()), self._copies.get(weight)
        if not (copies and copies.state == state):
            if not torch.is_inference_mode_enabled():
                return None, None
            copies = self._copies[weight] = _Copies(state)
        for is_transpose in {False, with_transpose}.difference(copies.packed):
            with torch.inference_mode(False), torch.no_grad(), capturing(None):
                matrix = weight.T if is_transpose != layer.transposed else weight
                copies.packed[is_transpose] = pack(matrix) if weight.nbytes <= self._spare_bytes() else None
        return copies.packed[False], copies.packed.get(True)
