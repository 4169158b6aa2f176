"""`SizedBackend`: the tree back end on a GPU, with its sizes taken from free memory. It needs no kernel of ours."""

from collections.abc import Sequence

from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.backends.cuda.sized_decoder import SizedDecoder
from sapwood.engine.backends.generic.tree_backend import TreeBackend
from sapwood.engine.backends.interface import Decoder
from sapwood.engine.backends.logprobs import LogitRow, pick, score_targets
from sapwood.engine.backends.memory import LOGIT_BYTES, MemoryPlan, scratch_bytes
from sapwood.engine.model import device
from sapwood.engine.model.probe import Probe
from sapwood.engine.tree.micro_batches import Schedule


class SizedBackend(TreeBackend):
    memory: MemoryPlan | None = None
    """A sharded model has none. Its ranks can't retry a pass, so they keep to a fixed budget."""
    _scratch_bytes: int | None = None
    """What a pass may take for a moment, for a chunk of logits or for a layer's gathered keys."""
    _pick = staticmethod(pick)
    _kept: SizedDecoder | None = None
    """A model has one scheduler at a time, and a run makes one for each step. They take turns with this decoder."""

    def install(self, probe: Probe) -> str | None:
        if not (obstacle := super().install(probe)):
            self.memory = MemoryPlan.of(self)
            self._fit_memory(0)
        return obstacle

    def _fit_memory(self, longest: int) -> None:
        if self.memory:
            model, free = self.model, device.free_bytes(self.model.device)
            model.auto_budget = self.memory.token_budget(free, longest, model.recomputes, model.trained_parameters)
            self._scratch_bytes = scratch_bytes(free)

    def split(self, sequences: Sequence[Ints]) -> Schedule:
        if self._kept:
            self._kept.free_memory(keep_small=True)
        self._fit_memory(max(map(len, sequences), default=0))
        return super().split(sequences)

    def before_moving(self) -> None:
        if self._kept:
            self._kept.free_memory(keep_small=False)

    def logprobs(self, hidden: Tensor, rows: Sequence[LogitRow], targets: Ints, entropy: bool) -> Tensor:
        chunk_logits = self._scratch_bytes and self._scratch_bytes // LOGIT_BYTES
        return score_targets(self.model, hidden, rows, targets, entropy, self._pick, chunk_logits)

    def new_decoder(self) -> Decoder:
        if not (self._kept and self._kept.restart()):
            self._kept = self._decoder()
        return self._kept

    def _decoder(self) -> SizedDecoder:
        assert self.memory is not None, "a sharded model doesn't sample"
        return SizedDecoder(self, self.memory)
