"""`MetaGpu`: makes torch's meta device stand for a card. It only counts launches, reads and bytes."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import JITFunction

from sapwood.engine.backends.cuda import cuda_backend, decoder_checks, graphs
from sapwood.engine.model import device
from sapwood.engine.sampler import token_sampling

aten = torch.ops.aten
_ALLOCATIONS = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view


def _signature(x: object) -> object:
    if isinstance(x, torch.Tensor):
        return x.shape, x.stride(), x.dtype, x.is_meta
    return tuple(map(_signature, x)) if isinstance(x, list | tuple) else (type(x), x)


class MetaGpu(TorchDispatchMode):
    """`launches` leaves out views and bare allocations, which run no kernel. A graph's replay is one launch."""

    def __init__(self, size: float) -> None:
        super().__init__()
        self.size, self.held, self.peak, self.launches, self.reads = int(size), 0, 0, 0, 0
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._layouts: dict[tuple, tuple] = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_here = bool(args) and getattr(args[0], "is_meta", False)
        if is_here and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # inference mode doesn't split these up
                return op.decompose(*args, **kwargs)
        if is_here and op is aten._local_scalar_dense.default:
            self.reads += 1
            return 0.0 if args[0].is_floating_point() else 0
        if is_here and op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            self.reads += 1
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        result = self._result(op, args, kwargs) if is_here and not op.is_view else op(*args, **kwargs)
        made = [x.untyped_storage() for x in tree_leaves(result) if getattr(x, "is_meta", False)]
        self.launches += bool(made) and not op.is_view and op.overloadpacket not in _ALLOCATIONS
        for storage in made:
            self._hold(storage)
        return result

    def _result(self, op, args: tuple, kwargs: dict) -> object:
        """Most meta kernels are slow Python, and every layer and step repeats their shapes, so those are kept."""
        if (layout := self._layouts.get(key := (op, _signature(args), _signature([*kwargs.items()])))) is not None:
            return args[0] if layout == () else torch.empty_strided(*layout[:2], dtype=layout[2], device="meta")
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor) and torch.Tag.inplace_view not in op.tags and "out" not in kwargs:
            if result is args[0]:
                self._layouts[key] = ()
            elif result.is_meta and result.untyped_storage() is not args[0].untyped_storage():
                self._layouts[key] = result.shape, result.stride(), result.dtype
        return result

    def _hold(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._counted:
            self._counted.add(storage)
            weakref.finalize(storage, self._add, -storage.nbytes())
            self._add(storage.nbytes())
            if self.held > self.size:  # not torch's error, from which the engine would recover
                raise MemoryError(f"the plan takes {self.held / 1e9:.1f} GB, of {self.size / 1e9:.1f}")

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)

    def _launch(self, *_: object, **__: object) -> None:
        self.launches += 1

    def _capture(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        result = step()
        return lambda: self._launch() or result

    def installed(self) -> ExitStack:
        """A model on `meta` then takes the CUDA back end. Each token that is read back is a new one."""
        to_host, tokens = token_sampling.to_host, iter(range(2**62))

        def with_tokens(*tensors: torch.Tensor) -> list:
            ids, *others = to_host(*tensors)
            ids[:, 0] = [1 + next(tokens) % 1999 for _ in ids]
            return [ids, *others]

        exits = ExitStack()
        for owner, name, stand_in in (
            (device, "CUDA_TYPES", {"meta"}),
            (device, "free_bytes", lambda _: self.size - self.held),
            (torch.cuda, "get_device_capability", lambda _: (9, 0)),
            (cuda_backend, "kernel_failure", lambda _: None),
            (cuda_backend, "describe_setup", lambda _: "the meta device"),
            (decoder_checks, "forbidding_syncs", nullcontext),
            (graphs, "Capture", lambda: self._capture),
            (JITFunction, "run", self._launch),
            (token_sampling, "to_host", with_tokens),
        ):
            exits.enter_context(patch.object(owner, name, stand_in))
        exits.enter_context(self)
        return exits
