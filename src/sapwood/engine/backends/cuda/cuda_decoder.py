"""`CudaDecoder`: rows with one new token go through the Triton kernel, as a CUDA graph, and the rest are prefilled."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sapwood.core.images import FIRST_IMAGE_ID
from sapwood.core.records import Ints
from sapwood.engine.backends.cuda.decode_attention import DecodeStates, DecodeStep, decode_attend, rows_per_split
from sapwood.engine.backends.cuda.decode_plan import plan_splits, shared_prefixes
from sapwood.engine.backends.cuda.graphs import GraphCache, padded_rows
from sapwood.engine.backends.cuda.memory import MemoryPlan
from sapwood.engine.backends.generic.tree_backend import TreePass
from sapwood.engine.backends.generic.tree_decoder import HIDDEN, TreeDecoder
from sapwood.engine.backends.interface import Backend
from sapwood.engine.model.device import to_device
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.layer_states import KVCache
from sapwood.engine.tree.prefix_cache import PrefixCache
from sapwood.engine.tree.prefix_tree import Branch, Tree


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
            rows = height if self._free else max(32, 2 * height)
            self.slots = self.slots.new_zeros(rows, max(width, 256, 1 << (request.max_length - 1).bit_length()))
            self._free += reversed(range(height, rows))
            self._written = dict.fromkeys(self._written, 0)
        self._rows[request], self._written[request] = self._free.pop(), 0
        return is_moving

    def remove(self, request: Request) -> None:
        self._free.append(self._rows.pop(request))
        del self._written[request]

    def row(self, request: Request, branch: Branch) -> int:
        """Uploads any slots that the row lacks before `branch.start`. The step itself writes that one."""
        row, written = self._rows[request], self._written[request]
        if written < branch.start:
            missing = torch.from_numpy(branch.path[written : branch.start].astype(np.int32))
            self.slots[row, written : branch.start].copy_(missing, non_blocking=True)
        self._written[request] = branch.start + 1
        return row


class CudaDecoder(TreeDecoder):
    reserve_ahead = 64

    def __init__(self, backend: Backend, memory: MemoryPlan, group: int, uses_graphs: bool) -> None:
        """`group` is the most query heads that share a key head in any layer."""
        super().__init__(backend)
        self._memory, self._rows_per_split = memory, rows_per_split(group)
        self._graphs = GraphCache(self.model) if uses_graphs else None
        self._table = SlotTable(self.model.device)
        self._prefixes: tuple[Sequence[Request], Ints] = (), np.empty(0, np.int64)
        self._resize()

    def _resize(self) -> None:
        if self.model.is_cache_auto:
            self.capacity = self._memory.cache_bytes(self.cache.nbytes) // self.bytes_per_token
        self.cache.index = PrefixCache(self.capacity)

    def admit(self, request: Request) -> bool:
        if not self.cache.index.size:  # what is free changes with the optimizer's state and other models
            self._resize()
            self.capacity = self.cache.index.capacity = max(self.capacity, request.max_length)
        if (is_admitted := super().admit(request)) and self._table.add(request):
            self._drop_graphs()
        return is_admitted

    def release(self, request: Request) -> None:
        super().release(request)
        self._table.remove(request)
        self._prefixes = (), np.empty(0, np.int64)

    def clear(self) -> None:
        self.cache.index = PrefixCache(self.capacity)
        self.free_memory(keep_small=True)

    def free_memory(self, keep_small: bool) -> None:
        """Gives an idle cache's memory back to the device."""
        if keep_small and (self._leases or self._memory.is_small(self.cache.nbytes)):
            return
        self._drop_graphs()
        if not self._leases:
            self.cache = KVCache(self.capacity)
            torch.cuda.empty_cache()  # or a long-lived tensor could land in one of its blocks, and pin all of that

    def _drop_graphs(self) -> None:
        if self._graphs:
            self._graphs.clear()

    def fill(self, tree: Tree, owners: Sequence[Request]) -> None:
        self.cache.grow(before_moving=self._drop_graphs)
        filled, decoded, others = self.cache.index.filled, [], []
        for branch, owner in zip(tree.branches, owners, strict=True):
            is_one = branch.start == len(branch.path) - 1 and owner.tokens[branch.start] < FIRST_IMAGE_ID
            (decoded if is_one and branch.start and int(branch.path[-2]) in filled else others).append((branch, owner))
        with torch.cuda.device_of(self._table.slots):  # Triton launches on the current device
            if decoded:  # first, since these need nothing from this pass and the others may need them
                self._decode(*zip(*decoded, strict=True))
            if others:
                branches, requests = zip(*others, strict=True)
                tokens = np.concatenate([owner.tokens[branch.start : len(branch.path)] for branch, owner in others])
                super().fill(Tree(tokens, list(branches)), requests)

    def _decode(self, branches: Sequence[Branch], owners: Sequence[Request]) -> None:
        if self._prefixes[0] != owners:  # paths only grow, so the same requests go on sharing the same prefixes
            self._prefixes = owners, shared_prefixes([branch.path for branch in branches], self._rows_per_split)
        fields = np.array(
            [
                (owner.tokens[branch.start], branch.start, branch.path[-1], self._table.row(owner, branch), 0)
                for branch, owner in zip(branches, owners, strict=True)
            ]
        ).T
        splits, fields[4] = plan_splits(fields[1] + 1, self._prefixes[1])
        rows = padded_rows(len(owners)) if self._graphs else len(owners)
        inputs, step = DecodeStep.buffer(rows, fields, splits), partial(self._step, rows)
        _, positions, slots, table_rows = to_device(fields[:4].copy(), self.model.device)
        self._table.slots[table_rows, positions] = slots.int()
        hidden = self._graphs.run(step, inputs) if self._graphs else step(to_device(inputs, self.model.device))
        self.cache.write(HIDDEN, slots, hidden[: len(owners)])

    def _step(self, rows: int, inputs: Tensor) -> Tensor:
        step = DecodeStep.view(inputs, rows)
        attend = partial(decode_attend, step=step, table=self._table.slots)
        tree_pass = TreePass(attend, DecodeStates(self.cache, step.slots))
        return tree_pass.run(self.model.decoder, {"input_ids": step.tokens[None]}, step.positions[None])
