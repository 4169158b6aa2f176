"""LoRA on weights that are in no linear layer: a mixture's fused experts, and most routers.

The layout is that of PEFT's `target_parameters`. Each expert has its own pair, stacked as A [experts * rank, in] and
B [out, rank * experts].
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, pad

from sapwood.engine.model.probe import agree
from sapwood.engine.model.weights import Adapter

ALIGNMENT = 8
"""A grouped matmul takes only rows that are a multiple of 16 bytes."""
Matmul = Callable[[Tensor, Tensor], Tensor]


def layer_names(module: str, attributes: Sequence[str]) -> dict[str, str]:
    """Each adapted attribute by its layer's name in PEFT, which wraps the module once more for each."""
    return {module + ".base_layer" * (len(attributes) - 1 - i): name for i, name in enumerate(attributes)}


def _is_in_out(module: nn.Module) -> bool:
    """Whether the experts are stored as [experts, in, out], and not as [experts, out, in]."""
    return getattr(module, "is_transposed", False)


def _factors(adapter: Adapter, experts: int) -> tuple[Tensor, Tensor]:
    """Views [experts, in, rank] and [experts, rank, out]."""
    down, up, _ = adapter
    return down.unflatten(0, (experts, -1)).mT, up.unflatten(1, (-1, experts)).permute(2, 1, 0)


def merged(module: nn.Module, weight: Tensor, adapter: Adapter) -> Tensor:
    """One of the module's weights, with its adapter added."""
    stack = weight if weight.ndim == 3 else weight[None]
    first, second = (x.to(weight.dtype) for x in _factors(adapter, len(stack)))
    pair = (first, second) if _is_in_out(module) else (second.mT, first.mT)
    return torch.baddbmm(stack, *pair, alpha=adapter[2]).view_as(weight)


class AdaptedParameters:
    """Takes over a module's `forward`, to apply whichever LoRA pairs are in use. Its parameters stay where they are."""

    def __init__(self, name: str, module: Any, attributes: Sequence[str], adapters: Mapping[str, Adapter]) -> None:
        self.name, self.module, self.layers = name, module, layer_names(name, attributes)
        self._adapters, self._forward, module.forward = adapters, module.forward, self
        self.is_low_rank = False
        self.shapes = {layer: self._shape(getattr(module, attribute)) for layer, attribute in self.layers.items()}
        """By layer: the number of experts, and each one's inputs and outputs."""

    def _shape(self, weight: Tensor) -> tuple[int, int, int]:
        experts, (rows, columns) = len(weight) if weight.ndim == 3 else 1, weight.shape[-2:]
        return (experts, rows, columns) if _is_in_out(self.module) else (experts, columns, rows)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        active = {name: self._adapters[layer] for layer, name in self.layers.items() if layer in self._adapters}
        if not active:
            return self._forward(*args, **kwargs)
        if self.is_low_rank:
            return _routed_experts(self.module, active, *args, *kwargs.values())
        held = self.module._parameters
        originals = {name: held[name] for name in active}
        held.update({name: merged(self.module, held[name], adapter) for name, adapter in active.items()})
        try:
            return self._forward(*args, **kwargs)
        finally:
            held.update(originals)

    def try_low_rank(self, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        """Given one call of the unadapted module, stops merging if `_routed_experts` reproduces it."""
        try:
            self.is_low_rank = agree(_routed_experts(self.module, {}, *args, *kwargs.values()), output, 0.02)
        except (AttributeError, TypeError, RuntimeError):  # a router, or experts with an interface of their own
            self.is_low_rank = False


def is_router(name: str, root: nn.Module) -> bool:
    """Whether the module is a mixture's router, or inside one."""
    found = re.fullmatch(r"(.*)\.(router|gate)(\.\w+)?", name)
    return bool(found and (found[2] == "router" or hasattr(root.get_submodule(found[1]), "experts")))


def adapt_parameters(
    root: nn.Module, linears: Mapping[str, nn.Module], adapters: Mapping[str, Adapter]
) -> list[AdaptedParameters]:
    found = []
    for name, module in root.named_modules():
        own = {key: x for key, x in module.named_parameters(recurse=False) if x.is_floating_point()}
        if name.endswith(".experts"):
            attributes = [key for key, x in own.items() if x.ndim == 3]
        else:
            is_matrix = "weight" in own and own["weight"].ndim == 2
            attributes = ["weight"] * (is_matrix and name not in linears and is_router(name, root))
        if attributes:
            found.append(AdaptedParameters(name, module, attributes, adapters))
    return found


def _routed_experts(module: Any, active: Mapping[str, Adapter], hidden: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
    """hidden [tokens, hidden]; ids and gates [tokens, k]. No expert's weights are merged or copied."""
    first, count = "gate_up_proj" if hasattr(module, "gate_up_proj") else "up_proj", len(module.down_proj)
    experts, order = ids.flatten().sort(stable=True)
    matmul = _matmul(experts, count, hidden.dtype)

    def project(name: str, x: Tensor) -> Tensor:
        weight = getattr(module, name)
        result = matmul(x, weight if _is_in_out(module) else weight.mT)
        if name in active:
            down, up = _factors(active[name], count)
            if extra := -up.shape[1] % ALIGNMENT:
                down, up = pad(down, (0, extra)), pad(up, (0, 0, 0, extra))
            result = result.add(matmul(matmul(x, down), up.contiguous()), alpha=active[name][2])
        return result + getattr(module, f"{name}_bias")[experts] if module.has_bias else result

    rows = project(first, hidden[order // ids.shape[1]])
    activate = module._apply_gate if first == "gate_up_proj" else module.act_fn  # noqa: SLF001 (its experts interface)
    rows = project("down_proj", activate(rows))
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, experts)  # noqa: SLF001
    rows = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, ids.shape)
    return (rows * gates[..., None]).sum(1).to(hidden.dtype)


def _matmul(experts: Tensor, count: int, dtype: torch.dtype) -> Matmul:
    """Multiplies each row of x [rows, in] by its expert's matrix in [count, in, out]. `experts` [rows] is sorted."""
    major = torch.cuda.get_device_capability(experts.device)[0] if experts.is_cuda else None
    has_kernel = major in (9, 10) and dtype == torch.bfloat16  # without one, a grouped matmul reads from the device
    if experts.is_cuda and not has_kernel and torch.cuda.is_current_stream_capturing():
        return partial(_gathered, experts)
    ends = torch.searchsorted(experts, torch.arange(count, device=experts.device), right=True, out_int32=True)
    return partial(_grouped, ends, major >= 8 if major else experts.device.type in ("cpu", "meta"))


def _gathered(experts: Tensor, x: Tensor, stack: Tensor) -> Tensor:
    return torch.bmm(x[:, None], stack[experts])[:, 0]


def _grouped(ends: Tensor, is_supported: bool, x: Tensor, stack: Tensor) -> Tensor:
    if is_supported and not any(size % ALIGNMENT for size in stack.shape[1:]):
        return grouped_mm(x.contiguous(), stack, offs=ends)
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([part @ matrix for part, matrix in zip(parts, stack.unbind(), strict=True)])
