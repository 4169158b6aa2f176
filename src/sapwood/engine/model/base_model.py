"""`Model`: one copy of a base model, shared by any number of adapters and weight versions, one active at a time."""

import logging
import math
import threading
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.core.errors import InputError, SapwoodError
from sapwood.engine.model.base_parameters import BaseParameters
from sapwood.engine.model.checkpointing import checkpoint_layers
from sapwood.engine.model.device import choose_device, choose_dtype
from sapwood.engine.model.fingerprint import fingerprint
from sapwood.engine.model.linear import AdaptedLinear, Dense, adapt_linears
from sapwood.engine.model.lora_targets import LoraTargets, Routers
from sapwood.engine.model.pretrained import is_vision_language, load_pretrained, text_decoder
from sapwood.engine.model.probe import Probe
from sapwood.engine.model.quantization import (
    is_four_bit,
    refuse_untrainable,
    refusing_direct_reads,
    stored_quantization,
)
from sapwood.engine.model.shards import Shard
from sapwood.engine.model.text_class import TextClass
from sapwood.engine.model.vision.multimodal import Multimodal
from sapwood.engine.model.weights import BASE, Adapter, Weights
from sapwood.system.memory import bound_kernel_caches

log = logging.getLogger(__name__)

MIN_RETRIED_BUDGET = 32
DEFAULT_BUDGET, DEFAULT_CACHE_GB = 1536, 2.0
"""What `auto` means under a back end that doesn't size these from free memory."""


