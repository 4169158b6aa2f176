"""`CudaDecoder`: rows with one new token go through the Triton kernel, as a CUDA graph, and the rest are prefilled."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.core.images import FIRST_IMAGE_ID
from sapwood.core.records import Ints
from sapwood.engine.backends.cuda.decode_attention import DecodeStates, DecodeStep, decode_attend, rows_per_split
from sapwood.engine.backends.cuda.decode_plan import plan_splits, shared_prefixes
from sapwood.engine.backends.cuda.graphs import GraphCache, padded_rows
from sapwood.engine.backends.cuda.recurrent.dispatch import step_in_place
from sapwood.engine.backends.cuda.sized_decoder import SizedDecoder
from sapwood.engine.backends.generic.recurrent.scan import Recurrence
from sapwood.engine.backends.generic.tree_backend import TreePass
from sapwood.engine.backends.generic.tree_decoder import HIDDEN
from sapwood.engine.backends.interface import Backend
from sapwood.engine.backends.memory import MemoryPlan
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.image_layout import position_lag
from sapwood.engine.tree.prefix_cache import Lease
from sapwood.engine.tree.tensors import move_rows, to_device


class SlotTable:
    """Each running request's cache slots, by position, on the device. A step uploads only its new slots."""

    def __init__(self, device: torch.device) -> None:
        self.slots = torch.zeros(0, 0, dtype=torch.int32, device=device)
        self._rows: dict[Request, int] = {}
        self._written: dict[Request, int] = {}
        self._free: list[int] = []

    def add(self, request: Request) -> bool:
        """Returns whether the table had to move."""
        height, width = self.slots.shape
        is_moving = not self._free or request.max_length > width
        if is_moving:
            rows = height if self._free else max(33, 2 * height - 1)
            self.slots = self.slots.new_zeros(rows, max(width, 256, 1 << (request.max_length - 1).bit_length()))
            self._free += reversed(range(height or 1, rows))
            self._written = dict.fromkeys(self._written, 0)
        self._rows[request], self._written[request] = self._free.pop(), 0
        return is_moving

    def remove(self, request: Request) -> None:
        self._free.append(self._rows.pop(request))
        del self._written[request]

    def write(self, step: DecodeStep) -> None:
        """Padding rows write to row 0, which no request is given."""
        self.slots[step.table_rows, step.positions] = step.slots.int()

    def row(self, request: Request, lease: Lease) -> int:
        """Uploads any slots that the row lacks, but for the last. `write` stores that one."""
        row, written, position = self._rows[request], self._written[request], lease.length - 1
        if written < position:
            missing = torch.from_numpy(lease.slots[written:position].astype(np.int32))
            self.slots[row, written:position].copy_(missing, non_blocking=True)
        return row

    def note_written(self, requests: Iterable[Request]) -> None:
        """Called only once a step has run, since a step that ran out of memory has written nothing."""
        self._written.update((request, len(request.tokens)) for request in requests)


