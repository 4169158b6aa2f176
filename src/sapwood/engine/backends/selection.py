"""Chooses a model's back end as it loads: the fastest one that passes its check on this machine."""

import logging

import torch

from sapwood.core.errors import InputError
from sapwood.engine.backends.cpu.cpu_backend import CpuBackend
from sapwood.engine.backends.cpu.cpu_linear import CpuDense
from sapwood.engine.backends.cuda.cuda_backend import CudaBackend
from sapwood.engine.backends.generic.tree_backend import TreeBackend
from sapwood.engine.backends.interface import Backend
from sapwood.engine.backends.padded.padded_backend import PaddedBackend
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.linear import Dense
from sapwood.engine.model.probe import Probe

log = logging.getLogger(__name__)


def choose_backend(
    model: Model, probe: Probe, device: torch.device, share_prefixes: bool, cuda_graphs: bool
) -> Backend:
    """`device` is where the model will run. The CPU and CUDA back ends need the tree one, so it is tried first."""
    for layer in model.linears.values():
        if device.type == "cpu" and isinstance(layer.op, Dense):  # faster under every back end
            layer.op = CpuDense()
    backend: Backend = TreeBackend(model)
    if obstacle := backend.install(probe) if share_prefixes else "model.share_prefixes is false":
        backend = PaddedBackend(model)
        if share_prefixes:
            log.warning("%s runs without prefix sharing, which is correct but slower: %s.", model.name, obstacle)
    elif cuda_graphs or device.type == "cpu":
        fastest = (CudaBackend if cuda_graphs else CpuBackend)(model)
        if not (obstacle := fastest.install(probe)):
            backend = fastest
    elif model.device.type == "cuda":
        obstacle = "model.cuda_graphs is off"
    else:
        obstacle = f"there is no faster one for {'a sharded model' if device.type == 'cuda' else device}"
    if cuda_graphs and obstacle:
        raise InputError(
            "cuda_graphs needs share_prefixes, and a Llama, Mistral or Qwen model with no sliding window and no "
            f"RoPE that changes with the length. Here {obstacle}."
        )
    backend.reason = obstacle or "it supports this architecture, and matched the model's own code in a trial"
    return backend
