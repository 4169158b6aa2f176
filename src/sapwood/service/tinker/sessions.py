"""Tinker sessions: the trainers and samplers that each client holds in memory, and their eviction."""

from __future__ import annotations

import asyncio
import secrets
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import TYPE_CHECKING, Any

from sapwood.core.errors import InputError
from sapwood.service.engine_thread import ModelSource
from sapwood.service.settings import Settings
from sapwood.service.tinker.futures import OperationQueue

if TYPE_CHECKING:
    from sapwood.engine.sampler.sampling_client import SamplingClient
    from sapwood.engine.trainer.training_client import TrainingClient

MAX_SNAPSHOTS = 32
"""The most unnamed snapshots that one trainer keeps."""
MAX_LOADED = 16
"""The most saved checkpoints that one session keeps in memory. Older ones are read from disk again."""
_INFLIGHT = "inflight"


@dataclass(frozen=True)
class SamplerEntry:
    source: ModelSource
    path: str | None = None
    snapshot: SamplingClient | None = None
    """The weights, if they are held in memory. Otherwise `source` finds them."""


@dataclass
class Trainer:
    id: str
    base: str
    rank: int
    client: TrainingClient
    queue: OperationQueue = field(default_factory=OperationQueue)
    snapshots: OrderedDict[str, SamplerEntry] = field(default_factory=OrderedDict)
    """Least recently used first."""
    inflight_ids: set[str] = field(default_factory=set)
    """The ids of its inflight samplers. They share one snapshot, which each inflight save replaces."""

    @property
    def snapshot_bytes(self) -> int:
        numbers = sum(tensor.numel() for tensor in self.client.parameters.values())
        return len(self.snapshots) * numbers * self.client.model.dtype.itemsize


@dataclass
class ClientSession:
    slots: asyncio.Semaphore
    """Limits the session's samples in the scheduler, so that it can't starve other clients. Engine thread only."""
    last_seen: float = field(default_factory=monotonic)
    trainers: dict[str, Trainer] = field(default_factory=dict)
    samplers: dict[str, SamplerEntry] = field(default_factory=dict)
    sampling: set[asyncio.Task[Any]] = field(default_factory=set)

    def add_sampler(self, id: str, sampler: SamplerEntry) -> None:
        self.samplers[id] = sampler
        for old in [id for id, own in self.samplers.items() if own.snapshot][:-MAX_LOADED]:
            self.samplers[old] = replace(self.samplers[old], snapshot=None)


class Sessions:
    """Every id of a model or a sampler starts with that of its session."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sessions: dict[str, ClientSession] = {}

    def begin(self) -> str:
        self._sessions[id := secrets.token_hex(8)] = ClientSession(asyncio.Semaphore(self._settings.max_samples))
        return id

    def of(self, id: str) -> ClientSession:
        if not (session := self._sessions.get(id.partition(":")[0])):
            raise InputError(
                f"the session has ended: it was closed, was silent for {self._settings.session_seconds:g} s "
                "(--session-seconds), or the service has restarted. Make a new ServiceClient, and load a saved state."
            )
        session.last_seen = monotonic()
        return session

    def end(self, id: str) -> None:
        """Ends a session and cancels its samples. Queued training operations still run, so a final save isn't lost."""
        if session := self._sessions.pop(id, None):
            for task in session.sampling:
                task.cancel()

    def sweep(self) -> None:
        cutoff = monotonic() - self._settings.session_seconds
        for id in [id for id, session in self._sessions.items() if session.last_seen < cutoff]:
            self.end(id)

    def trainers(self) -> list[Trainer]:
        return [trainer for session in self._sessions.values() for trainer in session.trainers.values()]

    def trainer(self, id: str) -> Trainer:
        if not (trainer := self.of(id).trainers.get(id)):
            raise InputError(f"there is no model {id[:200]!r} in this session")
        return trainer

    def drop_trainer(self, id: str) -> None:
        if session := self._sessions.get(id.partition(":")[0]):
            session.trainers.pop(id, None)

    def sampler(self, id: str) -> SamplerEntry:
        session = self.of(id)
        for trainer in session.trainers.values():
            if (key := _INFLIGHT if id in trainer.inflight_ids else id) in trainer.snapshots:
                trainer.snapshots.move_to_end(key)
                return trainer.snapshots[key]
        if id not in session.samplers:
            raise InputError(
                f"these weights have been evicted. A model keeps the {MAX_SNAPSHOTS} unnamed snapshots that were last "
                "used, within --snapshots-gb. To keep weights for longer, name them with save_weights_for_sampler."
            )
        return session.samplers[id]

    def add_snapshot(self, trainer: Trainer, id: str, snapshot: SamplingClient, is_inflight: bool = False) -> None:
        """Over the memory budget, evicts from the trainer whose snapshots take the most, but never its last one."""
        if is_inflight:
            trainer.inflight_ids.add(id)
            id = _INFLIGHT
        trainer.snapshots[id] = SamplerEntry(ModelSource(trainer.base), snapshot=snapshot)
        trainer.snapshots.move_to_end(id)
        if len(trainer.snapshots) > MAX_SNAPSHOTS:
            trainer.snapshots.popitem(last=False)
        trainers = self.trainers()
        while sum(each.snapshot_bytes for each in trainers) > self._settings.snapshots_gb * 1e9:
            if not (spare := [each for each in trainers if len(each.snapshots) > 1]):
                break
            max(spare, key=lambda each: each.snapshot_bytes).snapshots.popitem(last=False)
