"""All that Megatron needs to run on a CPU. Its schedules name CUDA where they make a tensor."""

from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.pipeline_parallel import p2p_communication, schedules


class _TorchOnCpu:
    cuda = SimpleNamespace(current_device=lambda: "cpu", synchronize=lambda: None)

    @staticmethod
    def zeros(*size: Any, device: Any = None, **options: Any) -> torch.Tensor:
        return torch.zeros(*size, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def stand_in_for_cuda() -> None:
    """Only these modules of Megatron's see the change. torch itself stays as it is."""
    for module in (schedules, p2p_communication):
        module.torch = _TorchOnCpu()
