"""`Reference`: the starting policy, for the KL penalty. It shares the policy's modules and frozen weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from sapwood.control.sharding import local


class Reference:
    """Keeps the starting values of the trained parameters and saved buffers, in host memory."""

    def __init__(self, policy: nn.Module) -> None:
        self._policy = policy
        self._start = self._copy()

    def _changing(self) -> dict[str, Tensor]:
        saved, policy = self._policy.state_dict(), self._policy
        trained = {name: x for name, x in policy.named_parameters() if x.requires_grad}
        return trained | {name: x for name, x in policy.named_buffers() if name in saved}

    def _copy(self) -> dict[str, Tensor]:
        return {name: local(x).to("cpu", copy=True) for name, x in self._changing().items()}

    def _assign(self, values: dict[str, Tensor]) -> None:
        for name, tensor in self._changing().items():
            local(tensor).copy_(values[name])

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Within it, the policy is the starting one."""
        current = self._copy()
        self._assign(self._start)
        try:
            yield
        finally:
            self._assign(current)
