"""`MemoryPlan`: what a model's passes take, and so the token budget, KV cache and logit chunks that fit on a GPU."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.backends.generic.tree_decoder import cache_capacities, measure_states
from sapwood.engine.backends.interface import MAX_RUNNING, Backend
from sapwood.engine.model.weights import Weights

ACTIVATION_SHARE = 0.75
"""The rest is for logits, gathered keys, gradients and the allocator's gaps."""
CACHE_SHARE = 0.92
SCRATCH_SHARE, MAX_SCRATCH_BYTES = 1 / 16, 2**32
SHARDED_SCRATCH_BYTES = 2**30
LOGIT_BYTES = 16
"""For each logit of a chunk in backward: in fp32, before and after temperature, and its gradients."""
SAMPLING_BYTES = 40
"""For each logit of a decoding step. Top-p's sort takes most of it."""
BUDGETS = range(256, 2**15 + 1, 256)
"""A larger micro-batch is no faster."""
TRIAL_LENGTH = 64


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes. `free` is what the device has beside the weights and the optimizer's state."""

    itemsize: int
    layers: int
    hidden_size: int
    vocab_size: int
    token_bytes: int
    """A token in the KV cache."""
    state_bytes: int
    """The recurrent layers' states at one token."""
    activation_bytes: int
    """What a training pass saves for backward, for each token."""

    @classmethod
    def of(cls, backend: Backend, all_weights: bool = False) -> Self:
        """Measured by running the model, so that it holds for any architecture. Training `all_weights` saves more."""
        model = backend.model
        layers = model.config.get_text_config().num_hidden_layers
        sizes = model.dtype.itemsize, layers, model.hidden_size, model.vocab_size
        return cls(*sizes, *measure_states(backend), _activation_bytes(backend, all_weights))

    def update_bytes(self, budget: int, longest: int, recomputes: bool, trained_parameters: int) -> int:
        """A micro-batch's activations, the states along the `longest` sequence with their fp32 gradients, and slack."""
        per_token = self.activation_bytes
        if recomputes:
            per_token = self.layers * self.hidden_size * self.itemsize + 2 * per_token // self.layers
        states = (longest + budget) * self.token_bytes * (1 + 4 // self.itemsize)
        states += 2 * math.ceil(longest / budget) * self.state_bytes
        # A pass casts the trained weights to the model's dtype, and makes gradients in that dtype and in fp32. Those of
        # the embeddings and the LM head are each there twice for a moment.
        copies = trained_parameters * (2 * self.itemsize + 4)
        copies += min(trained_parameters, self.vocab_size * self.hidden_size) * 8
        return int((budget * per_token + states) / ACTIVATION_SHARE) + copies

    def token_budget(self, free: int, longest: int, recomputes: bool, trained_parameters: int) -> int:
        """The largest that fits or, if none does, the one that takes least."""
        needs = {budget: self.update_bytes(budget, longest, recomputes, trained_parameters) for budget in BUDGETS}
        return max((x for x in BUDGETS if needs[x] <= free), default=min(BUDGETS, key=needs.__getitem__))

    def cache_bytes(self, free: int, budget: int) -> int:
        """It leaves room for a prefill pass, which holds about one layer's activations, or for sampling."""
        beside = max(budget * self.activation_bytes // self.layers, MAX_RUNNING * self.vocab_size * SAMPLING_BYTES)
        return max(free // 2, int(CACHE_SHARE * free) - beside)

    def least_cache_bytes(self, tokens: int) -> int:
        """For one sequence. Recurrent states take half of a cache, hence the doubling."""
        return 2 * (tokens * self.token_bytes + self.state_bytes)

    def samples_at_once(self, cache_bytes: int, prompt: int, reply: int, group_size: int) -> int:
        """How many samples the cache holds at their longest, in groups that share a prompt."""
        tokens, requests = cache_capacities(cache_bytes, self.token_bytes, self.state_bytes)[::2]
        groups, rest = divmod(tokens, prompt + group_size * reply)
        return min(requests, groups * group_size + max(0, rest - prompt) // reply)


def scratch_bytes(free: int) -> int:
    return min(MAX_SCRATCH_BYTES, int(SCRATCH_SHARE * free))


def _activation_bytes(backend: Backend, all_weights: bool) -> int:
    """Comparing two lengths leaves the weights out."""
    model = backend.model
    if all_weights:
        tensors = model.trial_weights.tensors or dict(model.module.named_parameters())
        weights = Weights("trial", 0, {name: x.detach().requires_grad_() for name, x in tensors.items()})
    else:
        weights = model.trial_adapter()

    def saved(length: int) -> int:
        storages = set()

        def count(x: Tensor) -> Tensor:
            storages.add(x.untyped_storage())
            return x.detach()

        with torch.enable_grad(), model.using(weights), torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
            backend.forward(backend.pack([np.zeros(length, np.int64)]), {})
        return sum(storage.nbytes() for storage in storages)

    recomputes, model.recomputes = model.recomputes, False
    try:
        return (saved(2 * TRIAL_LENGTH) - saved(TRIAL_LENGTH)) // TRIAL_LENGTH
    finally:
        model.recomputes = recomputes
