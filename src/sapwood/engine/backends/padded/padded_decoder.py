"""Decoding with the model's own cache. Requests that start together form a batch, whatever their prompts' lengths.

Prompts are padded on the left, and prefilled a few rows at a time, within the token budget. If a model can't ignore
padding, all its rows start together, and one with a longer prompt is fed a token at a time while the others sample.
"""

import inspect
import logging
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.core.images import ImageToken
from sapwood.core.records import Ints
from sapwood.engine.model import device
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.probe import Probe, agree
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.image_layout import grid_positions
from sapwood.engine.tree.tensors import to_device

log = logging.getLogger(__name__)

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass(frozen=True)
class Abilities:
    batches: bool
    """Whether the model's cache is right for several rows at once. RWKV's is not."""
    joins: bool
    """Whether the caches of separate prefills can be concatenated."""
    pads: bool
    """Whether the model ignores masked tokens on the left."""


class _Rows:
    """Sequences that are fed to the model together, each after some padding."""

    def __init__(self, model: Model, pads: Sequence[int]) -> None:
        self._model, self._pads, self.fed = model, np.array(pads), 0
        self._takes_positions = "position_ids" in inspect.signature(model.decoder.forward).parameters
        self._has_no_attention = set(getattr(model.config, "layer_types", None) or ()) == {"linear_attention"}
        """Such a model, as Mamba is, takes no mask of the tokens in its cache."""
        self._cache: dict[str, Any] = {}

    def feed(
        self, sequences: Sequence[Sequence[int]], stop: int, images: Mapping[int, ImageToken], budget: int
    ) -> tuple[Tensor, int]:
        """Feeds the columns up to `stop`. Returns the last hidden states, and how many tokens were computed.

        A model that returns no cache is fed everything again.
        """
        start = self.fed if self._cache else 0
        tokens: Ints = np.zeros((len(sequences), stop - start), np.int64)
        for row, sequence, pad in zip(tokens, sequences, self._pads.tolist(), strict=True):
            own = sequence[max(0, start - pad) : max(0, stop - pad)]
            row[max(0, pad - start) :][: len(own)] = own
        depths, size = np.arange(stop) - self._pads[:, None], len(tokens) if start else max(1, budget // stop)
        positions = depths[:, start:].clip(0)
        if self._model.has_grids and images:
            rows = zip(sequences, positions, strict=True)
            positions = np.stack([grid_positions(np.array(x), images).take(at, 1, mode="clip") for x, at in rows], 1)
        runs = (slice(i, i + size) for i in range(0, len(tokens), size))
        parts = [self._run(tokens[run], depths[run] >= 0, positions[..., run, :], images) for run in runs]
        hidden, self._cache = parts[0] if len(parts) == 1 else _concatenated(parts)
        self.fed = stop
        return hidden, tokens.size

    def _run(
        self, tokens: Ints, is_real: NDArray[np.bool_], positions: Ints, images: Mapping[int, ImageToken]
    ) -> tuple[Tensor, dict[str, Any]]:
        """`is_real` also covers the columns in the cache. It is false for padding."""
        model = self._model
        inputs = {**model.inputs(tokens, images), "use_cache": True, **self._cache}
        if self._takes_positions:
            inputs["position_ids"] = to_device(positions, model.device)
        if self._takes_positions or (self._pads.any() and not (self._cache and self._has_no_attention)):
            masks = model.image_masks(tokens, is_real)
            inputs["attention_mask"] = masks or to_device(is_real.astype(np.int64), model.device)
        output = model.decoder(**inputs)
        names = [name for name in output.keys() if name in _CACHE_NAMES]  # noqa: SIM118 (not a plain dict)
        return output.last_hidden_state[:, -1].clone(), {name: output[name] for name in names[:1]}


def _concatenated(parts: Sequence[Any]) -> Any:
    """Joins the rows of like caches, wherever they keep their tensors. It uses up the first."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(tuple(parts)) if first.ndim > 1 else first
    if isinstance(first, dict):
        return {key: _concatenated([part[key] for part in parts]) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(map(_concatenated, zip(*parts, strict=True)))
    if "Cache" in "".join(kind.__name__ for kind in type(first).__mro__):
        vars(first).update(_concatenated(list(map(vars, parts))))
    return first


@torch.no_grad()
def find_abilities(model: Model, probe: Probe) -> Abilities:
    """Each trial prefills 10 columns and decodes 2. The last row then has only 3 tokens after its padding."""

    def can(pads: Sequence[int], budget: int, half_precision_tolerance: float) -> bool:
        try:
            rows = _Rows(model, pads)
            hidden = [rows.feed(probe.ids.tolist(), stop, {}, budget)[0] for stop in (10, 11, 12)][-1]
        except Exception:  # the model's own code may fail in any way
            return False
        return agree(hidden, probe.hidden[range(len(pads)), [11 - pad for pad in pads]], half_precision_tolerance)

    if not can([0, 0, 0], probe.ids.size, 0.1):
        log.warning("%s samples one request at a time: in a trial, its cache was wrong for a batch.", model.name)
        return Abilities(False, False, False)
    return Abilities(True, can([0, 0, 0], 1, 0.1), can([0, 5, 9], probe.ids.size, 0.03))


@dataclass(eq=False)
class _Batch:
    """Requests that decode together. A finished one keeps its row, and its memory, until all are done."""

    members: list[Request] = field(default_factory=list)
    rows: _Rows | None = None


class PaddedDecoder:
    def __init__(self, model: Model, abilities: Abilities) -> None:
        self._model, self._abilities = model, abilities
        size = model.kv_cache_bytes
        if model.is_cache_auto and device.is_cuda(model.device):
            size = device.free_bytes(model.device) // 3  # joining the caches of several prefills copies them
        self.capacity = size // (_cached_width(model) * model.dtype.itemsize)
        self.tokens_computed = 0
        self._batches: dict[Request, _Batch] = {}

    def admit(self, request: Request) -> bool:
        batches = dict.fromkeys(self._batches.values())
        room = self.capacity - sum(len(batch.members) * self._width(batch.members) for batch in batches)
        joinable = (x for x in batches if not x.rows and x.members[0].weights is request.weights)
        for batch in *(x for x in joinable if self._can_prefill([*x.members, request])), _Batch():
            count, width = len(batch.members), self._width([*batch.members, request])
            if width <= self._model.context and (count + 1) * width - count * self._width(batch.members) <= room:
                batch.members.append(request)
                self._batches[request] = batch
                return True
        return False

    def _can_prefill(self, members: Sequence[Request]) -> bool:
        lengths = {x.prompt_length for x in members}
        if self._model.bidirectional and not self._abilities.pads and len(lengths) > 1:
            return False  # the longer prompt would be fed a token at a time, and an image must come whole
        tokens = len(members) * max(lengths)
        return self._abilities.batches and (self._abilities.joins or tokens <= self._model.token_budget)

    def _width(self, members: Sequence[Request]) -> int:
        """The most columns that these requests can come to."""
        longest = max((x.prompt_length for x in members), default=0)
        return max((x.max_length + (longest - x.prompt_length) * self._abilities.pads for x in members), default=0)

    def reserve(self, request: Request) -> bool:
        return True

    def release(self, request: Request) -> None:
        del self._batches[request]

    def use_less_memory(self) -> bool:
        """A pass that failed has changed some of its layers' caches, so it can't be tried again."""
        return False

    def clear(self) -> None:
        """Nothing to do: no cache is kept between batches."""

    reset_cache = clear

    def advance(self, requests: Sequence[Request]) -> tuple[list[Request], Tensor]:
        ready, states = [], []
        for batch in dict.fromkeys(self._batches[request] for request in requests):
            members, longest = batch.members, max(x.prompt_length for x in batch.members)
            pads = [(longest - x.prompt_length) * self._abilities.pads for x in members]
            rows = batch.rows = batch.rows or _Rows(self._model, pads)
            ends = {x: pad + len(x.tokens) for x, pad in zip(members, pads, strict=True) if x in self._batches}
            stop, images = rows.fed + 1 if rows.fed else min(ends.values()), ChainMap(*(x.images for x in members))
            hidden, count = rows.feed([x.tokens for x in members], stop, images, self._model.token_budget)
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