class Model(Multimodal):
    """A frozen `transformers` decoder. Dropout is always off, so the same tokens always get the same scores."""

    def __init__(
        self,
        name: str | Path,
        *,
        device: str = "auto",
        dtype: str = "auto",
        quantization: Literal["nf4"] | None = None,
        share_prefixes: bool = True,
        gradient_checkpointing: bool = False,
        token_budget: int | Literal["auto"] = "auto",
        kv_cache_gb: float | Literal["auto"] = "auto",
        max_seq_length: int | None = None,
        image_size: int | None = None,
        cuda_graphs: bool | Literal["auto"] = "auto",
        fast_paths: bool = True,
        target_device: torch.device | None = None,
    ) -> None:
        """`target_device` is given for a model that is to be sharded: it is where the shards will be."""
        from sapwood.engine.backends.selection import choose_backend  # not at the top: back ends import this module

        if any(x != "auto" and (isinstance(x, str) or x <= 0) for x in (token_budget, kv_cache_gb)):
            raise InputError("token_budget and kv_cache_gb must be above 0, or 'auto'")
        self._given_budget, self._halvings = None if token_budget == "auto" else token_budget, 0
        self.auto_budget = DEFAULT_BUDGET
        """The token budget, unless one was given. A back end may set it."""
        self.trained_parameters = 0
        """The most that any client trains."""
        self.is_cache_auto = kv_cache_gb == "auto"
        self.kv_cache_bytes = int((DEFAULT_CACHE_GB if kv_cache_gb == "auto" else kv_cache_gb) * 1e9)
        bound_kernel_caches()
        self.device = choose_device(device)
        self.dtype = choose_dtype(dtype, self.device)
        self.module, tokenizer = self._load(str(name), quantization)
        self.quantization = quantization or stored_quantization(self.module.config)
        """How the base weights are quantised, whether at load or in the checkpoint."""
        self.is_vision_language = is_vision_language(self.module.config)
        self.decoder = text_decoder(self.module)
        self._config = self.module.config.get_text_config()
        self._logit_scale = _logit_scale(self._config)
        self.text_class = TextClass.of(self.module)
        self.shapes = {key: tuple(x.shape) for key, x in self.module.named_parameters()}
        """Each parameter's, before any sharding."""

        self._adapters: dict[str, Adapter] = {}
        self.linears = adapt_linears(self.module, self._adapters)
        self.head = self.module.get_output_embeddings()
        with refusing_direct_reads(str(name), self.module):
            probe = Probe(self.module, self.decoder, tokenizer)
        if not isinstance(self.head, AdaptedLinear) or not probe.reproduces_logits(self.logits):
            raise InputError(f"{name} is not supported: its logits are not a linear head over its last hidden state")
        generation = getattr(self.module, "generation_config", None)
        super().__init__(str(name), tokenizer, self.module.config, generation, self.head.out_features, max_seq_length)
        self.hidden_size = self.head.in_features
        self.lora_targets = LoraTargets(self.module, self.linears, self._adapters, probe)
        if is_four_bit(self.quantization) and self.lora_targets.experts:
            log.warning("bitsandbytes quantises only linear layers, so the experts of %s keep their size.", name)
        self.base, self.probe = BaseParameters(self.module), probe
        self._lock = threading.RLock()
        self.weights = BASE
        """The active weights, set by `using`."""
        self._init_vision(image_size)

        self.recomputes = gradient_checkpointing
        graphs = None if cuda_graphs == "auto" else cuda_graphs
        self.backend = choose_backend(self, probe, target_device, share_prefixes, fast_paths, graphs)
        layers = [layer for layer in self.decoder.modules() if isinstance(layer, GradientCheckpointingLayer)]
        checkpoint_layers(layers, lambda: self.recomputes)
        if gradient_checkpointing and not layers:
            raise InputError(f"{type(self.module).__name__} doesn't support gradient checkpointing")

    def _load(self, name: str, quantization: str | None) -> tuple[Any, Any]:
        """The module and its tokenizer. A subclass may read a checkpoint that `transformers` can't."""
        return load_pretrained(name, self.device, self.dtype, quantization)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint({name: self._first_values(name) for name in self.shapes}, self.text_class)

    def _first_values(self, name: str) -> Tensor:
        return self.base.first_values[name]

    def read(self, name: str, shard: Shard) -> Tensor:
        """A copy of a part of a base parameter, for a parallel plan that has yet to replace it."""
        return shard.of(self.base.tensors[name].detach()).clone(memory_format=torch.contiguous_format)

    @property
    def trial_weights(self) -> Weights:
        return self.base.successor or BASE

    def in_trial(self) -> AbstractContextManager[None]:
        """The context of a pass that measures or checks the model, for which any valid weights will do."""
        return self.using(self.trial_weights)

    def move_to(self, device: torch.device) -> None:
        if self.base.successor:
            self.base.release(self.base.successor, device)  # or each would take its full size there
        self.module.to(device)

    @property
    def token_budget(self) -> int:
        return (self._given_budget or self.auto_budget) >> self._halvings or 1

    @token_budget.setter
    def token_budget(self, budget: int) -> None:
        self._given_budget, self._halvings = budget, 0

    @property
    def trains_all_weights(self) -> bool:
        return not self.quantization and self.trained_parameters == self._parameter_count

    @cached_property
    def _parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def log_backend(self) -> None:
        log.info("%s runs on the %s back end: %s.", self.name, self.backend.name, self.backend.reason)

    def logits(self, hidden: Tensor, tokens: Tensor | None = None) -> Tensor:
        """hidden [rows, hidden] to fp32 logits [rows, vocabulary], or to those of `tokens` alone."""
        logits = self.head(hidden.to(self.dtype), tokens).float()
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    @property
    def frozen_head(self) -> tuple[Tensor, float] | None:
        """The LM head's weight [vocabulary, hidden] and logit scale, if it is frozen and has no LoRA or softcap."""
        head = self.head
        is_linear = isinstance(head.op, Dense) and not getattr(self._config, "final_logit_softcapping", None)
        return (head.weight, self._logit_scale) if is_linear and not (head.lora or head.weight.requires_grad) else None

    def lora_layers(
        self, attention: bool, mlp: bool, head: bool, experts: bool = False, routers: Routers = "linear"
    ) -> tuple[str, ...]:
        """Names of the layers to adapt. By default they are all linear modules."""
        return self.lora_targets.select(attention, mlp, head, experts, routers)

    def trainable_weights(self, rank: int, alpha: float, layers: tuple[str, ...], seed: int) -> Weights:
        """New fp32 weights that start equal to the base model: an adapter, or at rank 0 a copy of every parameter."""
        name = uuid.uuid4().hex
        if self.quantization and not (rank and self.lora_layers(True, True, False)):
            refuse_untrainable(self.name, self.quantization, self.module)
        if rank == 0:
            self.trained_parameters = self.module.num_parameters()
            copies = {key: x.detach().to(torch.float32, copy=True) for key, x in self.module.named_parameters()}
            return Weights(name, 0, {key: x.requires_grad_() for key, x in copies.items()})
        if not layers:
            raise InputError(f"{self.name} has no linear layers to adapt in the chosen parts. Set lora_rank to 0.")
        lora = self.lora_targets.lora(rank, alpha, layers)
        tensors = self.lora_targets.new_tensors(lora, seed)
        self.trained_parameters = max(self.trained_parameters, sum(x.numel() for x in tensors.values()))
        return Weights(name, 0, {key: x.to(self.device).requires_grad_() for key, x in tensors.items()}, lora)

    def trial_adapter(self) -> Weights:
        """The smallest adapter on every layer of the blocks, for measuring and checking a back end."""
        return self.trainable_weights(1, 1.0, self.lora_layers(True, True, False, bool(self.lora_targets.experts)), 0)

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Activates `weights` for this context. Run backward inside it too, since backward may recompute layers."""
        if self.base.successor and weights is BASE:
            raise SapwoodError(f"the base weights of {self.name} were freed, as all weights train with no KL term")
        with self._lock:
            previous = self.weights
            try:
                self._activate(weights.cast(self.dtype))
                yield
            finally:
                self._activate(previous)

    def _activate(self, weights: Weights) -> None:
        if not self.weights.lora:
            self.base.restore(self.weights.tensors)
        self.weights = weights
        self._adapters.clear()
        self._adapters.update(weights.adapters)
        if not weights.lora:
            self.base.replace(weights.tensors)

    @contextmanager
    def checkpointing_if_long(self, length: int) -> Iterator[None]:
        """Turns on gradient checkpointing for a pass far over the token budget: an unshared sequence can't be cut."""
        with self._lock:
            was, self.recomputes = self.recomputes, self.recomputes or length > 2 * self.token_budget
            try:
                yield
            finally:
                self.recomputes = was

    def halve_budget(self) -> bool:
        """Halves the token budget after an out-of-memory error. Returns whether a retry is worthwhile."""
        if self.token_budget < 2 * MIN_RETRIED_BUDGET:
            self._halvings = 0  # the budget was not the cause, and other callers share it
            return False
        self._halvings += 1
        log.warning("The device ran out of memory. Trying again with model.token_budget=%d.", self.token_budget)
        return True


def _logit_scale(config: Any) -> float:
    factors = (getattr(config, name, None) or 1 for name in ("logit_scale", "lm_head_multiplier"))
    return math.prod(factors) / (getattr(config, "logits_scaling", None) or 1)
