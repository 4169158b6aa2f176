"""`ActionTokenPolicy`: a language model that writes actions as tokens, sampled and trained by the text engine."""

import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Generator, Tensor, nn

from sapwood.control.envs.batched_env import Observations
from sapwood.control.envs.spaces import Spaces, decode_instructions
from sapwood.control.policies.base_policy import Evaluation
from sapwood.control.policies.pretrained_policy import Footprint, PretrainedPolicy
from sapwood.core.errors import InputError
from sapwood.core.records import SamplingParams
from sapwood.core.token_set import TokenSet
from sapwood.engine.backends.memory import ACTIVATION_SHARE, MemoryPlan
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.device import MetaReadsZero, choose_dtype, dtype_name
from sapwood.engine.model.weights import BASE, Weights
from sapwood.engine.parallel.plan import ParallelPlan
from sapwood.engine.parallel.process_group import ProcessGroup
from sapwood.engine.sampler.sampling_client import SamplingClient
from sapwood.engine.scoring.datum import Datum
from sapwood.engine.scoring.value_head import new_value_head, values_of
from sapwood.engine.trainer.differentiable import differentiable
from sapwood.engine.trainer.passes import Passes
from sapwood.system.memory import keep_freed_memory

_ONE_PASS = 2**24
"""A token budget that no micro-batch reaches. Sharded ranks then make equally many passes, whatever their rows."""
_models: WeakValueDictionary[Hashable, Model] = WeakValueDictionary()
"""The policies of one process share a frozen model. It is no submodule of theirs, so no checkpoint holds it."""


class Sampled(NamedTuple):
    bins: Tensor
    """[rows, chunk, action size]: each token's place in `ActionTokenPolicy.tokens`."""
    logprobs: Tensor
    """[rows, chunk]"""
    values: Tensor
    """[rows]"""


