"""`SizedBackend`: the tree back end on a GPU, with its sizes taken from free memory. It needs no kernel of ours."""

from collections.abc import Sequence

from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.backends.cuda.sized_decoder import SizedDecoder
from sapwood.engine.backends.generic.tree_backend import TreeBackend
from sapwood.engine.backends.interface import Decoder
from sapwood.engine.backends.logprobs import LogitRow, Pick, score_targets
from sapwood.engine.backends.memory import LOGIT_BYTES, SHARDED_SCRATCH_BYTES, MemoryPlan, scratch_bytes
from sapwood.engine.model import device
from sapwood.engine.model.probe import Probe
from sapwood.engine.tree.micro_batches import Schedule
from sapwood.engine.tree.prefix_tree import Branch

SCAN_PADDING, FEW_BRANCHES = 64, 8
"""A recurrent layer's padding and states take about this many tokens' memory for each branch. A few need no room."""


class SizedBackend(TreeBackend):
    memory: MemoryPlan | None = None
    """A sharded model has none. Its ranks can't retry a pass and must cut a batch alike, so its sizes are fixed."""
    _scratch_bytes = SHARDED_SCRATCH_BYTES
    """What a pass may take for a moment, for a chunk of logits or for a layer's gathered keys."""
    _plans_all_weights = False
    _pick: Pick | None = None
    _kept: SizedDecoder | None = None
    """A model has one scheduler at a time, and a run makes one for each step. They take turns with this decoder."""

    def install(self, probe: Probe) -> str | None:
        if not (obstacle := super().install(probe)):
            self.memory = MemoryPlan.of(self)
            self._fit_memory(0)
        return obstacle

    def _fit_memory(self, longest: int) -> bool:
        """Returns whether any budget fits."""
        if not self.memory:
            return True
        model, free = self.model, device.free_bytes(self.model.device)
        job = longest, model.recomputes, model.trained_parameters
        model.auto_budget, self._scratch_bytes = self.memory.token_budget(free, *job), scratch_bytes(free)
        return self.memory.update_bytes(model.auto_budget, *job) <= free

    def split(self, sequences: Sequence[Ints]) -> Schedule:
        longest = max(map(len, sequences), default=0)
        if self._kept:
            self._kept.free_memory(keep_small=True)
        if self.memory and not self._plans_all_weights and self.model.trains_all_weights:
            self.memory, self._plans_all_weights = MemoryPlan.of(self, all_weights=True), True
        if not self._fit_memory(longest) and self._kept:  # a service may train while it samples
            self._kept.make_way()
            self._fit_memory(longest)
        return super().split(sequences)

    def fits(self, branches: Sequence[Branch]) -> bool:
        if self.memory and self.memory.state_bytes and len(branches) > FEW_BRANCHES:
            padded = sum(len(branch.path) - branch.start + SCAN_PADDING for branch in branches)
            return padded <= self.model.token_budget
        return super().fits(branches)

    def before_moving(self) -> None:
        if self._kept:
            self._kept.free_memory(keep_small=False)

    def logprobs(self, hidden: Tensor, rows: Sequence[LogitRow], targets: Ints, entropy: bool) -> Tensor:
        return score_targets(self.model, hidden, rows, targets, entropy, self._pick, self._scratch_bytes // LOGIT_BYTES)

    def new_decoder(self) -> Decoder:
        if not (self._kept and self._kept.restart()):
            self._kept = self._decoder()
        return self._kept

    def _decoder(self) -> SizedDecoder:
        assert self.memory is not None, "a sharded model doesn't sample"
        return SizedDecoder(self, self.memory)
