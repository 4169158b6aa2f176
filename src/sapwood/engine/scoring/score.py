"""`BatchScorer`: a batch's log-probs and, where wanted, entropies and a critic's values, a micro-batch at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints, Token
from sapwood.engine.backends.logprobs import CHUNK_LOGITS, LogitRow
from sapwood.engine.model.base_model import Model
from sapwood.engine.scoring.datum import Targets
from sapwood.engine.scoring.value_head import values_of
from sapwood.engine.tree.micro_batches import MicroBatch
from sapwood.engine.tree.path_states import PathStates, StatesFactory
from sapwood.engine.tree.tensors import to_device

Outputs = dict[str, Tensor]
"""`logprobs` and, where they were asked for, `entropy` and `values`. Each has an entry for each target."""
Runner = Callable[[Callable[[], Outputs]], Outputs]
"""Calls a forward pass, with whatever a parallel plan needs around it."""


def output_names(entropy: bool, value_head: Mapping[str, Tensor] | None) -> list[str]:
    return ["logprobs", *["entropy"] * entropy, *["values"] * bool(value_head)]


@dataclass(frozen=True)
class Scored:
    """One pass's outputs, with their graph if it had one."""

    targets: Tensor
    """Where the pass's targets are among all the batch's."""
    outputs: Outputs


class BatchScorer:
    """Runs under whichever weights the model is using. A target's place counts the datums in the schedule's order.

    A repeated pass scores its targets too, so when a datum's last token is reached, all its outputs are known.
    A loss therefore sees whole datums, and its gradient waits here until each target's own pass.
    """

    def __init__(
        self,
        model: Model,
        data: Sequence[Targets],
        entropy: bool = False,
        value_head: Mapping[str, Tensor] | None = None,
        run: Runner = lambda forward: forward(),
        new_states: StatesFactory = PathStates,
    ) -> None:
        self._model, self._entropy, self._value_head, self._run = model, entropy, value_head, run
        self.schedule = schedule = model.backend.split([datum.tokens for datum in data])
        self._states = new_states([*schedule.forward, *schedule.backward])
        self._images = {id: token for datum in data for id, token in datum.images.items()}

        ordered, none = [(data[i], schedule.paths[i]) for i in schedule.order], np.empty(0, np.int64)
        self._nodes = np.concatenate([none, *(path[datum.positions] for datum, path in ordered)])
        self._targets = np.concatenate([none, *(datum.targets for datum, _ in ordered)])
        self._allowed = [allowed for datum, _ in ordered for allowed in datum.allowed]
        counts = np.array([len(datum.targets) for datum, _ in ordered], np.int64)
        self._temperatures = np.repeat([datum.temperature for datum, _ in ordered], counts)
        self._last_nodes = np.array([path[-1] for _, path in ordered], np.int64)
        stops = counts.cumsum().tolist()
        self.spans = {
            i: slice(stop - len(data[i].targets), stop) for i, stop in zip(schedule.order, stops, strict=True)
        }
        """Each datum's places."""

        names = output_names(entropy, value_head)
        self.outputs = {name: torch.zeros(len(self._nodes), device=model.device) for name in names}
        self.reused = np.zeros(len(self._nodes), bool)
        """The targets that were scored from the sampler's activations."""
        self._grads: Outputs = {}

    def score(self, batch: MicroBatch) -> Scored:
        """Makes one pass, with a graph if autograd is on, and stores its results in `outputs`."""
        near = np.flatnonzero((self._nodes >= batch.nodes[0]) & (self._nodes <= batch.nodes[-1]))
        rows = batch.nodes.searchsorted(self._nodes[near])
        is_here = batch.nodes[rows] == self._nodes[near]
        places, rows = near[is_here], rows[is_here]
        self.reused[places] = self._model.backend.reused_nodes(batch.tree)[rows]
        outputs = self._run(lambda: self._forward(batch, places, rows))
        targets = to_device(places, self._model.device)
        for name, values in outputs.items():
            self.outputs[name][targets] = values.detach()[: len(places)]
        return Scored(targets, outputs)

    def hidden(self, batch: MicroBatch) -> Tensor:
        """A pass that stops at the hidden states [nodes, hidden], as one does before a pipeline's last stage."""
        return self._model.backend.forward(batch.tree, self._images, self._states.begin(batch))

    def _forward(self, batch: MicroBatch, places: Ints, rows: Ints) -> Outputs:
        hidden = self.hidden(batch)
        settings = zip(rows.tolist(), self._temperatures[places].tolist(), places.tolist(), strict=True)
        logit_rows = [LogitRow(row, temperature, self._allowed[place]) for row, temperature, place in settings]
        targets = self._targets[places]
        if not logit_rows:
            if not torch.is_grad_enabled():
                return {}
            # Backward must still take the states' gradients through every layer, and under FSDP through the head.
            logit_rows, rows, targets = [LogitRow(0, 1.0, None)], np.zeros(1, np.int64), np.zeros(1, np.int64)
        scores = self._model.backend.logprobs(hidden, logit_rows, targets, self._entropy)
        outputs = {"logprobs": scores[:, 0]} | ({"entropy": scores[:, 1]} if self._entropy else {})
        if self._value_head:
            outputs["values"] = values_of(self._value_head, hidden.index_select(0, to_device(rows, hidden.device)))
        return outputs

    def finished(self, batch: MicroBatch) -> tuple[Sequence[int], slice]:
        """The datums whose last token the micro-batch holds, and their places."""
        start, stop = self._last_nodes.searchsorted([batch.nodes[0], batch.nodes[-1] + 1])
        if batch.is_repeated or start == stop:
            return [], slice(0)
        datums = self.schedule.order[start:stop]
        return datums, slice(self.spans[datums[0]].start, self.spans[datums[-1]].stop)

    def set_grad(self, name: str, places: slice | Tensor, grad: Tensor) -> None:
        if name not in self._grads:
            self._grads[name] = torch.zeros_like(self.outputs[name])
        self._grads[name][places] = grad

    def backward(self, scored: Scored) -> None:
        """Takes the gradients set so far back through one pass."""
        torch.autograd.backward(*self.gradients(scored))

    def gradients(self, scored: Scored) -> tuple[list[Tensor], list[Tensor]]:
        """Those of a pass's outputs that have a gradient so far, and their gradients."""
        grads = [grad[scored.targets] if len(scored.targets) else grad.new_zeros(1) for grad in self._grads.values()]
        return [scored.outputs[name] for name in self._grads], grads