class ActionTokenPolicy(PretrainedPolicy):
    """It trains a LoRA adapter and a value head. A subclass gives the model, its prompts and the bins' meaning."""

    lora_scale: float
    tokens: Sequence[int]
    """The bins' tokens, from the lowest bin to the highest."""

    def __init__(self, spaces: Spaces, name: str, instruction: str | None, chunk: int, rank: int) -> None:
        super().__init__(spaces, chunk)
        if "instruction" in spaces.observations and instruction is not None:
            raise InputError("the environment gives each episode's instruction, so remove policy.instruction")
        if "instruction" not in spaces.observations and instruction is None:
            raise InputError(f"the environment gives {spaces}, and no instruction. Set policy.instruction.")
        self.name, self.instruction, self._rank = name, instruction, rank

    @abstractmethod
    def _new_model(self, device: str, dtype: str, target_device: torch.device | None = None) -> Model: ...

    @abstractmethod
    def _prepare(self, device: torch.device) -> None:
        """Loads whatever else the policy needs, once it has its `model`."""

    @abstractmethod
    def _meaning(self) -> int:
        """A hash of the base weights and of the options that an adapter's shapes don't show."""

    @property
    def _model_key(self) -> Hashable:
        return type(self), self.name

    def _dtype_on(self, device: torch.device) -> torch.dtype:
        return choose_dtype("auto", device)

    def load(self, device: torch.device, shards: ProcessGroup | None = None) -> None:
        dtype, key = dtype_name(self._dtype_on(device)), (self._model_key, device)
        if shards:
            model = self._new_model("cpu", dtype, device)
        elif (model := _models.get(key)) is None:  # type: ignore[assignment]
            model = _models[key] = self._new_model(str(device), dtype)
            model.log_backend()
        keep_freed_memory()
        self.model, self.float_bits = model, 8 * model.dtype.itemsize
        self._prepare(device)
        layers, seed = model.lora_layers(True, True, True), int(torch.randint(2**62, ()))
        start = model.trainable_weights(self._rank, self.lora_scale * self._rank, layers, seed)
        self._plan = _sharded_plan(model, device) if shards else ParallelPlan()
        start, head = self._plan.apply(model, start), new_value_head(model.hidden_size, device)
        self._lora, self._names, self._head_names = start.lora, list(start.tensors), list(head)
        self.adapter = nn.ParameterList(tensor.detach() for tensor in start.tensors.values())
        self.value_head = nn.ParameterList(tensor.detach() for tensor in head.values())
        self.register_buffer("meaning", torch.tensor(self._meaning() % 2**62))
        self.to(device)

    @cached_property
    def _allowed(self) -> TokenSet:
        return TokenSet.of(self.tokens)

    @cached_property
    def _base_sampler(self) -> SamplingClient:
        """It keeps the model's scheduler, and so its KV cache's memory, from one decision to the next."""
        return SamplingClient(self.model, weights=BASE)

    def _weights(self) -> Weights:
        return Weights("policy", 0, dict(zip(self._names, self.adapter, strict=True)), self._lora)

    def _head(self) -> dict[str, Tensor]:
        return dict(zip(self._head_names, self.value_head, strict=True))

    def _instructions(self, observations: Observations) -> list[str]:
        if self.instruction is None:
            return decode_instructions(observations["instruction"])
        return [self.instruction] * len(observations[self.spaces.cameras[0]])

    @torch.no_grad()
    def _sample(self, prompts: Sequence[list[int]], temperature: float, generator: Generator | None) -> Sampled:
        """Decodes a chunk for each prompt, a token at a time."""
        model, length = self._base_sampler.model, self.chunk * self.spaces.action_size
        seeds = torch.randint(2**62, (len(prompts),), generator=generator, device=model.device).tolist()
        params = [SamplingParams(max_tokens=length, temperature=temperature, stop=(), seed=seed) for seed in seeds]
        sampler = SamplingClient(model, weights=self._weights().cast(model.dtype))
        samples, states = sampler.sample_now(prompts, params, self._allowed)
        if any(len(sample.tokens) < length for sample in samples):
            raise InputError(f"the prompt and {length} action tokens exceed the context of {self.name}")
        places, shape = {token: place for place, token in enumerate(self.tokens)}, (len(samples), self.chunk, -1)
        bins = torch.tensor([[places[token] for token in sample.tokens] for sample in samples], device=model.device)
        logprobs = torch.tensor([sample.logprobs for sample in samples], device=model.device)
        return Sampled(bins.view(shape), logprobs.view(shape).sum(2), values_of(self._head(), torch.stack(states)))

    def _datum(self, prompt: list[int], reply: list[int]) -> tuple[list[int], range]:
        """The model's input, and the positions whose outputs give the reply."""
        return prompt + reply[:-1], range(len(prompt) - 1, len(prompt) + len(reply) - 1)

    def _score(self, prompts: Sequence[list[int]], bins: Tensor, temperature: float = 1.0) -> Evaluation:
        """bins [rows, chunk, action size]"""
        data = []
        for prompt, row in zip(prompts, bins.flatten(1).tolist(), strict=True):
            reply = [self.tokens[place] for place in row]
            (given, positions), allowed = self._datum(prompt, reply), [self._allowed] * len(reply)
            data.append(Datum(given, reply, positions=positions, temperature=temperature, allowed=allowed))
        outputs = differentiable(Passes(self._plan, self._weights(), None, True, self._head()), data)
        logprobs, entropy, values = (outputs[name].view(bins.shape) for name in ("logprobs", "entropy", "values"))
        width = math.log(2 / (len(self.tokens) - 1))  # as a density, so that it compares with a Gaussian's
        return Evaluation(logprobs.sum(2), (entropy + width).sum(2), values[:, 0, 0])

    def _footprint(self, prompt_length: int, other_parameters: int = 0, dtype: str = "bfloat16") -> Footprint:
        """The activations are counted on the meta device, without the fused layers that save less."""
        with MetaReadsZero():
            model = self._new_model("meta", dtype)
            plan = MemoryPlan.of(model.backend)
        length = prompt_length + self.chunk * self.spaces.action_size
        adapter = self._rank * model.lora_targets.parameters_per_rank(model.lora_layers(True, True, True))
        sampling = length * (2 * plan.token_bytes + plan.activation_bytes // plan.layers)  # a cache grows by doubling
        training = length * (plan.activation_bytes + plan.token_bytes * (1 + 4 // plan.itemsize)) / ACTIVATION_SHARE
        frozen = (model.module.num_parameters() + other_parameters) * plan.itemsize
        return Footprint(frozen, adapter + model.hidden_size + 1, sampling, int(training))


def _sharded_plan(model: Model, device: torch.device) -> ParallelPlan:
    """The control learner divides the rows and sums the gradients, so only the plan's passes are used."""
    from sapwood.engine.parallel.fsdp import FullySharded  # importing FSDP takes a second

    model.token_budget = _ONE_PASS
    return FullySharded(device, replicates_towers=True)
