"""`ParallelPlan`: how a `TrainingClient`'s work is spread over processes. The client itself knows nothing of it.

The base class is data parallelism: each rank has the whole model and a part of the batch. Subclasses also shard it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor

from sapwood.engine.model.base_model import Model
from sapwood.engine.model.shards import Shard
from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.process_group import SINGLE_PROCESS, ProcessGroup, Value
from sapwood.engine.scoring.datum import Targets
from sapwood.engine.scoring.score import BatchScorer, Outputs, Scored
from sapwood.engine.tree.micro_batches import MicroBatch
from sapwood.engine.tree.path_states import BatchStates, PathStates
from sapwood.engine.tree.prefix_tree import balance_by_subtree
from sapwood.system.progress import note_progress

Score = Callable[[MicroBatch], Scored]
"""Makes a micro-batch's forward pass, and applies the loss to the datums that end in it."""


class ParallelPlan:
    model: Model
    is_sharded: ClassVar[bool] = False
    """If so, a pass needs collectives, and each rank saves its own files."""

    def __init__(self, data_group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.data_group = data_group
        """The ranks that divide a batch among them."""
        self.world = data_group
        self.shards: dict[str, Shard] = {}
        """This rank's part of each tensor of which it has only a part."""

    @property
    def is_main(self) -> bool:
        return self.world.share.index == 0

    def apply(self, model: Model, adapter: Weights | None) -> Weights:
        """Applies the plan to a model. Returns this rank's part of a new adapter or, with none, of all weights."""
        self.model = model
        return adapter or model.trainable_weights(0, 0, (), 0)

    def own_data(self, data: Sequence[Targets]) -> list[int]:
        """Indices of this rank's part of the data that have anything to score."""
        own = [i for i, datum in enumerate(data) if len(datum.targets)]
        if self.data_group.share.count == 1:
            return own
        parts = balance_by_subtree([data[i].tokens for i in own], self.data_group.share.count)
        return [own[i] for i in parts[self.data_group.share.index]]

    def new_states(self, batches: Sequence[MicroBatch]) -> BatchStates:
        return PathStates(batches)

    def run(self, scorer: BatchScorer, batches: Sequence[MicroBatch], weights: Weights, score: Score) -> None:
        """Makes this rank's passes. If autograd is on, each micro-batch's backward follows its forward."""
        trains = torch.is_grad_enabled()
        for batch in self.in_step(batches, weights):
            with self.running(batch, weights, trains):
                scored = score(batch)
                if torch.is_grad_enabled():
                    scorer.backward(scored)

    def in_step(self, batches: Sequence[MicroBatch], weights: Weights) -> Iterator[MicroBatch]:
        """Yields this rank's micro-batches. Between them, it may make empty passes to join the others' collectives."""
        return iter(batches)

    @contextmanager
    def running(self, batch: MicroBatch, weights: Weights, trains: bool) -> Iterator[None]:
        """The context for one micro-batch's forward and backward."""
        note_progress()
        with (
            torch.set_grad_enabled(trains and not batch.is_repeated),
            self.using(weights),
            self.model.checkpointing_if_long(len(batch.nodes)),
        ):
            yield

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        with self.model.using(weights):
            yield

    def forward(self, compute: Callable[[], Outputs]) -> Outputs:
        """Calls one forward pass. A plan that must gather parameters for it does so here."""
        return compute()

    def gather_results(self, own: Value) -> list[Value]:
        """What each replica of the model found for its part of the batch."""
        return self.data_group.gather(own)

    def move_model(self, device: torch.device) -> None:
        self.model.move_to(device)

    def reduce_gradients(self, parameters: Mapping[str, Tensor]) -> Tensor | None:
        """All-reduces the gradients. Returns their global norm, or None if no rank has a gradient."""
        present = set[str]().union(*self.world.gather({name for name, x in parameters.items() if x.grad is not None}))
        if not present:
            return None
        gradients = {}
        for name, parameter in parameters.items():
            if name in present:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients[name] = parameter.grad
        self.all_reduce_gradients(gradients)
        return self.gradient_norm(gradients)

    def all_reduce_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        self.data_group.all_reduce_together(list(gradients.values()))

    def gradient_norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(list(gradients.values()))

    def owned(self, names: Iterable[str]) -> list[str]:
        """Those of this rank's tensors that it answers for, among the ranks that hold the same. All ranks call it."""
        return list(names) if self.is_main else []

    def gathered(self, weights: Weights) -> Weights:
        """The whole of an adapter, or of weights that aren't sharded. All ranks call it."""
        return weights
