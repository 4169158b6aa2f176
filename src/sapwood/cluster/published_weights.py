"""Trained weights on their way from the actors to the rollout workers, through Ray's object store."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from sapwood.cluster.runtime.host import WorkerInfo
from sapwood.cluster.runtime.serialization import pack
from sapwood.core.errors import WorkerLostError
from sapwood.system.progress import note_progress

if TYPE_CHECKING:
    from sapwood.engine.model.shards import Index, Shard


@dataclass(frozen=True)
class _Stored:
    reference: Any
    label: str
    owner: str

    @classmethod
    def of(cls, value: Any, worker: WorkerInfo) -> "_Stored":
        import ray

        return cls(ray.put(pack(value)), worker.label, worker.id)

    def fetch(self, device: str, seconds: float) -> Any:
        import ray

        try:
            return ray.get(self.reference, timeout=seconds).open(device)
        except ray.exceptions.RayError:
            raise WorkerLostError(f"{self.label} has died", self.owner) from None


@dataclass(frozen=True)
class PublishedWeights:
    """One version of the trained tensors. Each of a sharded model's actors publishes its own shards."""

    snapshot: _Stored | None
    shards: Sequence[tuple[str, "Shard", _Stored]] = field(default=(), compare=False)

    @classmethod
    def of(cls, snapshot: Any, worker: WorkerInfo) -> "PublishedWeights":
        """One actor's part."""
        shards: Mapping[str, Shard] | None = getattr(snapshot, "shards", None)
        parts = [(name, shard, _Stored.of(snapshot.tensors[name], worker)) for name, shard in (shards or {}).items()]
        rest = snapshot if shards is None else replace(snapshot, tensors={}, shards=None)
        return cls(None if worker.rank else _Stored.of(rest, worker), parts)

    @classmethod
    def joined(cls, ranks: Sequence["PublishedWeights"]) -> "PublishedWeights":
        return cls(ranks[0].snapshot, [part for rank in ranks for part in rank.shards])

    def fetch(self, device: str | None, seconds: float) -> Any:
        """With no `device`, sharded tensors stay in the store, and each is fetched whenever it is read."""
        from sapwood.engine.model.shards import ShardedTensors, StoredShard

        assert self.snapshot is not None
        snapshot, stored = self.snapshot.fetch(device or "cpu", seconds), defaultdict(list)
        if not self.shards:
            return snapshot
        for name, shard, part in self.shards:
            stored[name].append(StoredShard(shard, partial(_read, part, seconds)))
        tensors = ShardedTensors(dict(stored))
        return replace(snapshot, tensors={name: x.to(device) for name, x in tensors.items()} if device else tensors)


def _read(part: _Stored, seconds: float, index: "Index") -> Any:
    note_progress()
    return part.fetch("cpu", seconds)[index]
