"""`Layout`: how a `TrainingClient`'s work is spread over processes. The client itself knows nothing of it.

This one gives each peer the whole model and a part of the batch. Its subclasses also cut up the model.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from sapwood.engine.backends.cpu.activation_reuse import Replay
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.process_group import ALONE, Peers
from sapwood.engine.scoring.datum import Targets
from sapwood.engine.scoring.score import Scored, score, split
from sapwood.engine.tree.prefix_tree import balance_by_subtree


@dataclass(frozen=True)
class Cut:
    """This peer holds `start` up to `stop`, of the `size` entries along `dim`."""

    dim: int
    start: int
    stop: int
    size: int

    def of(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dim, self.start, self.stop - self.start)


class Layout:
    def __init__(self, peers: Peers = ALONE) -> None:
        self.peers = peers
        """Those that share out a batch."""
        self.is_first = peers.share.index == 0
        """The first process alone gets whole tensors, and writes files."""
        self._holders = ALONE
        """Those that hold the other parts of a tensor that is cut."""
        self._cuts: dict[str, Cut] = {}

    def adopt(self, model: Model, weights: Weights) -> Weights:
        """Applies the layout to a model, and returns this process's part of its new weights."""
        self._model = model
        return weights

    @property
    def passes_alone(self) -> bool:
        """Whether a pass involves no other process, so that it can be tried again."""
        return self._holders is ALONE

    def pieces(self, data: Sequence[Targets]) -> list[list[int]]:
        """The passes that this process makes, as indices of the data."""
        own = [i for i, datum in enumerate(data) if len(datum.targets)]
        if self.peers.share.count > 1:
            parts = balance_by_subtree([data[i].tokens for i in own], self.peers.share.count)
            own = [own[i] for i in parts[self.peers.share.index]]
        return [[own[i] for i in piece] for piece in split(self._model, [data[i] for i in own])]

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        with self._model.using(weights):
            yield

    def score(
        self, data: Sequence[Targets], entropy: bool, value_head: Mapping[str, Tensor] | None, replay: Replay | None
    ) -> Scored:
        return score(self._model, data, entropy, value_head, replay)

    def keep_pace(self, weights: Weights) -> None:
        """Stands for the pass of an empty piece."""

    def move_model(self, device: torch.device) -> None:
        self._model.module.to(device)

    def join_gradients(self, parameters: Mapping[str, Tensor]) -> Tensor | None:
        """Gives each parameter the whole batch's gradient, and returns its norm, or None if there is no gradient."""
        present = self.peers.gather({name for name, x in parameters.items() if x.grad is not None})
        gradients = {}
        for name, parameter in parameters.items():
            if any(name in names for names in present):
                gradients[name] = parameter.grad = (
                    torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                )
        if not gradients:
            return None
        self._add_up(gradients)
        norm = torch.nn.utils.get_total_norm([x for name, x in gradients.items() if name not in self._cuts])
        if cut := [x for name, x in gradients.items() if name in self._cuts]:
            squares = self._holders.add_up(torch.nn.utils.get_total_norm(cut) ** 2)
            norm = (norm**2 + squares).sqrt()
        return norm

    def _add_up(self, gradients: Mapping[str, Tensor]) -> None:
        self.peers.add_up_all(list(gradients.values()))

    def part(self, name: str, whole: Tensor) -> Tensor:
        """This process's part of a parameter, or of a tensor of its shape. A bare number has no parts."""
        return self._cuts[name].of(whole).clone() if name in self._cuts and whole.ndim else whole

    def whole(self, name: str, part: Tensor) -> Tensor:
        """The inverse. Every process must call it, and only the first gets a tensor worth reading."""
        if name not in self._cuts or not part.ndim:
            return part
        whole = torch.zeros(self.whole_shape(name, part), dtype=part.dtype, device=self._model.device)
        self._cuts[name].of(whole).copy_(part.detach())
        self._holders.add_up(whole)
        return whole.cpu() if self.is_first else part

    def whole_shape(self, name: str, part: Tensor) -> tuple[int, ...]:
        cut = self._cuts.get(name)
        return tuple(cut.size if cut and dim == cut.dim else size for dim, size in enumerate(part.shape))

    def _parts_on(self, device: torch.device, weights: Weights) -> dict[str, Tensor]:
        return {name: self.part(name, x.detach()).to(device).requires_grad_() for name, x in weights.tensors.items()}
