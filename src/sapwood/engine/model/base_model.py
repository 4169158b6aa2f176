"""One copy of a base model, over which any number of adapters and weight versions take turns."""

import hashlib
import logging
import math
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from sapwood.core.errors import InputError
from sapwood.core.images import FIRST_IMAGE_ID, ImageToken
from sapwood.core.records import Ints
from sapwood.engine.model.device import choose_device, choose_dtype
from sapwood.engine.model.image_tokenizer import ImageTokenizer
from sapwood.engine.model.linear import AdaptedLinear
from sapwood.engine.model.pretrained import is_vision_language, load_pretrained, load_processor
from sapwood.engine.model.probe import Probe
from sapwood.engine.model.vision import Vision
from sapwood.engine.model.vocabulary import Vocabulary
from sapwood.engine.model.weights import Lora, Weights, lora_names

log = logging.getLogger(__name__)

MIN_RETRIED_BUDGET = 32


class Model(Vocabulary):
    """A frozen `transformers` decoder. Dropout is always off, so the same tokens always get the same scores."""

    def __init__(
        self,
        name: str | Path,
        *,
        device: str = "auto",
        dtype: str = "auto",
        share_prefixes: bool = True,
        gradient_checkpointing: bool = False,
        token_budget: int = 1536,
        kv_cache_gb: float = 2.0,
        max_seq_length: int | None = None,
        image_size: int | None = None,
        cuda_graphs: bool = False,
        _may_tune: bool = True,
    ) -> None:
        if token_budget < 1 or kv_cache_gb <= 0:
            raise InputError("token_budget and kv_cache_gb must be above 0")
        self.token_budget = self._given_budget = token_budget
        self.kv_cache_bytes = int(kv_cache_gb * 1e9)
        self.device = choose_device(device)
        self.dtype = choose_dtype(dtype, self.device)
        self.module, tokenizer = load_pretrained(str(name), self.device, self.dtype)
        inner = (child for child in self.module.children() if isinstance(child, PreTrainedModel))
        self.is_vision_language = is_vision_language(self.module.config)
        self.decoder = self.module.get_decoder() if self.is_vision_language else next(inner, self.module.base_model)
        self._config = self.module.config.get_text_config()
        self._logit_scale = _logit_scale(self._config)
        self.fingerprint = _fingerprint(self.module)

        self._linears = _adapt_linears(self.module)
        self._head = self.module.get_output_embeddings()
        probe = Probe(self.module, self.decoder, tokenizer)
        if not isinstance(self._head, AdaptedLinear) or not probe.reproduces_logits(self.logits):
            raise InputError(f"{name} is not supported: its logits are not a linear head over its last hidden state")
        generation = getattr(self.module, "generation_config", None)
        super().__init__(str(name), tokenizer, self.module.config, generation, self._head.out_features, max_seq_length)
        self.hidden_size = self._head.in_features
        self._lora_layers = probe.called_layers(self._linears)
        self._owners = _parameter_owners(self.module)
        self._lock = threading.RLock()
        self._open_eyes(image_size)

        obstacle = probe.enable_tree_attention() if share_prefixes else None
        if obstacle:
            log.warning("%s runs without prefix sharing, which is correct but slower: %s.", name, obstacle)
        self.shares_prefixes = share_prefixes and not obstacle
        may_tune = _may_tune and (self.device.type == "cpu" or cuda_graphs)
        self.is_tuned = self.shares_prefixes and may_tune and probe.enable_tuned_pass()
        self.cuda_graphs = cuda_graphs
        if cuda_graphs and not (self.is_tuned and self.decoder.rotary_emb.rope_type not in ("dynamic", "longrope")):
            raise InputError(
                "cuda_graphs needs share_prefixes, and a Llama, Mistral or Qwen model with no sliding window and no "
                "RoPE that changes with the length"
            )
        self.recomputes = gradient_checkpointing
        if not recompute_layers(self.decoder, lambda: self.recomputes) and gradient_checkpointing:
            raise InputError(f"{type(self.module).__name__} doesn't support gradient checkpointing")

    def _open_eyes(self, size: int | None) -> None:
        self._why_blind = "it is not a vision-language model"
        if hasattr(self.module.config, "vision_config"):
            self._why_blind = "it also loads as a plain language model, and is taken as that"
        if self.is_vision_language:
            images = ImageTokenizer(processor := load_processor(self.name), self.module.config, size)
            self.tokenizer.chat_template = getattr(processor, "chat_template", None) or self.tokenizer.chat_template
            self.vision = Vision(self.module, images)
            self._why_blind = self.vision.obstacle(self.decoder) or ""
            self._images = None if self._why_blind else images
        if size and self._why_blind:
            raise InputError(f"image_size would be ignored. {self.name} can't be given images: {self._why_blind}")

    def inputs(self, tokens: Ints, images: Mapping[int, ImageToken]) -> dict[str, Tensor]:
        """tokens [rows, length], as the decoder takes them."""
        if images and tokens.max() >= FIRST_IMAGE_ID:
            return {"inputs_embeds": self.vision.embed(tokens, images)}
        return {"input_ids": torch.from_numpy(tokens).to(self.device)}

    def logits(self, hidden: Tensor, tokens: Tensor | None = None) -> Tensor:
        """hidden [rows, hidden] to fp32 logits [rows, vocabulary], or to those of `tokens` alone."""
        logits = self._head(hidden.to(self.dtype), tokens).float()
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    @property
    def frozen_head(self) -> tuple[Tensor, float] | None:
        """A matrix [vocabulary, hidden] and its scale, if the logits are now linear in it and it needs no gradient."""
        head = self._head
        if head.lora or head.weight.requires_grad or getattr(self._config, "final_logit_softcapping", None):
            return None
        return head.weight, self._logit_scale

    def lora_layers(self, attention: bool, mlp: bool, head: bool) -> tuple[str, ...]:
        """Inside a block, whatever is not named like attention counts as its MLP."""
        inner = (key for key in self._lora_layers if (attention if re.search("attn|attention", key, re.I) else mlp))
        return *inner, *(key for key, layer in self._linears.items() if head and layer is self._head)

    def trainable_weights(self, rank: int, alpha: float, layers: tuple[str, ...], seed: int) -> Weights:
        """New fp32 weights that leave the model as it is: an adapter, or at rank 0 a copy of every parameter."""
        name = uuid.uuid4().hex
        if rank == 0:
            copies = {key: x.detach().to(torch.float32, copy=True) for key, x in self.module.named_parameters()}
            return Weights(name, 0, {key: x.requires_grad_() for key, x in copies.items()})
        if not layers:
            raise InputError(f"{self.name} has no linear layers to adapt in the chosen parts. Set lora_rank to 0.")
        generator = torch.Generator().manual_seed(seed)
        tensors = {}
        for key in layers:
            layer, (down, up) = self._linears[key], lora_names(key)
            bound = 1 / math.sqrt(layer.in_features)  # as in PEFT
            tensors[down] = torch.empty(rank, layer.in_features).uniform_(-bound, bound, generator=generator)
            tensors[up] = torch.zeros(layer.out_features, rank)
        lora = Lora(rank, alpha, layers, self._linears[layers[0]].transposed)
        return Weights(name, 0, {key: x.to(self.device).requires_grad_() for key, x in tensors.items()}, lora)

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Inside, the model computes with `weights`. Backward belongs inside too, since it may recompute layers."""
        tensors = {key: x.to(self.dtype) for key, x in weights.tensors.items()}
        with self._lock:
            try:
                if weights.lora:
                    for key in weights.lora.layers:
                        down, up = lora_names(key)
                        self._linears[key].lora = tensors[down], tensors[up], weights.lora.alpha / weights.lora.rank
                else:
                    self._set_parameters(tensors)
                yield
            finally:
                if weights.lora:
                    for key in weights.lora.layers:
                        self._linears[key].lora = None
                else:
                    self._set_parameters({key: self._owners[key][0] for key in tensors})

    @contextmanager
    def fitting(self, length: int) -> Iterator[None]:
        """A sequence can't be cut to the token budget, so one far over it has its layers recomputed in backward."""
        with self._lock:
            was, self.recomputes = self.recomputes, self.recomputes or length > 2 * self.token_budget
            try:
                yield
            finally:
                self.recomputes = was

    def halve_budget(self) -> bool:
        """After the device has run out of memory. Returns whether another try is worth making."""
        if self.token_budget < 2 * MIN_RETRIED_BUDGET:
            self.token_budget = self._given_budget  # the budget was not the cause, and other callers share it
            return False
        self.token_budget //= 2
        log.warning("The device ran out of memory. Trying again with model.token_budget=%d.", self.token_budget)
        return True

    def forget_parameters(self) -> None:
        """For when something else has replaced them. Only adapters can be put in place afterwards."""
        self._owners = {}

    def _set_parameters(self, tensors: dict[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            base, places = self._owners[key]
            for module, attribute in places:
                module._parameters[attribute] = tensor.to(base.dtype)  # type: ignore[assignment]


def _logit_scale(config: Any) -> float:
    factors = (getattr(config, name, None) or 1 for name in ("logit_scale", "lm_head_multiplier"))
    return math.prod(factors) / (getattr(config, "logits_scaling", None) or 1)


def _fingerprint(module: nn.Module) -> str:
    """Tells base models apart by the start of each parameter, rounded so that the dtype in use doesn't matter."""
    starts = torch.cat([x.flatten()[:64].bfloat16() for _, x in sorted(module.named_parameters())])
    return hashlib.sha256(starts.float().cpu().numpy().tobytes()).hexdigest()


def _adapt_linears(module: nn.Module) -> dict[str, AdaptedLinear]:
    adapted = {}
    for name, layer in list(module.named_modules()):
        if type(layer) in (nn.Linear, Conv1D):
            adapted[name] = AdaptedLinear(layer, transposed=isinstance(layer, Conv1D))
            module.set_submodule(name, adapted[name])
    return adapted


def _parameter_owners(module: nn.Module) -> dict[str, tuple[Tensor, list[tuple[nn.Module, str]]]]:
    """Each base parameter, and every place that holds it: a tied embedding has two."""
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for owner in module.modules():
        for attribute, parameter in owner.named_parameters(recurse=False):
            places.setdefault(id(parameter), []).append((owner, attribute))
    return {name: (parameter, places[id(parameter)]) for name, parameter in module.named_parameters()}


def recompute_layers(module: nn.Module, when: Callable[[], bool]) -> bool:
    """Returns whether it has such layers. `transformers`' own switch needs training mode, which turns dropout on."""

    def recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and when()):
            return forward(*args, **kwargs)
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)

    layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(recomputed, layer.forward)
    return bool(layers)
