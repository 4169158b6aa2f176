"""`TrainingClient`: forward, backward and optimizer steps on one adapter, or on all of a model's weights."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from sapwood.algorithms.losses import TokenLoss
from sapwood.core.errors import GradientError, InputError
from sapwood.core.records import AdamParams, derive_seed
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.merging import write_merged
from sapwood.engine.model.shards import Shard
from sapwood.engine.model.weights import BASE, Weights
from sapwood.engine.parallel.plan import ParallelPlan
from sapwood.engine.sampler.sampling_client import SamplingClient
from sapwood.engine.scoring.datum import Datum
from sapwood.engine.scoring.value_head import new_value_head
from sapwood.engine.trainer.passes import BatchLoss, ForwardOutput, Passes
from sapwood.engine.trainer.saved_weights import SavedWeights, read_checkpoint, read_start, write_checkpoint
from sapwood.system.progress import note_progress


class TrainingClient:
    """Losses are sums, and gradients accumulate until `optim_step`. Clients made from one `Model` share its weights."""

    def __init__(
        self,
        model: Model | str | Path,
        *,
        lora_rank: int = 16,
        lora_alpha: float = 32.0,
        lora_attention: bool = True,
        lora_mlp: bool = True,
        lora_head: bool = False,
        lora_experts: bool = True,
        lora_routers: bool | Literal["linear"] = False,
        value_head: bool = False,
        seed: int = 0,
        plan: ParallelPlan | None = None,
        keeps_reference: bool = True,
    ) -> None:
        """Without `keeps_reference`, full weights take the place of the model's own, which nothing may use again."""
        if lora_rank < 0:
            raise InputError(f"lora_rank must be 0 or more, not {lora_rank}")
        self.model = model if isinstance(model, Model) else Model(model)
        self._plan = plan or ParallelPlan()
        parts = lora_attention, lora_mlp, lora_head, lora_experts, lora_routers
        self._seed, layers = derive_seed(seed, "lora"), self.model.lora_layers(*parts) if lora_rank else ()
        adapter = self.model.trainable_weights(lora_rank, lora_alpha, layers, self._seed) if lora_rank else None
        self._weights = self._plan.apply(self.model, adapter)
        self._reference, self._keeps_reference = BASE, keeps_reference or bool(adapter)
        if not self._keeps_reference:
            self.model.base.release(self._weights, self.model.device)
        elif self._plan.is_sharded and not adapter:
            self._reference = self._weights.frozen(self.model.dtype)
        self._value_head = new_value_head(self.model.hidden_size, self.model.device) if value_head else {}
        self._optimizer = self._new_optimizer()
        self._saves_text_names = False
        """An adapter that was saved under the names of the model's text class keeps them."""

    def _new_optimizer(self) -> torch.optim.AdamW:
        return torch.optim.AdamW(self.parameters.values(), fused=self.model.device.type != "mps")

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        """The fp32 tensors being trained, by their names in PEFT or `transformers`."""
        return {**self._weights.tensors, **self._value_head}

    @property
    def version(self) -> int:
        """How many optimizer steps these weights have taken."""
        return self._weights.version

    def forward(
        self,
        data: Sequence[Datum],
        loss_fn: str | TokenLoss | None = None,
        loss_fn_config: Mapping[str, float] | None = None,
        *,
        reference: bool = False,
        entropy: bool = False,
    ) -> ForwardOutput:
        """Log-probs, and a loss if one is named, with no gradient. `reference` scores with the starting model."""
        if reference and not self._keeps_reference:
            raise InputError("this client keeps no reference model")
        batch_loss = None if loss_fn is None else BatchLoss(loss_fn, loss_fn_config, data)
        with torch.no_grad():
            return self._run(self._reference if reference else self._weights, data, batch_loss, entropy)

    def forward_backward(
        self,
        data: Sequence[Datum],
        loss_fn: str | TokenLoss,
        loss_fn_config: Mapping[str, float] | None = None,
        *,
        entropy: bool = False,
    ) -> ForwardOutput:
        """Accumulates the gradient of a registered loss, or of a function from a `TokenBatch` to per-token losses."""
        try:
            with torch.enable_grad():
                return self._run(self._weights, data, BatchLoss(loss_fn, loss_fn_config, data), entropy)
        except InputError:  # raised before any gradient is accumulated
            raise
        except Exception as error:
            self._optimizer.zero_grad()
            error.add_note("The pending gradient was dropped, since only a part of this batch's may have been added.")
            raise

    def forward_backward_custom(
        self, data: Sequence[Datum], loss_fn: Callable[[Sequence[Datum], list[Tensor]], Tensor]
    ) -> ForwardOutput:
        """Accumulates the gradient of any scalar function of the batch's log-probs. It costs a second forward."""
        first = self.forward(data)
        logprobs = [values.clone().requires_grad_() for values in first.logprobs]
        with torch.enable_grad():
            loss = loss_fn(data, logprobs)
        gradients = torch.autograd.grad(loss, logprobs, materialize_grads=True)
        weighted = [replace(x, weights=(-own).tolist(), loss_scale=1) for x, own in zip(data, gradients, strict=True)]
        second = self.forward_backward(weighted, "cross_entropy")
        computed = first.tokens_computed + second.tokens_computed
        return ForwardOutput(first.logprobs, loss.item(), computed, tokens_recomputed=second.tokens_recomputed)

    def _run(
        self, weights: Weights, data: Sequence[Datum], batch_loss: BatchLoss | None, entropy: bool
    ) -> ForwardOutput:
        value_head = self._value_head if weights is self._weights else None
        passes = Passes(self._plan, weights, batch_loss, entropy, value_head)
        return passes.run(data, list(self.parameters.values()))

    def optim_step(self, adam_params: AdamParams) -> float:
        """Applies and clears the gradient. Returns its norm before clipping."""
        if (norm := self._plan.reduce_gradients(self.parameters)) is None:
            return 0.0
        if not norm.isfinite():
            self._optimizer.zero_grad()
            raise GradientError("the gradient is NaN or infinite. It was dropped, and the weights are unchanged.")
        if adam_params.grad_clip_norm:
            torch.nn.utils.clip_grads_with_norm_(self.parameters.values(), adam_params.grad_clip_norm, norm)
        self._optimizer.param_groups[0].update(
            lr=adam_params.learning_rate,
            betas=(adam_params.beta1, adam_params.beta2),
            eps=adam_params.eps,
            weight_decay=adam_params.weight_decay,
        )
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._weights = replace(self._weights, version=self.version + 1)
        return norm.item()

    def save_weights_and_get_sampling_client(self) -> SamplingClient:
        """A sampler on a frozen copy of the weights. Later optimizer steps don't affect it."""
        return SamplingClient(self.model, weights=self.frozen_weights())

    def sampler_for_next_update(self, max_bytes: int) -> SamplingClient:
        """A sampler whose activations the next update may reuse. Nothing else may change the parameters meanwhile."""
        self.model.backend.expect_update(self._weights, max_bytes)
        return self.save_weights_and_get_sampling_client()

    def frozen_weights(self) -> Weights:
        """Of sharded full weights, only the shards that this rank answers for."""
        plan, weights = self._plan, self._weights
        if weights.lora or not plan.is_sharded:
            return plan.gathered(weights.frozen(self.model.dtype))
        own = {name: weights.tensors[name] for name in plan.owned(weights.tensors)}
        shards = {name: plan.shards.get(name) or Shard.all_of(x.shape) for name, x in own.items()}
        return replace(weights, tensors=own, shards=shards).frozen(self.model.dtype)

    def move_to(self, device: torch.device) -> None:
        """Moves the model and all its training state to `device`, and frees their memory on the old one."""
        self.model.backend.before_moving()
        self._plan.move_model(device)
        moments = (x for state in self._optimizer.state.values() for x in state.values())
        for tensor in (*self.parameters.values(), *self._reference.tensors.values(), *moments):
            tensor.data = tensor.data.to(device)
        torch.cuda.empty_cache()

    def save_state(self, folder: str | Path, *, optimizer: bool = True) -> None:
        """Writes the weights and the optimizer's state, but no pending gradient."""
        kept = self._optimizer.state if optimizer else {}
        adam = {name: dict(kept[x]) for name, x in self.parameters.items() if x in kept}
        value_head = {name: x.detach() for name, x in self._value_head.items()}
        write_checkpoint(Path(folder), self._plan, self._weights, adam, value_head, self._saves_text_names)

    def save_merged(self, folder: str | Path, *, keep_dtype: bool = False) -> None:
        """Writes a plain `transformers` model that computes what these weights do, in fp32 or its own dtype."""
        quantization = "nf4" if self.model.quantization == "nf4" else None
        write_merged(self.model.name, quantization, self._weights, Path(folder), keep_dtype)

    def load_state(self, folder: str | Path) -> None:
        """Restores what `save_state` wrote, in place, and drops any pending gradient."""
        saved = read_checkpoint(Path(folder), self.model, self._weights)
        self._restore(saved)
        self._saves_text_names = saved.has_text_names

    def start_from(self, folder: str | Path) -> None:
        """Loads saved weights or a PEFT adapter as the initial policy and the reference, with a fresh optimizer."""
        self._restore(read_start(Path(folder), self.model, self._weights, self._seed))
        if self._keeps_reference:
            self._reference = BASE  # frees the old one first
            self._reference = self._weights.frozen(self.model.dtype)

    def _restore(self, saved: SavedWeights) -> None:
        """Loads the weights and optimizer state. A value head that was not saved is reset to 0."""
        shards, state = self._plan.shards, saved.state
        self._optimizer.zero_grad()
        self._optimizer.state.clear()
        if saved.lora and saved.lora != self._weights.lora:  # it differs only in optional layers, which no plan shards
            own, names = self._weights.tensors, self.model.lora_targets.tensor_shapes(saved.lora)
            new = {name: saved.tensors[name].to(self.model.device, torch.float32) for name in names if name not in own}
            tensors = {name: (own if name in own else new)[name].requires_grad_() for name in names}
            self.model.trained_parameters = max(self.model.trained_parameters, sum(map(torch.numel, tensors.values())))
            self._weights = replace(self._weights, tensors=tensors, lora=saved.lora)
            self._optimizer = self._new_optimizer()
        for name, parameter in self.parameters.items():
            if name in saved.tensors:
                parameter.detach().copy_(saved.tensors.read(name, shards.get(name)))
            elif name in self._value_head:
                parameter.detach().copy_(state.value_head.get(name, torch.zeros(())))
            if name in state.steps:
                adam = {key: own.read(name, shards.get(name)) for key, own in state.moments.items()}
                adam = {"step": torch.tensor(state.steps[name]), **adam}
                self._optimizer.state[parameter] = {key: x.to(parameter) for key, x in adam.items()}
            note_progress()
        # This version number may have been used before, so a new name prevents stale KV cache hits.
        self._weights = replace(self._weights, name=uuid.uuid4().hex, version=state.version)
