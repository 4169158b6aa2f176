"""`Backend`: everything that depends on how a model is run. Nothing outside this package asks which one is in use."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.core.images import ImageToken
from sapwood.core.records import Ints
from sapwood.engine.backends.logprobs import LogitRow, score_targets
from sapwood.engine.backends.vocabulary_ops import VocabularyOps
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.probe import Probe
from sapwood.engine.model.weights import Weights
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.layer_states import LayerStates
from sapwood.engine.tree.micro_batches import Schedule
from sapwood.engine.tree.prefix_tree import Tree

Images = Mapping[int, ImageToken]
MAX_RUNNING = 256
"""The most requests that a decoder is given at once."""


class Decoder(Protocol):
    """A back end's side of sampling: the KV cache, and the passes that fill it."""

    capacity: int
    """How many tokens' keys fit in memory."""
    tokens_computed: int

    def admit(self, request: Request) -> bool:
        """Takes cache for the request's tokens so far, and some or all of the rest. False if there is no room."""

    def reserve(self, request: Request) -> bool:
        """Makes sure of cache for an admitted request's newest tokens. False if another must be pre-empted first."""

    def advance(self, requests: Sequence[Request]) -> tuple[list[Request], Tensor]:
        """One pass for requests on the same weights. Returns those ready to sample, and their last hidden states."""

    def release(self, request: Request) -> None: ...

    def use_less_memory(self) -> bool:
        """Called when a pass has run out of memory. Returns whether to try it again."""

    def reset_cache(self) -> None:
        """Empties the KV cache, and keeps its memory. Call it only when no request is admitted."""

    def clear(self) -> None:
        """The same, but it frees the memory."""


class Backend(ABC):
    """Runs forward passes with the model's active weights. They have a gradient if autograd is on."""

    name: ClassVar[str]
    reason = ""
    """Why this one was chosen, for the run's log."""
    vocabulary_ops = VocabularyOps()

    def __init__(self, model: Model) -> None:
        self.model = model

    def install(self, probe: Probe) -> str | None:
        """Patches the model and checks its output. On failure it undoes the patch and returns the reason."""
        return None

    @abstractmethod
    def split(self, sequences: Sequence[Ints]) -> Schedule:
        """The passes that compute the sequences within the model's token budget."""

    @abstractmethod
    def pack(self, sequences: Sequence[Ints]) -> Tree:
        """Lays the sequences out as the nodes of a single pass."""

    @abstractmethod
    def forward(self, tree: Tree, images: Images, states: LayerStates | None = None) -> Tensor:
        """Final hidden states [nodes, hidden]. `states` hold any ancestors that the tree doesn't compute itself."""

    def logprobs(self, hidden: Tensor, rows: Sequence[LogitRow], targets: Ints, entropy: bool) -> Tensor:
        """[targets, 1 or 2]: each target's log-prob in its row of logits, then if asked that row's entropy."""
        return score_targets(self.model, hidden, rows, targets, entropy)

    @abstractmethod
    def new_decoder(self) -> Decoder: ...

    @property
    def bf16_would_pay(self) -> bool:
        """Whether `model.dtype=bfloat16` would make this model faster on this machine."""
        return False

    def reusable_bytes(self) -> int:
        """How much memory is free to keep the sampler's activations in. It is 0 if they can't be reused."""
        return 0

    def expect_update(self, weights: Weights, max_bytes: int) -> None:  # noqa: B027 (optional)
        """A hint that these weights will next train on their own samples, so sampling activations may be kept."""

    def reused_nodes(self, tree: Tree) -> NDArray[np.bool_]:
        """[nodes]: where `forward` takes the sampler's activations in place of its own."""
        return np.zeros(len(tree.tokens), bool)

    def before_moving(self) -> None:  # noqa: B027 (optional)
        """Called before the model moves to another device, to drop whatever holds its tensors' addresses."""

    @torch.no_grad()
    def matches(self, probe: Probe) -> bool:
        """Whether this back end reproduces the unmodified model's hidden states on the probe batch."""
        tree = self.pack(list(probe.ids))
        return probe.agrees(self.forward(tree, {})[torch.from_numpy(np.stack(tree.paths))], probe.hidden)
