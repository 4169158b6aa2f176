"""`PiNetwork`: runs the layers of transformers' π0 or π0.5, the prompt once and the action expert at each step."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from sapwood.control.policies.pi.lerobot_config import LeRobotConfig
from sapwood.control.policies.pi.prefix_cache import KeyValueLayer, PrefixCache, for_rows, use_prefix_attention
from sapwood.control.policies.pi.prompts import Prompts
from sapwood.control.policies.pi.weight_file import WeightFile
from sapwood.engine.model.device import SDPA_KERNELS


class Prefix(NamedTuple):
    """What the expert and the critic need from a batch's observations, whatever the denoising step."""

    cache: PrefixCache
    mask: Tensor
    rotation: tuple[Tensor, Tensor]
    state: Tensor
    """[rows, max_state_dim], which only π0 reads."""
    summary: Tensor
    """[rows, VLM width]: the mean of the prompt's normalised hidden states, without gradients."""


class PiNetwork(nn.Module):
    """Its parameters have the names that they have in transformers' model."""

    def __init__(self, whole: Any, config: LeRobotConfig, has_cameras: bool) -> None:
        super().__init__()
        self.model, self.embed_action_time = whole.model, whole.embed_action_time
        self.action_out_proj = whole.action_out_proj
        self._config, self.dtype = config, torch.float32
        vlm, expert = self.model.vlm, self.model.dit
        for layer in (vlm.language_model.layers[0], expert.layers[0]):
            use_prefix_attention(layer.self_attn.config)
        vlm.language_model.layers[-1], vlm.language_model.norm = KeyValueLayer(vlm.language_model.layers[-1]), None
        if not has_cameras:
            vlm.vision_tower = vlm.multi_modal_projector = None
        self._time_index: Tensor | None = None
        for name, module in expert.named_modules():
            if name.endswith("norm.dense"):
                module.register_forward_hook(self._modulation_of_rows)

    def load(self, weights: WeightFile, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.read_parameters(weights, device, dtype)
        self._compute_buffers(device)

    def read_parameters(self, weights: WeightFile, device: torch.device, frozen_dtype: torch.dtype | None) -> None:
        """Trained layers, and the projections of actions and time, are float32. With no dtype, the rest stay empty."""
        with weights.open() as file:
            for name, empty in list(self.named_parameters()):
                if dtype := frozen_dtype if name.startswith("model.") and not empty.requires_grad else torch.float32:
                    tensor = file.get_tensor(weights.names[name]).to(device, dtype, copy=True)
                    owner, _, leaf = name.rpartition(".")
                    setattr(self.get_submodule(owner), leaf, nn.Parameter(tensor, empty.requires_grad))

    def _compute_buffers(self, device: torch.device) -> None:
        """A model built on the meta device has no values for those that aren't saved."""
        vlm, expert, config = self.model.vlm, self.model.dit, self._config
        for stack in (vlm.language_model, expert):
            stack.rotary_emb = type(stack.rotary_emb)(stack.config).to(device)
        tokens = vlm.language_model.embed_tokens
        tokens.embed_scale = torch.tensor(tokens.embedding_dim**0.5, device=device)
        if vlm.vision_tower is not None:
            patches = vlm.vision_tower.embeddings
            patches.position_ids = torch.arange(patches.num_positions, device=device)[None]
        # In float64, as in LeRobot: the angles reach 1,570 radians, where float32 is off by 1e-4.
        exponents = torch.linspace(0, 1, expert.config.hidden_size // 2, dtype=torch.float64)
        frequencies = math.tau / (config.min_period * (config.max_period / config.min_period) ** exponents)
        precision = torch.float32 if device.type == "mps" else torch.float64
        self.embed_action_time.sinusoid_embeds.sinusoid_freq = frequencies.to(device, precision)

    @contextmanager
    def _computing(self, device: torch.device, has_float32_weights: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if device.type == "cuda":
                stack.enter_context(sdpa_kernel(SDPA_KERNELS))
            if has_float32_weights and self.dtype != torch.float32:
                stack.enter_context(torch.autocast(device.type, self.dtype))
            yield

    def _mask(self, is_visible: Tensor) -> Tensor:
        return torch.zeros_like(is_visible, dtype=self.dtype).masked_fill_(~is_visible, -math.inf)

    def encode(self, prompts: Prompts, state: Tensor, horizon: int) -> Prefix:
        """`state` [rows, numbers] is normalised. The expert will denoise `horizon` actions."""
        vlm, cache, device = self.model.vlm, PrefixCache(), state.device
        text, embedding = vlm.language_model, vlm.language_model.embed_tokens.weight
        with self._computing(device, embedding.requires_grad):
            hidden = text.embed_tokens(prompts.tokens)
            if prompts.pixels is not None:
                patches = vlm.get_image_features(prompts.pixels.flatten(0, 1).to(embedding.dtype)).pooler_output
                hidden = torch.cat([patches.reshape(len(hidden), -1, hidden.shape[2]).to(hidden.dtype), hidden], dim=1)
            lengths = prompts.lengths + (hidden.shape[1] - prompts.tokens.shape[1])
            positions = torch.arange(hidden.shape[1], device=device)[None]
            is_token = positions < lengths[:, None]
            mask, rotation = self._mask(is_token[:, None, None]), text.rotary_emb(hidden, positions)
            *layers, last = text.layers
            for layer in layers:
                hidden = layer(hidden, attention_mask=mask, position_embeddings=rotation, prefix=cache)
            cache.layers.append(last(hidden, rotation))
        cache.complete(prompts.of_rows)
        normalised = nn.functional.rms_norm(hidden.detach().float(), hidden.shape[2:], eps=1e-6)
        summary = for_rows((normalised * is_token[..., None]).sum(1) / lengths[:, None], prompts.of_rows)
        length = horizon + (self._config.type == "pi0")
        suffix = lengths[:, None] + torch.arange(length, device=device)
        cos, sin = (for_rows(part, prompts.of_rows) for part in self.model.dit.rotary_emb(summary, suffix))
        if self._config.type == "pi0":
            state = nn.functional.pad(state, (0, self._config.max_state_dim - state.shape[1]))
        return Prefix(cache, for_rows(self._expert_mask(mask, length), prompts.of_rows), (cos, sin), state, summary)

    def _expert_mask(self, of_prompt: Tensor, length: int) -> Tensor:
        """Actions see everything. π0's state, the first of its `length` tokens, doesn't see the actions."""
        mask = nn.functional.pad(of_prompt, (length, 0))
        if self._config.type == "pi0":
            mask = mask.repeat(1, 1, self.model.dit.config.num_attention_heads * length, 1)
            mask[:, :, ::length, 1:length] = -math.inf
        return mask

    def _modulation_of_rows(self, module: nn.Module, inputs: object, of_times: Tensor) -> Tensor:
        """π0.5's norms are modulated once for each time, so that those matmuls round alike in every batch."""
        return of_times if self._time_index is None else of_times.index_select(0, self._time_index)

    def velocity(self, prefix: Prefix, points: Tensor, times: Tensor, time_index: Tensor | None = None) -> Tensor:
        """`points` are [rows, horizon, max_action_dim]. Row i is at `times[time_index[i]]`, or else `times[i]`."""
        expert, self._time_index = self.model.dit, time_index
        if self._config.type == "pi0":
            timing = []
            hidden = self.embed_action_time(prefix.state, points, times if time_index is None else times[time_index])
        else:
            hidden, *timing = self.embed_action_time(points, times)
        with self._computing(points.device, has_float32_weights=True):
            for layer in expert.layers:
                hidden = layer(
                    hidden,
                    *timing,
                    attention_mask=prefix.mask,
                    position_embeddings=prefix.rotation,
                    prefix=prefix.cache,
                )
            hidden = expert.norm(hidden, *timing)[0] if timing else expert.norm(hidden[:, 1:])
        return self.action_out_proj(hidden.float())
