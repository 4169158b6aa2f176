"""The memory that a job needs on a GPU, and what to change if it doesn't fit."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.config.model import ModelConfig
from sapwood.engine.backends.memory import BUDGETS, MemoryPlan
from sapwood.engine.model.quantization import FOUR_BIT_BYTES

LEAST_REPLY, LENGTH_MARGIN = 16, 0.9
TRAINED_BYTES = 16
"""For each trained parameter: its value, its gradient and Adam's two moments, all in fp32."""


def weight_bytes(parameters: int, packed: int, itemsize: int) -> int:
    """Of a model's parameters, `packed` are in 4 bits."""
    return int((parameters - packed) * itemsize + packed * FOUR_BIT_BYTES)


@dataclass(frozen=True)
class Job:
    """All that decides a job's memory. Sizes are in bytes."""

    plan: MemoryPlan
    model: ModelConfig
    parameters: int
    lora_parameters: int
    """For each unit of rank."""
    prompt: int
    reply: int
    samples_here: bool
    expert_parameters: int = 0
    """What `lora_experts` adds for each unit of rank."""
    linear_parameters: int = 0
    """Those that 4-bit quantisation packs."""
    teacher_bytes: int = 0
    """The weights of a teacher that doesn't share the student's base model."""
    has_warm_start: bool = False
    keeps_reference: bool = True

    @property
    def weights(self) -> int:
        packed = self.linear_parameters if self.model.quantization else 0
        return weight_bytes(self.parameters, packed, self.plan.itemsize) + self.teacher_bytes

    @property
    def trained_parameters(self) -> int:
        per_rank = self.lora_parameters + self.expert_parameters * bool(self.model.lora_experts)
        return self.model.lora_rank * per_rank or self.parameters

    @property
    def trained(self) -> int:
        """The fp32 weights and Adam's two moments, the sampler's copy, and any starting point for the KL."""
        copies = 2 if self.model.init_from or self.has_warm_start else 1
        if not (self.keeps_reference or self.model.lora_rank):
            copies = 0  # the sampler's takes the base model's place
        return self.trained_parameters * (12 + self.plan.itemsize * copies)

    def update(self, budget: int) -> int:
        longest, recomputes = self.prompt + self.reply, self.model.gradient_checkpointing
        return self.plan.update_bytes(budget, longest, recomputes, self.trained_parameters)

    @property
    def least_update(self) -> int:
        return min(map(self.update, BUDGETS if self.model.token_budget == "auto" else [self.model.token_budget]))

    @property
    def least_cache(self) -> int:
        if self.model.kv_cache_gb != "auto":
            return int(self.model.kv_cache_gb * 1e9)
        return self.plan.least_cache_bytes(self.prompt + self.reply)

    @property
    def needed(self) -> int:
        """The cache is freed for the update, so only the larger counts."""
        return self.weights + self.trained + max(self.least_update, self.least_cache * self.samples_here)

    @property
    def is_cache_too_small(self) -> bool:
        """Only one that was set can be."""
        return self.samples_here and not self.plan.samples_at_once(self.least_cache, self.prompt, self.reply, 1)

    def fits(self, free: int) -> bool:
        return self.needed <= free and not self.is_cache_too_small

    def longest_reply(self, free: int) -> int:
        return bisect_left(range(1, 2**24), True, key=lambda reply: not replace(self, reply=reply).fits(free))

    def samples_at_once(self, free: int, group_size: int) -> int:
        cache = self.least_cache
        if self.model.kv_cache_gb == "auto":
            cache = max(cache, self.plan.cache_bytes(free - self.weights - self.trained, BUDGETS[0]))
        return self.plan.samples_at_once(cache, self.prompt, self.reply, group_size)

    def with_model(self, **changes: Any) -> Job:
        return replace(self, model=self.model.model_copy(update=changes))


@dataclass(frozen=True)
class Fit:
    job: Job
    free: int
    context: int
    is_length_known: bool
    """False if an episode may have other prompts than its task's, which alone was counted."""

    @property
    def fits(self) -> bool:
        return self.job.fits(self.free)

    @property
    def can_load(self) -> bool:
        """Unlike the rest of the estimate, this doesn't err high."""
        return self.job.weights + self.job.trained < self.free

    def remedies(self) -> list[str]:
        """The most harmless overrides that together make the job fit. Empty if none do."""
        return self._remedies(_CHANGES) or self._remedies((*_CHANGES, _QUANTIZE))

    def _remedies(self, changes: Sequence[tuple[str, Callable[[Job], Job]]]) -> list[str]:
        options = [(list[str](), self.job)]
        for override, change in changes:  # so that any set of earlier changes is tried before a later one
            options += [([*chosen, override], change(job)) for chosen, job in options]
        if found := next((chosen for chosen, job in options if job.fits(self.free)), None):
            return found
        chosen, job = max(options, key=lambda option: option[1].longest_reply(self.free))
        length = int(LENGTH_MARGIN * (job.prompt + job.longest_reply(self.free)))
        return [*chosen, f"model.max_seq_length={length}"] if length >= job.prompt + LEAST_REPLY else []


def _in_bf16(job: Job) -> Job:
    plan, ratio = job.plan, job.plan.itemsize // 2
    sizes = {"token_bytes": plan.token_bytes // ratio, "activation_bytes": plan.activation_bytes // ratio}
    return replace(job, plan=replace(plan, itemsize=2, **sizes)) if job.model.dtype == "float32" else job


_CHANGES = (
    ("model.kv_cache_gb=auto", lambda job: job.with_model(kv_cache_gb="auto")),
    ("model.token_budget=auto", lambda job: job.with_model(token_budget="auto")),
    ("model.dtype=bfloat16", _in_bf16),
    ("model.gradient_checkpointing=true", lambda job: job.with_model(gradient_checkpointing=True)),
    ("model.lora_rank=16", lambda job: job if job.model.init_from else job.with_model(lora_rank=16)),
    ("model.lora_experts=false", lambda job: job if job.model.init_from else job.with_model(lora_experts=False)),
)


def _in_four_bits(job: Job) -> Job:
    return job.with_model(quantization="nf4") if job.model.lora_rank and not job.model.init_from else job


_QUANTIZE = "model.quantization=nf4", _in_four_bits
