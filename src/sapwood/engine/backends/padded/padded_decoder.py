"""Decoding with the model's own cache. Requests that start together form a batch, whatever their prompts' lengths.

Prompts are padded on the left, and fed in chunks within the token budget. Some recurrent layers can't ignore padding,
or go on from their cache by more than one token. Then all rows start together and go a token at a time, and a row
with a longer prompt is still being fed while the others sample.
"""

import inspect
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.core.images import ImageToken
from sapwood.core.records import Ints
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.device import to_device
from sapwood.engine.model.probe import Probe, agree
from sapwood.engine.sampler.request import Request

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass(frozen=True)
class Abilities:
    caches: bool
    """Whether the model has a cache that is right for a batch. If not, each step feeds it everything again."""
    pads: bool
    """Whether the model ignores masked tokens on the left."""
    chunks: bool
    """Whether it can go on from its cache by several tokens."""


class _Rows:
    """Sequences that are fed to the model together, each after some padding."""

    def __init__(self, model: Model, pads: Sequence[int], uses_cache: bool) -> None:
        self._model, self._uses_cache, self.pads, self.fed = model, uses_cache, np.array(pads), 0
        self._takes_positions = "position_ids" in inspect.signature(model.decoder.forward).parameters
        self._cache: dict[str, Any] = {}

    def feed(
        self, sequences: Sequence[Sequence[int]], stop: int, images: Mapping[int, ImageToken]
    ) -> tuple[Tensor, int]:
        """Feeds the columns up to `stop`. Returns the last hidden states, and how many tokens were computed."""
        model, start = self._model, self.fed if self._uses_cache else 0
        tokens: Ints = np.zeros((len(sequences), stop - start), np.int64)
        for row, sequence, pad in zip(tokens, sequences, self.pads.tolist(), strict=True):
            own = sequence[max(0, start - pad) : max(0, stop - pad)]
            row[max(0, pad - start) :][: len(own)] = own
        inputs = {**model.inputs(tokens, images), "use_cache": self._uses_cache, **self._cache}
        positions = np.arange(stop) - self.pads[:, None]
        if self._takes_positions:
            inputs["position_ids"] = to_device(positions[:, start:].clip(0), model.device)
        if self._takes_positions or self.pads.any():
            inputs["attention_mask"] = to_device((positions >= 0).astype(np.int64), model.device)
        output = model.decoder(**inputs)
        names = [name for name in output.keys() if name in _CACHE_NAMES]  # noqa: SIM118 (not a plain dict)
        self.fed, self._cache = stop, {name: output[name] for name in names[: self._uses_cache]}
        return output.last_hidden_state[:, -1], tokens.size


@torch.no_grad()
def find_abilities(model: Model, probe: Probe) -> Abilities:
    """The trials end just after a cut or after padding, where a lost or polluted state shows most."""

    def can(pads: Sequence[int], stops: Sequence[int], uses_cache: bool = True) -> bool:
        try:
            rows = _Rows(model, pads, uses_cache)
            hidden = [rows.feed(probe.ids.tolist(), stop, {})[0] for stop in stops][-1]
        except Exception:  # the model's own code may fail in any way
            return False
        return agree(hidden, probe.hidden[range(len(pads)), [stops[-1] - 1 - pad for pad in pads]], 0.03)

    if not can([0, 0, 0], [10, 11, 12]):
        return Abilities(False, can([0, 5, 10], [12], uses_cache=False), False)
    chunks = can([0, 0, 0], [10, 12])
    return Abilities(True, can([0, 5, 10], [2, 11, 12] if chunks else range(2, 13)), chunks)


@dataclass(eq=False)
class _Batch:
    """Requests that decode together. A finished one keeps its row, and its memory, until all are done."""

    members: list[Request] = field(default_factory=list)
    rows: _Rows | None = None


class PaddedDecoder:
    can_retry = False

    def __init__(self, model: Model, abilities: Abilities) -> None:
        self._model, self._abilities = model, abilities
        self.capacity = model.kv_cache_bytes // (_cached_width(model) * model.dtype.itemsize)
        self.tokens_computed = 0
        self._batches: dict[Request, _Batch] = {}

    def admit(self, request: Request) -> bool:
        batches = dict.fromkeys(self._batches.values())
        room = self.capacity - sum(len(batch.members) * self._width(batch.members) for batch in batches)
        joinable = (x for x in batches if not x.rows and x.members[0].weights is request.weights)
        for batch in *joinable, _Batch():
            count, width = len(batch.members), self._width([*batch.members, request])
            if width <= self._model.context and (count + 1) * width - count * self._width(batch.members) <= room:
                batch.members.append(request)
                self._batches[request] = batch
                return True
        return False

    def _width(self, members: Sequence[Request]) -> int:
        """The most columns that these requests can come to."""
        longest = max((x.prompt_length for x in members), default=0)
        return max((x.max_length + (longest - x.prompt_length) * self._abilities.pads for x in members), default=0)

    def reserve(self, request: Request) -> bool:
        return True

    def release(self, request: Request) -> None:
        del self._batches[request]

    def clear(self) -> None:
        """Nothing to do: no cache is kept between batches."""

    def advance(self, requests: Sequence[Request]) -> tuple[list[Request], Tensor]:
        ready, states = [], []
        for batch in dict.fromkeys(self._batches[request] for request in requests):
            members, longest = batch.members, max(x.prompt_length for x in batch.members)
            pads = [(longest - x.prompt_length) * self._abilities.pads for x in members]
            rows = batch.rows = batch.rows or _Rows(self._model, pads, self._abilities.caches)
            ends = {x: pad + len(x.tokens) for x, pad in zip(members, pads, strict=True) if x in self._batches}
            stop, images = min(ends.values()), ChainMap(*(x.images for x in members))
            if self._abilities.caches:
                chunk = self._model.token_budget // len(members) if self._abilities.chunks or not rows.fed else 1
                stop = min(stop, rows.fed + max(1, chunk))
            hidden, count = rows.feed([x.tokens for x in members], stop, images)
            self.tokens_computed += count
            for member, state in zip(members, hidden, strict=True):
                if ends.get(member) == stop:  # the others have prompt or forced tokens still to be fed
                    ready.append(member)
                    states.append(state)
        return ready, torch.stack(states) if states else torch.empty(0)


def _cached_width(model: Model) -> int:
    """KV cache elements per token: the output widths of `k_proj` and `v_proj`, or without those an upper bound."""
    layers = (layer for name, layer in model.decoder.named_modules() if name.endswith((".k_proj", ".v_proj")))
    width = sum(getattr(layer, "out_features", 0) for layer in layers)
    return width or 2 * model.module.config.get_text_config().num_hidden_layers * model.hidden_size
