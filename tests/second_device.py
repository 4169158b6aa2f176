"""A second device with real values, to stand for a CUDA card. Importing this registers it for the whole process.

Its tensors are plain ones that point into CPU memory. Like a real card it rejects mixed devices, and like MPS float64.
It counts every operation that would make the host wait, and its graphs replay on fixed addresses.
"""

import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from triton.runtime.interpreter import InterpretedFunction

_setup_privateuseone_for_python_backend("second")
DEVICE, CPU, aten = torch.device("second", 0), torch.device("cpu"), torch.ops.aten
HAS_FLOAT64 = False
"""As on Apple's GPUs. A test of code that is meant for CUDA may turn it on."""
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_COPIES = aten.copy_, aten._to_copy, aten._copy_from
_INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
state = SimpleNamespace(waits=Counter(), may_wait=None, recording=None, replays=0)
"""`waits` are by the function of Sapwood that made them. Unless `may_wait` is None, any other function fails."""


class StrayWaitError(Exception):
    pass


@contextmanager
def waiting_only_in(*functions):
    was, state.may_wait, state.waits = state.may_wait, functions, Counter()
    try:
        yield state.waits
    finally:
        state.may_wait = was


def _wait(what):
    frames = (frame.f_code for frame, _ in traceback.walk_stack(None))
    function = next((code.co_qualname for code in frames if "/sapwood/" in code.co_filename), "a test").partition(".<")[
        0
    ]
    if state.recording is not None or (state.may_wait is not None and function not in state.may_wait):
        raise StrayWaitError(f"{what} in {function} makes the host wait for the device")
    state.waits[function] += 1


def _is_here(x):
    return isinstance(x, torch.Tensor) and x.device.type == DEVICE.type


def _on_host(x):
    """A CPU tensor on the same memory."""
    if not _is_here(x):
        return CPU if isinstance(x, torch.device) else x
    memory = getattr(x.untyped_storage(), "memory", torch.UntypedStorage())
    return torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())


def _point_at(x, host):
    if host.dtype == torch.float64 and not HAS_FLOAT64:
        raise TypeError("this device has no float64")
    memory, storage = host.untyped_storage(), x.untyped_storage()
    if getattr(storage, "memory", None) is not memory or storage.nbytes() != memory.nbytes():
        storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
        storage.memory = memory
    place = storage, host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, x, *place)


def _on_device(host):
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _check(op, args, kwargs, tensors):
    kind = op.overloadpacket
    if kind in _COPIES:
        source = args[kind is aten.copy_]
        target = kwargs.get("device", source.device) if kind is aten._to_copy else args[kind is aten._copy_from].device
        is_upload = kwargs.get("non_blocking", args[-1] is True) and source.is_cpu and state.recording is None
        if source.device.type != target.type and not is_upload:
            _wait(f"a copy to {target}")
        return
    indices = [x for x in args[1] if x is not None] if kind in _INDEXING and _is_here(args[0]) else []
    if any(x.is_cpu and x.ndim and not any(x is index for index in indices) for x in tensors) and any(
        map(_is_here, tensors)
    ):
        raise RuntimeError(f"{op} was given tensors on two devices")
    if kind in _INDEXING:
        reads = any(x.is_cpu or x.dtype == torch.bool for x in indices)
    else:
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
    if reads and not kwargs.get("output_size"):
        _wait(op)


