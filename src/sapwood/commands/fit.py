"""Whether a job fits a GPU, and what to change if not. It runs the model on the meta device, and reads no weights."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import nlargest
from typing import Any

from sapwood.config.schema import TEXT, Config
from sapwood.config.sections import ModelConfig
from sapwood.core.errors import InputError
from sapwood.engine.backends.memory import BUDGETS, MemoryPlan
from sapwood.engine.model import device
from sapwood.text.envs.env import SingleTurnEnv, Task
from sapwood.text.factories import load_model
from sapwood.text.groups import EnvGroupBuilder

log = logging.getLogger(__name__)

TEMPLATE_TOKENS = 8
"""About how many a chat template adds to a message."""
LEAST_REPLY = 16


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

    @property
    def weights(self) -> int:
        return self.parameters * self.plan.itemsize

    @property
    def trained_parameters(self) -> int:
        return self.model.lora_rank * self.lora_parameters or self.parameters

    @property
    def trained(self) -> int:
        """The fp32 weights and Adam's two moments, the sampler's copy, and any starting point for the KL."""
        return self.trained_parameters * (12 + self.plan.itemsize * (2 if self.model.init_from else 1))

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
        return 2 * ((self.prompt + self.reply) * self.plan.token_bytes + self.plan.state_bytes)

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
    """False if an episode may have more turns than the one that was counted."""

    @property
    def fits(self) -> bool:
        return self.job.fits(self.free)

    def remedies(self) -> list[str]:
        """Overrides that together make the job fit, the most harmless first. Empty if none do."""
        job, chosen = self.job, list[str]()
        for override, change in _CHANGES:
            changed = change(job)
            if not job.fits(self.free) and (changed.is_cache_too_small, changed.needed) < (
                job.is_cache_too_small,
                job.needed,
            ):
                job, chosen = changed, [*chosen, override]
        if job.fits(self.free):
            return chosen
        if (reply := job.longest_reply(self.free)) < LEAST_REPLY:
            return []
        return [*chosen, f"model.max_seq_length={job.prompt + reply}"]


def _in_bf16(job: Job) -> Job:
    plan, ratio = job.plan, job.plan.itemsize // 2
    sizes = {"token_bytes": plan.token_bytes // ratio, "activation_bytes": plan.activation_bytes // ratio}
    return replace(job, plan=replace(plan, itemsize=2, **sizes)) if job.model.dtype == "float32" else job


_CHANGES = (
    ("model.kv_cache_gb=auto", lambda job: job.with_model(kv_cache_gb="auto")),
    ("model.token_budget=auto", lambda job: job.with_model(token_budget="auto")),
    ("model.dtype=bfloat16", _in_bf16),
    ("model.lora_rank=16", lambda job: job.with_model(lora_rank=16)),
    ("model.gradient_checkpointing=true", lambda job: job.with_model(gradient_checkpointing=True)),
)


def fit_on_card(config: Config, gpu_gb: float) -> Fit:
    """For a card that needn't be here, and that has bf16."""
    if config.domain is not TEXT:
        raise InputError(f"--gpu-gb is for a language model, and the environment {config.env.name} trains none")
    if config.cluster and (config.cluster.fsdp or config.cluster.tensor_parallel > 1):
        raise InputError("--gpu-gb is for a model on one GPU, and this one is sharded")
    dtype = "bfloat16" if config.model.dtype == "auto" else config.model.dtype
    return _estimate(config, EnvGroupBuilder.from_config(config), int(gpu_gb * 1e9), dtype)


def fit_here(config: Config, builder: EnvGroupBuilder) -> Fit | None:
    """None if the job runs on no GPU, or shares one with an engine that holds its memory until the run starts."""
    gpu = device.choose_device(config.model.device)
    if not device.is_cuda(gpu) or (config.engine and config.engine.collocated):
        return None
    dtype = str(device.choose_dtype(config.model.dtype, gpu)).removeprefix("torch.")
    try:
        return _estimate(config, builder, device.free_bytes(gpu), dtype)
    except _NotEstimatedError as error:
        log.warning("%s", error)
        return None


class _NotEstimatedError(InputError):
    pass


def _estimate(config: Config, builder: EnvGroupBuilder, free: int, dtype: str) -> Fit:
    settings = config.model
    on_meta = {"device": "meta", "dtype": dtype, "gradient_checkpointing": False, "fast_paths": False}
    try:
        with device.MetaReadsZero():
            model = load_model(settings.model_copy(update=on_meta))
            if model.backend.name == "padded":
                raise NotImplementedError(f"it runs without prefix sharing, since {model.backend.reason}")
            plan = MemoryPlan.of(model.backend)
    except RuntimeError as error:  # which includes an operation that the meta device lacks
        cause = str(error).partition("\n")[0]
        raise _NotEstimatedError(f"the GPU memory of {settings.name} can't be estimated: {cause}") from None
    names = model.lora_layers(settings.lora_attention, settings.lora_mlp, settings.lora_head)
    per_rank = sum(model.linears[name].in_features + model.linears[name].out_features for name in names)
    prompt = min(max(_prompt_lengths(builder.tasks, model.tokenizer)), model.context - 1)
    is_one_turn = isinstance(builder.env, SingleTurnEnv) or config.env.traits.is_supervised
    reply = model.context - prompt
    if is_one_turn or not settings.max_seq_length:
        reply = min(reply, config.sampling.max_new_tokens)
    job = Job(plan, settings, model.module.num_parameters(), per_rank, prompt, reply, not config.engine)
    return Fit(job, free, model.context, is_one_turn or bool(settings.max_seq_length))


def _prompt_lengths(tasks: Sequence[Task], tokenizer: Any) -> Iterator[int]:
    """Of the tasks with the most characters."""
    chats = ([str(message.get("content") or "") for message in task.messages] for task in tasks)
    for texts in nlargest(32, chats, key=lambda texts: sum(map(len, texts))):
        yield sum(len(tokenizer.encode(text, verbose=False)) + TEMPLATE_TOKENS for text in texts)