class CudaDecoder(SizedDecoder):
    def __init__(self, backend: Backend, memory: MemoryPlan, group: int, uses_graphs: bool) -> None:
        """`group` is the most query heads that share a key head in any layer."""
        super().__init__(backend, memory)
        self._rows_per_split = rows_per_split(group)
        self._graphs = GraphCache(self.model) if uses_graphs else None
        self._table = SlotTable(self.model.device)
        self._lags: dict[Request, int] = {}
        """Each running request's `position_lag`."""
        self._prefixes: tuple[Sequence[Request], Ints] = (), np.empty(0, np.int64)

    def admit(self, request: Request) -> bool:
        if not super().admit(request):
            return False
        try:
            if self._table.add(request):
                self.before_moving()
        except torch.OutOfMemoryError:
            super().release(request)  # or its lease would keep the cache from ever being freed
            raise
        self._lags[request] = position_lag(request.tokens, request.images)
        return True

    def release(self, request: Request) -> None:
        super().release(request)
        self._table.remove(request)
        del self._lags[request]
        self._prefixes = (), np.empty(0, np.int64)

    def before_moving(self) -> None:
        if self._graphs:
            self._graphs.clear()

    def advance(self, requests: Sequence[Request]) -> tuple[list[Request], Tensor]:
        """The GPU waits for this loop in every step, so it does as little as it can for each request."""
        index, filled = self.cache.index, self.cache.index.filled
        resumable = filled.intersection(self.cache.states.rows) if self.state_bytes else filled
        ready, slots, others, owners, parents, fields = [], [], [], dict[int, Request](), list[Any](), list[int]()
        for request in requests:
            lease, token = self._leases[request], request.tokens[-1]
            parent = lease.last
            if len(request.tokens) != lease.length + 1 or parent not in resumable or token >= FIRST_IMAGE_ID:
                others.append(request)
                continue
            ready.append(request)
            slots.append(slot := index.append(lease, token))
            if slot not in filled and slot not in owners:
                owners[slot] = request
                parents.append(parent)
                depth, row = lease.length - 1, self._table.row(request, lease)
                fields += token, depth, slot, row, 0, 0, depth - self._lags[request]
        if self.state_bytes:
            self._reached.update(zip(ready, slots, strict=True))
        if owners:
            table = np.array(fields).reshape(len(owners), -1).T
            with self._state_rows(parents, owners, table), torch.cuda.device_of(self._table.slots):
                self._decode(list(owners.values()), table)  # Triton launches on the current device
            self._table.note_written(owners.values())
            filled.update(owners)
            self.tokens_computed += len(owners)
        if not others:
            return ready, self.hidden_at(slots)
        prefilled, states = super().advance(others)
        return ready + prefilled, torch.cat([self.hidden_at(slots), states])

    @contextmanager
    def _state_rows(self, parents: Sequence[int], slots: Collection[int], fields: Ints) -> Iterator[None]:
        """Fills in a `DecodeStep`'s rows of the state cache, each of which starts as its parent's state."""
        if not self.state_bytes:
            yield
            return
        with self.assigning_states(parents, slots, dict.fromkeys(slots, True)) as rows:
            fields[5] = [rows[slot] for slot in slots]
            self.cache.states.grow(self.before_moving)
            move_rows(self.cache.states.pools, np.array([rows[slot] for slot in parents]), fields[5])
            yield

    def _decode(self, owners: list[Request], fields: Ints) -> None:
        """`fields` are those of a `DecodeStep`, with the split counts still to be filled in."""
        self.cache.grow(self.before_moving)
        if self._prefixes[0] != owners:  # paths only grow, so the same requests go on sharing the same prefixes
            paths = [self._leases[owner].path for owner in owners]
            self._prefixes = owners, shared_prefixes(paths, self._rows_per_split)
        splits, fields[4] = plan_splits(fields[1] + 1, self._prefixes[1])
        rows = padded_rows(len(owners)) if self._graphs else len(owners)
        inputs, step = DecodeStep.buffer(rows, fields, splits), partial(self._step, rows)
        hidden = self._graphs.run(step, inputs) if self._graphs else step(to_device(inputs, self.model.device))
        self.cache.write(HIDDEN, to_device(fields[2].copy(), self.model.device), hidden[: len(owners)])

    def _step(self, rows: int, inputs: Tensor) -> Tensor:
        step = DecodeStep.view(inputs, rows)
        self._table.write(step)

        def scan(layer: Hashable, recurrence: Recurrence, given: Sequence[Tensor]) -> Tensor:
            return step_in_place(recurrence, given, self.cache.states.pools[layer], step.state_rows)

        attend = partial(decode_attend, step=step, table=self._table.slots)
        tree_pass = TreePass(attend, scan, DecodeStates(self.cache, step.slots))
        # As a column, since `transformers` reads a longer row's mask from the device before a recurrent layer.
        return tree_pass.run(self.model.decoder, {"input_ids": step.tokens[:, None]}, step.rope_positions[:, None])
