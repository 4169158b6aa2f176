"""`PaddedBackend`: each sequence as its own row, through the model's own attention. It suits any architecture."""

import inspect
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.core.records import Ints
from sapwood.engine.backends.interface import Backend, Decoder, Images
from sapwood.engine.model.base_model import Model
from sapwood.engine.sampler.request import Request
from sapwood.engine.tree.layer_states import LayerStates
from sapwood.engine.tree.prefix_tree import Branch, Tree


class PaddedBackend(Backend):
    name = "padded"

    def split(self, sequences: Sequence[Ints]) -> list[list[int]]:
        batches: list[list[int]] = []
        for i in sorted(range(len(sequences)), key=lambda i: len(sequences[i])):
            if not batches or (len(batches[-1]) + 1) * len(sequences[i]) > self.model.token_budget:
                batches.append([])
            batches[-1].append(i)
        return batches

    def pack(self, sequences: Sequence[Ints]) -> Tree:
        """Padding goes on the right, where no causal layer of any kind can see it, so no mask is needed."""
        width = max(map(len, sequences))
        tokens = np.concatenate([np.pad(ids, (0, width - len(ids))) for ids in sequences])
        paths = list(np.arange(len(tokens)).reshape(-1, width))
        return Tree(tokens, [Branch(path, 0) for path in paths], paths)

    def forward(self, tree: Tree, images: Images, states: LayerStates | None = None) -> Tensor:
        assert states is None, "every row starts at the root"
        tokens = tree.tokens.reshape(len(tree.branches), -1)
        mask = torch.ones(tokens.shape, dtype=torch.long, device=self.model.device)
        output = self.model.decoder(**self.model.inputs(tokens, images), attention_mask=mask, use_cache=False)
        return output.last_hidden_state.flatten(0, 1)

    def new_decoder(self) -> Decoder:
        return PaddedDecoder(self.model)


_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass(eq=False)
class _Batch:
    """Requests that decode together. A finished one keeps its row, and its memory, until all are done."""

    members: list[Request]
    fed: int = 0
    cache: dict[str, Any] = field(default_factory=dict)


class PaddedDecoder:
    """Decodes with the model's own cache. Requests that start together at one length form a batch.

    That needs no padding, which not every recurrent layer can be told to ignore.
    """

    can_retry = False

    def __init__(self, model: Model) -> None:
        self._model = model
        self.capacity = model.kv_cache_bytes // (_cached_width(model) * model.dtype.itemsize)
        self.tokens_computed = 0
        self._takes_positions = "position_ids" in inspect.signature(model.decoder.forward).parameters
        self._batches: dict[Request, _Batch] = {}

    def admit(self, request: Request) -> bool:
        batches = dict.fromkeys(self._batches.values())
        held = sum(member.max_length for batch in batches for member in batch.members)
        if held + request.max_length > self.capacity:
            return False
        batch = next((batch for batch in batches if self._fits(request, batch)), None) or _Batch([])
        batch.members.append(request)
        self._batches[request] = batch
        return True

    def _fits(self, request: Request, batch: _Batch) -> bool:
        first = batch.members[0]
        return (
            not batch.fed
            and request.weights is first.weights
            and (len(request.tokens), request.max_length) == (len(first.tokens), first.max_length)
            and (len(batch.members) + 1) * len(request.tokens) <= self._model.token_budget
        )

    def reserve(self, request: Request) -> bool:
        return True

    def release(self, request: Request) -> None:
        del self._batches[request]

    def clear(self) -> None:
        """Nothing to do: no cache is kept between batches."""

    def advance(self, requests: Sequence[Request]) -> tuple[list[Request], Tensor]:
        ready, states = [], []
        for batch in dict.fromkeys(self._batches[request] for request in requests):
            for member, state in zip(batch.members, self._feed(batch), strict=True):
                if member in self._batches and len(member.tokens) == batch.fed:  # else it has forced tokens to feed
                    ready.append(member)
                    states.append(state)
        return ready, torch.stack(states) if states else torch.empty(0)

    def _feed(self, batch: _Batch) -> Tensor:
        """Feeds the whole prompt, then one token per call. A model that returns no cache is fed everything again."""
        stop = batch.fed + 1 if batch.fed else len(batch.members[0].tokens)
        start = batch.fed if batch.cache else 0
        rows = [member.tokens[start:stop] for member in batch.members]
        tokens, device = np.array([row + [0] * (stop - start - len(row)) for row in rows]), self._model.device
        images = ChainMap(*(member.images for member in batch.members))
        inputs = {**self._model.inputs(tokens, images), "use_cache": True, **batch.cache}
        if self._takes_positions:
            inputs["position_ids"] = torch.arange(start, stop, device=device).expand(tokens.shape)
            inputs["attention_mask"] = torch.ones(len(tokens), stop, dtype=torch.long, device=device)
        output = self._model.decoder(**inputs)
        names = [name for name in output.keys() if name in _CACHE_NAMES]  # noqa: SIM118 (not a plain dict)
        batch.fed, batch.cache = stop, {name: output[name] for name in names[:1]}
        self.tokens_computed += tokens.size
        return output.last_hidden_state[:, -1]


def _cached_width(model: Model) -> int:
    """KV cache elements per token: the output widths of `k_proj` and `v_proj`, or without those an upper bound."""
    layers = (layer for name, layer in model.decoder.named_modules() if name.endswith((".k_proj", ".v_proj")))
    width = sum(getattr(layer, "out_features", 0) for layer in layers)
    return width or 2 * model.module.config.get_text_config().num_hidden_layers * model.hidden_size
