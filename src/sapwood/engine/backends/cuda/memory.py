"""Sizes the token budget, the KV cache and the chunks of logits from the memory that is free when each is needed."""

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.backends.generic.tree_decoder import measure_states
from sapwood.engine.backends.interface import Backend

ACTIVATION_SHARE = 0.75
"""The rest is for logits, gathered keys, gradients and the allocator's gaps."""
CACHE_SHARE = 0.92
LOGITS_SHARE = 1 / 64
MAX_CHUNK_LOGITS = 2**28
BUDGET_STEP, MAX_BUDGET = 256, 2**15
"""A larger micro-batch is no faster."""
TRIAL_LENGTH = 64
KEPT_CACHE_SHARE = 0.05
"""A KV cache within this share of the free memory is kept through the update, and so are its CUDA graphs."""


def free_bytes(device: torch.device) -> int:
    """What the driver has free, and what torch holds without using it."""
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    held = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    return torch.cuda.mem_get_info(device)[0] + held


def activation_bytes(backend: Backend) -> int:
    """How much a training pass saves for backward, per token. Comparing two lengths leaves the weights out."""
    model = backend.model
    adapter = model.trainable_weights(1, 1.0, model.lora_layers(True, True, False), 0)

    def saved(length: int) -> int:
        storages = {}

        def count(x: Tensor) -> Tensor:
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
            return x.detach()

        with torch.enable_grad(), model.using(adapter), torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
            backend.forward(backend.pack([np.zeros(length, np.int64)]), {})
        return sum(storage.nbytes() for storage in storages.values())

    return (saved(2 * TRIAL_LENGTH) - saved(TRIAL_LENGTH)) // TRIAL_LENGTH


class MemoryPlan:
    def __init__(self, backend: Backend) -> None:
        self._model = model = backend.model
        layers, self._per_token = model.module.config.get_text_config().num_hidden_layers, activation_bytes(backend)
        self._path_bytes = measure_states(backend)[0] * (1 + 4 // model.dtype.itemsize)  # with fp32 gradients
        self._per_layer = self._per_token // layers
        if model.recomputes:
            self._per_token = layers * model.hidden_size * model.dtype.itemsize + 2 * self._per_layer

    def token_budget(self, longest: int) -> int:
        """What fits beside the states along the `longest` sequence, if that has to be cut."""
        model = self._model
        # A pass that trains all weights makes a copy in the model's dtype, and gradients in that dtype and in fp32.
        copies = model.trained_in_full * (2 * model.dtype.itemsize + 4)
        room = int(ACTIVATION_SHARE * (free_bytes(model.device) - copies))
        fitting = (room - longest * self._path_bytes) // (self._per_token + self._path_bytes)
        return min(MAX_BUDGET, max(1, fitting // BUDGET_STEP) * BUDGET_STEP)

    def chunk_logits(self) -> int:
        return min(MAX_CHUNK_LOGITS, int(LOGITS_SHARE * free_bytes(self._model.device)) // 4)

    def cache_bytes(self, held: int) -> int:
        """`held` is what the cache has already. A prefill pass needs about one layer's activations beside it."""
        free = free_bytes(self._model.device) + held
        return max(free // 2, int(CACHE_SHARE * free) - self._model.token_budget * self._per_layer)

    def is_small(self, cache_bytes: int) -> bool:
        return cache_bytes <= KEPT_CACHE_SHARE * free_bytes(self._model.device)