def hidden_states(model: Model, data: Sequence[Targets]) -> Tensor:
    """[data, positions, hidden]: the last hidden states at the datums' positions, with no gradient."""
    schedule = model.backend.split([datum.tokens for datum in data])
    images, states = {id: token for datum in data for id, token in datum.images.items()}, PathStates(schedule.forward)
    nodes = np.stack([path[datum.positions] for datum, path in zip(data, schedule.paths, strict=True)])
    wanted, parts = np.unique(nodes), []
    for batch in schedule.forward:  # their nodes ascend
        with torch.no_grad():
            hidden = model.backend.forward(batch.tree, images, states.begin(batch))
        parts.append(hidden[to_device(np.flatnonzero(np.isin(batch.nodes, wanted)), hidden.device)])
    return torch.cat(parts)[to_device(wanted.searchsorted(nodes), model.device)]


def rank(model: Model, tokens: Ints, top: int) -> list[Token]:
    """Each token after the first, with its log-prob and the `top` likeliest tokens at its position."""
    batches = model.backend.split([tokens[:-1]]).forward
    size, states, ranked = max(1, CHUNK_LOGITS // model.vocab_size), PathStates(batches), []
    for batch in batches:
        hidden = model.backend.forward(batch.tree, {}, states.begin(batch))
        following = to_device(tokens[batch.nodes + 1], hidden.device)
        for chunk, targets in zip(hidden.split(size), following.split(size), strict=True):
            logprobs = model.logits(chunk).log_softmax(-1)
            best, own = logprobs.topk(min(top, model.vocab_size)), logprobs.gather(1, targets[:, None])[:, 0]
            columns = (x.tolist() for x in (targets, own, best.indices, best.values))
            ranked += [Token(id, one, tuple(zip(*row, strict=True))) for id, one, *row in zip(*columns, strict=True)]
    return ranked