def _run(op, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    target = torch.device(kwargs["device"]) if kwargs.get("device") else None
    if not any(map(_is_here, tensors)) and (target is None or target.type != DEVICE.type):
        return op(*args, **kwargs)
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):  # as in inference mode
        with _Dispatch():
            return op.decompose(*args, **kwargs)
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return op(*args, **kwargs)
    _check(op, args, kwargs, tensors)
    if op is aten._copy_from.default:
        op, args = aten.copy_.default, args[1::-1]
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    host_kwargs.pop("pin_memory", None)

    def compute():
        if op is aten.mm.dtype:
            return host_args[0].float() @ host_args[1].float()
        return op(*host_args, **host_kwargs)

    if op._schema.is_mutable:
        _launch(compute)
        if "out" in kwargs:
            return _point_at(kwargs["out"], host_kwargs["out"])
        return args[0] if op._schema.returns else None
    result = compute()
    if op.overloadpacket in (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided):
        result.fill_(torch.nan if result.is_floating_point() else 0)  # so that reading it first shows
    elif state.recording is not None:
        state.recording.append(lambda: torch._foreach_copy_(tree_leaves(result), tree_leaves(compute())))
    return result if target == CPU else tree_map_only(torch.Tensor, _on_device, result)


def _launch(work):
    work() if state.recording is None else state.recording.append(work)


class _Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, *args, **kwargs or {})


_library = torch.library.Library("aten", "IMPL")
for _op in aten.empty_strided.default, aten.empty.memory_format, aten._copy_from.default:
    _library.impl(_op, partial(_run, _op), "PrivateUse1")  # `torch.tensor` and `tolist` go round the dispatch mode
_SETS = aten.set_.source_Storage, aten.set_.source_Storage_storage_offset
for _op in aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default, *_SETS:
    _library.impl(_op, partial(_op.redispatch, _CPU_KERNEL), "PrivateUse1")  # they touch no values
_interpret = InterpretedFunction.run


def _run_kernel(kernel, *args, **kwargs):
    """The interpreter's bf16 `dot` is wrong, so a kernel gets fp32 copies, and its results are rounded back."""
    if not all(_is_here(x) for x in args if isinstance(x, torch.Tensor)):
        raise RuntimeError(f"{kernel.fn.__name__} was given a tensor on the CPU")

    def work():
        wide = [x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for x in given]
        _interpret(kernel, *wide, **kwargs)
        for x, result in zip(given, wide, strict=True):
            if x is not result:
                x.copy_(result)

    with _disable_current_modes():
        given = tree_map_only(torch.Tensor, _on_host, args)
        _launch(work)


def as_kernel(function):
    """Runs a stand-in for one of torch's kernels on the host, in fp32. Only its first result is rounded back."""

    def run(*args, **kwargs):
        _check(aten.mm.default, args, kwargs, [x for x in args if isinstance(x, torch.Tensor)])
        with _disable_current_modes():
            given = tree_map_only(torch.Tensor, _on_host, args)
            wide = (x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for x in given)
            first, *others = function(*wide, **kwargs)
            return tree_map_only(torch.Tensor, _on_device, (first.to(args[0].dtype).contiguous(), *others))

    return run


class _Graph:
    def capture_begin(self, pool, capture_error_mode):
        self._work = state.recording = []

    def capture_end(self):
        state.recording = None

    def replay(self):
        state.replays += 1
        with _disable_current_modes(), torch.inference_mode():
            for work in self._work:
                work()


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return torch._C.Generator()


def install(monkeypatch, free_bytes=10**9):
    """Makes `torch.cuda` describe this device, an A100. Returns the context to run in."""
    bytes_held = {"all": {"current": 0}}
    for name, stand_in in {
        "mem_get_info": lambda device=None: (free_bytes, free_bytes),
        "memory_stats_as_nested_dict": lambda device: {"reserved_bytes": bytes_held, "allocated_bytes": bytes_held},
        "is_bf16_supported": lambda including_emulation: True,
        "get_device_capability": lambda device: (8, 0),
        "get_device_properties": lambda device: SimpleNamespace(name="a stand-in", major=8, minor=0),
        "get_sync_debug_mode": lambda: state.may_wait,
        "set_sync_debug_mode": lambda mode: setattr(state, "may_wait", () if mode == "error" else mode),
        "CUDAGraph": _Graph,
        "stream": nullcontext,
        **dict.fromkeys(("graph_pool_handle", "Stream", "synchronize"), lambda: None),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "Generator", _Generator)
    monkeypatch.setattr(InterpretedFunction, "run", _run_kernel)
    return _Dispatch()
