"""Chooses a model's back end as it loads: the fastest one that passes its check on this machine."""

import logging

import torch

from sapwood.core.errors import InputError
from sapwood.engine.backends.cuda.sized_backend import SizedBackend
from sapwood.engine.backends.generic.tree_backend import TreeBackend
from sapwood.engine.backends.interface import Backend
from sapwood.engine.backends.padded.padded_backend import PaddedBackend
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.device import is_cuda
from sapwood.engine.model.probe import Probe

log = logging.getLogger(__name__)


def choose_backend(
    model: Model,
    probe: Probe,
    shards_on: torch.device | None,
    share_prefixes: bool,
    fast_paths: bool,
    cuda_graphs: bool | None,
) -> Backend:
    """The CPU and CUDA back ends need the tree one, so it is tried first. A model to be sharded is not sized."""
    device = shards_on or model.device
    no_kernels = _try_native_linears(model) if fast_paths and device.type == "cpu" else None
    backend: Backend = SizedBackend(model) if is_cuda(model.device) and not shards_on else TreeBackend(model)
    if obstacle := backend.install(probe) if share_prefixes else "model.share_prefixes is false":
        (backend := PaddedBackend(model)).install(probe)
        if share_prefixes:
            log.warning("%s runs without prefix sharing, which is correct but slower: %s.", model.name, obstacle)
    elif not fast_paths:
        obstacle = "model.fast_paths is false"
    elif is_cuda(device):
        backend, obstacle = _try_cuda(backend, probe, device, cuda_graphs)
    elif device.type == "cpu":
        backend, obstacle = (backend, no_kernels) if no_kernels else _try_cpu(backend, probe)
    else:
        obstacle = f"there is no faster one for {device}"
    if cuda_graphs and is_cuda(device) and obstacle:
        raise InputError(f"cuda_graphs needs the cuda back end, which can't be used: {obstacle}.")
    backend.reason = obstacle or "it supports this architecture, and matched the model's own code in a trial"
    return backend


def _try_native_linears(model: Model) -> str | None:
    try:
        from sapwood.engine.backends.cpu.cpu_backend import use_native_linears  # numba takes a while to import

        use_native_linears(model)
    except Exception as error:  # numba, or the OpenMP library that torch was built with, may fail in any way
        log.warning("%s runs without the CPU's kernels, which is correct but slower: %r", model.name, error)
        return f"the CPU's kernels failed: {error!r}"
    return None


def _try_cpu(plain: Backend, probe: Probe) -> tuple[Backend, str | None]:
    from sapwood.engine.backends.cpu.cpu_backend import CpuBackend

    if not (obstacle := (fastest := CpuBackend(plain.model)).install(probe)):
        return fastest, None
    log.warning("%s runs without the cpu back end, which is correct but slower: %s.", plain.model.name, obstacle)
    return plain, obstacle


def _try_cuda(plain: Backend, probe: Probe, device: torch.device, graphs: bool | None) -> tuple[Backend, str | None]:
    try:
        from sapwood.engine.backends.cuda.cuda_backend import CudaBackend  # only CUDA builds of torch bring Triton
    except ImportError as error:
        obstacle: str | None = f"its kernels can't be imported: {error}"
    else:
        fastest = CudaBackend(plain.model, device, plain.memory if isinstance(plain, SizedBackend) else None, graphs)
        if not (obstacle := fastest.install(probe)):
            return fastest, None
    log.warning("%s runs without the cuda back end, which is correct but far slower: %s.", plain.model.name, obstacle)
    return plain, obstacle
