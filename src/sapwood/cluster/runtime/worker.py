"""`Worker`: the base of anything that runs in a process of a group. Its messages go through torch.distributed."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.cluster.runtime.group import WorkerGroup
from sapwood.cluster.runtime.host import WorkerInfo
from sapwood.cluster.runtime.serialization import Packed, pack
from sapwood.core.errors import InputError, SapwoodError

if TYPE_CHECKING:
    from torch import Tensor


class Worker:
    """`rank`, `world_size`, `group_name` and `device` are set before `__init__` runs.

    Calls run one at a time, in order. If any method is an `async def`, they run concurrently on one event loop.
    """

    rank: int
    world_size: int
    group_name: str
    device: str
    """`cuda` or `cpu`. Tensors sent to this worker are placed on it."""
    worker_info: WorkerInfo
    code_root: Path
    """The folder under which this worker finds the launching process's files, by their absolute paths."""

    @classmethod
    def create_group(cls, *args: Any, **kwargs: Any) -> WorkerGroup:
        """A group whose workers will each be made with these arguments. Nothing starts until its `launch`."""
        return WorkerGroup(cls, args, kwargs)

    def close(self) -> None:
        """Called when the group closes. The process is killed if this takes more than a few seconds."""

    @cached_property
    def process_group(self) -> Any:
        """torch.distributed's default process group, over this group's ranks. Its first use waits for all of them."""
        import torch.distributed as dist

        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if self.device == "cuda" else "gloo",
            store=self._store_under(self.worker_info.group_id),
            rank=self.rank,
            world_size=self.world_size,
            timeout=timedelta(seconds=self.worker_info.timeout),
        )
        return dist.group.WORLD

    def send(self, value: Any, group: str, rank: int) -> None:
        """Waits until that worker has called `recv`. `value` is a tensor, or anything that holds tensors."""
        link, other = self._link(group, rank)
        _transmit(pack(value), lambda tensor: link.send([tensor], other, 0).wait())

    def recv(self, group: str, rank: int) -> Any:
        link, other = self._link(group, rank)
        return _transmit(None, lambda tensor: link.recv([tensor], other, 0).wait()).open(self.device)

    def broadcast(self, value: Any = None, source: int = 0) -> Any:
        """Every rank of the group calls it, and gets the `value` that `source` gave."""
        import torch.distributed as dist

        group, is_source = self.process_group, self.rank == source
        packed = _transmit(pack(value) if is_source else None, lambda tensor: dist.broadcast(tensor, source, group))
        return value if is_source else packed.open(self.device)

    @cached_property
    def _store(self) -> Any:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        return TCPStore(*self.worker_info.store, timeout=timedelta(seconds=self.worker_info.timeout))

    def _store_under(self, prefix: str) -> Any:
        from torch.distributed import PrefixStore  # type: ignore[attr-defined]

        return PrefixStore(prefix, self._store)

    @cached_property
    def _links(self) -> dict[str, Any]:
        return {}

    def _link(self, group: str, rank: int) -> tuple[Any, int]:
        """The two-rank Gloo process group shared with that worker, and that worker's rank in it."""
        import torch.distributed as dist

        if (group, rank) == (self.group_name, self.rank):
            raise InputError("a worker can't send to itself")
        try:
            other = self._store.get(f"worker/{group}/{rank}").decode()
        except dist.DistError:
            raise SapwoodError(f"no worker {rank} of a group {group!r} has been launched") from None
        pair = sorted((self.worker_info.id, other))
        if other not in self._links:
            store, timeout = self._store_under("/".join(pair)), timedelta(seconds=self.worker_info.timeout)
            self._links[other] = dist.ProcessGroupGloo(store, pair.index(self.worker_info.id), 2, timeout)
        return self._links[other], pair.index(other)


def _transmit(given: Packed | None, move: Callable[[Tensor], object]) -> Packed:
    """Sends `given`, or receives if it is None. `move` transfers the header's length, the header, then each tensor."""
    import numpy as np
    import torch

    # Ray references have no raw bytes to send, so they go in the header.
    layout = given and [part.size if isinstance(part, np.ndarray) else [part] for part in given.parts]
    header = np.frombuffer(bytearray(pickle.dumps((given and given.skeleton, layout))), np.uint8)
    move(length := torch.tensor([len(header)]))
    header = header if given else np.empty(int(length), np.uint8)
    move(torch.from_numpy(header))
    skeleton, sizes = pickle.loads(header.tobytes())
    parts = given.parts if given else [np.empty(size, np.uint8) if isinstance(size, int) else size[0] for size in sizes]
    for part in parts:
        if isinstance(part, np.ndarray):
            move(torch.from_numpy(part))
    return Packed(skeleton, parts)
