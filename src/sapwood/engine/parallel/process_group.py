"""`ProcessGroup`: the processes that train one model together. Each runs the same code on the same batch."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sapwood.core.records import Share

Value = TypeVar("Value")
BUCKET_BYTES = 2**27


class ProcessGroup:
    """Collectives over a torch.distributed group. With no group it is a single process, and they are no-ops."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.share = Share() if group is None else Share(group.rank(), group.size())

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums the tensor over the ranks, in place."""
        if self.share.count > 1:
            dist.all_reduce(tensor, group=self._group)
        return tensor

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor, in rank order. They must have one shape."""
        tensors = [torch.empty_like(tensor) for _ in range(self.share.count)]
        dist.all_gather(tensors, tensor, group=self._group)
        return tensors

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in rank order."""
        values = [value] * self.share.count
        if self.share.count > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def all_reduce_together(self, tensors: list[Tensor]) -> None:
        """Sums each tensor over the ranks, in place. Small ones are joined, to save all-reduces."""
        for bucket in _buckets(tensors) if self.share.count > 1 else ():
            if len(bucket) == 1 and bucket[0].is_contiguous():
                self.all_reduce(bucket[0])
                continue
            total = self.all_reduce(torch.cat([tensor.flatten() for tensor in bucket]))
            for tensor, part in zip(bucket, total.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(part.view_as(tensor))


def _buckets(tensors: list[Tensor]) -> list[list[Tensor]]:
    buckets, room = list[list[Tensor]](), -1
    for tensor in tensors:
        if tensor.nbytes > room:
            buckets.append([])
            room = BUCKET_BYTES
        buckets[-1].append(tensor)
        room -= tensor.nbytes
    return buckets


SINGLE_PROCESS = ProcessGroup()
