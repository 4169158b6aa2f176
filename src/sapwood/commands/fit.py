"""Whether a job fits a GPU. It runs the model on the meta device, and reads no weights."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from heapq import nlargest
from itertools import chain
from typing import Any

from sapwood.cluster.runtime.placement import PackedPlacement, PlacementStrategy
from sapwood.commands.job_memory import Fit, Job, weight_bytes
from sapwood.commands.layout_memory import LayoutFit, ranks_of
from sapwood.commands.policy_fit import PolicyFit, policy_fit
from sapwood.commands.starting_point import pin_teacher
from sapwood.config.model import ModelConfig
from sapwood.config.schema import TEXT, Config
from sapwood.core.errors import InputError
from sapwood.core.records import REASONING_KEYS, Message
from sapwood.engine.backends.memory import MemoryPlan
from sapwood.engine.model import device
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.quantization import is_four_bit, refuse_untrainable
from sapwood.engine.parallel.loading import refuse_four_bits
from sapwood.engine.parallel.megatron.layout import require_supported
from sapwood.text.demonstrations import warm_start_replies
from sapwood.text.envs.agent import AgentEnv
from sapwood.text.envs.env import SingleTurnEnv, Task
from sapwood.text.factories import load_model
from sapwood.text.groups import EnvGroupBuilder

log = logging.getLogger(__name__)

TEMPLATE_TOKENS = 8
"""About how many a chat template adds to a message."""


def fit_on_card(config: Config, gpu_gb: float) -> Fit | LayoutFit | PolicyFit:
    """For a card that needn't be here, and that has bf16."""
    if config.is_sharded and config.domain is not TEXT:
        raise InputError("--gpu-gb is for an action policy on one GPU, and this one is sharded")
    if config.is_sharded and not _actor_count(config):
        raise InputError("--gpu-gb needs the number of actors. Give it as cluster.component_placement.actor=0-7, say.")
    if config.domain is not TEXT:
        return policy_fit(config, int(gpu_gb * 1e9))
    dtype = "bfloat16" if config.model.dtype == "auto" else config.model.dtype
    return _estimate(pin_teacher(config), EnvGroupBuilder.from_config(config), int(gpu_gb * 1e9), dtype)


def fit_here(config: Config, builder: EnvGroupBuilder) -> Fit | LayoutFit | None:
    """A whole model has none on a CPU, or beside an engine that holds the GPU's memory until the run starts."""
    gpu = device.choose_device(config.model.device)
    is_measured = device.is_cuda(gpu) and not (config.engine and config.engine.collocated)
    if not (_actor_count(config) if config.is_sharded else is_measured):
        return None
    dtype = device.dtype_name(device.choose_dtype(config.model.dtype, gpu))
    try:
        return _estimate(pin_teacher(config), builder, device.free_bytes(gpu) if is_measured else None, dtype)
    except _NotEstimatedError as error:
        log.warning("%s", error)
        return None


class _NotEstimatedError(InputError):
    pass


def _actor_count(config: Config) -> int:
    """0 if it depends on the cluster, as with `all`."""
    assert config.cluster is not None
    strategy = PlacementStrategy.parse(config.cluster.placements["actor"].placement)
    if isinstance(strategy, PackedPlacement) and strategy.resources is None:
        return strategy.processes or 0
    return len(strategy.place((), "gpu"))


def _estimate(config: Config, builder: EnvGroupBuilder, free: int | None, dtype: str) -> Fit | LayoutFit:
    if config.cluster and config.cluster.backend == "megatron":
        require_supported(config.model.name, config.cluster)
    settings = config.model.for_engine() if config.engine else config.model
    on_meta: dict[str, Any] = {"device": "meta", "dtype": dtype, "gradient_checkpointing": False, "fast_paths": False}
    on_meta["image_size"] = None  # or it would try an image, which the meta device can't
    try:
        with device.MetaReadsZero():
            model = load_model(settings.model_copy(update=on_meta))
            if model.backend.name == "padded":
                raise NotImplementedError(f"it runs without prefix sharing, since {model.backend.reason}")
            plan = MemoryPlan.of(model.backend, all_weights=not (settings.lora_rank or model.quantization))
    except RuntimeError as error:  # which includes an operation that the meta device lacks
        cause = str(error).partition("\n")[0]
        raise _NotEstimatedError(f"the GPU memory of {settings.name} can't be estimated: {cause}") from None
    if is_four_bit(model.quantization):  # as a folder may be, with no key
        if not settings.lora_rank:
            refuse_untrainable(model.name, str(model.quantization), model.module)
        settings = settings.model_copy(update={"quantization": model.quantization})
    targets, parts = model.lora_targets, (settings.lora_attention, settings.lora_mlp, settings.lora_head)
    names = set(model.lora_layers(*parts, bool(targets.experts), settings.lora_routers))
    per_rank, for_experts = map(targets.parameters_per_rank, (names - targets.experts, names & targets.experts))
    linear = _linear_parameters(model)
    is_supervised, is_bounded = config.env.traits.is_supervised, bool(settings.max_seq_length)
    prompt, answer = max(_lengths(builder.tasks, model.tokenizer, is_supervised), key=sum)
    is_whole = (isinstance(builder.env, SingleTurnEnv) and not isinstance(builder.env, AgentEnv)) or is_supervised
    prompt = min(prompt, model.context - 1)  # a longer one is refused, and takes no memory
    reply = model.context - prompt
    if is_whole or not is_bounded:
        imitated = _longest_answer(config, builder, model.tokenizer)
        reply = min(reply, answer or max(config.sampling.max_new_tokens, imitated))
    job = Job(
        plan, settings, model.module.num_parameters(), per_rank, prompt, reply, not config.engine, for_experts, linear
    )
    job = replace(job, has_warm_start=bool(config.warm_start), keeps_reference=config.keeps_reference)
    teacher = config.teacher_model
    if teacher and _card_of(teacher) == _card_of(settings) and not config.shares_base_with_teacher:
        with device.MetaReadsZero():
            other = load_model(teacher.model_copy(update=on_meta))
        packed = _linear_parameters(other) if is_four_bit(other.quantization) else 0
        job = replace(job, teacher_bytes=weight_bytes(other.module.num_parameters(), packed, plan.itemsize))
    if config.cluster and config.is_sharded:
        refuse_four_bits(model.name, model.quantization)
        ranks = ranks_of(model, job, config.cluster, _actor_count(config))
        return LayoutFit(job, config.cluster, ranks, free, is_whole or is_bounded)
    assert free is not None
    return Fit(job, free, model.context, is_whole or is_bounded)


def _card_of(model: ModelConfig) -> str:
    return "cuda:0" if model.device in ("auto", "cuda") else model.device


def _linear_parameters(model: Model) -> int:
    return sum(layer.weight.numel() for layer in model.linears.values() if layer is not model.head)


def _longest_answer(config: Config, builder: EnvGroupBuilder, tokenizer: Any) -> int:
    """The tokens in a warm start's longest reply, which `sampling.max_new_tokens` doesn't limit."""
    replies = nlargest(32, warm_start_replies(config, builder), key=len)
    return max((len(tokenizer.encode(text, verbose=False)) + 1 for text in replies), default=0)


def _text_of(message: Message) -> str:
    return "".join(str(message.get(key) or "") for key in (*REASONING_KEYS, "content", "tool_calls"))


def _lengths(tasks: Sequence[Task], tokenizer: Any, with_answers: bool) -> Iterator[tuple[int, int]]:
    """The tokens in the prompt and in any answer to imitate, for the tasks with the most characters."""

    def texts(task: Task) -> tuple[list[str], list[str]]:
        if not with_answers:
            return list(map(_text_of, task.messages)), []
        tools, reply = task.row.get("tools", ()), {"content": task.answer, **task.row.get("reply", {})}
        return [*map(str, tools), *map(_text_of, task.messages)], [_text_of(reply)]

    def tokens(messages: list[str]) -> int:
        return sum(len(tokenizer.encode(text, verbose=False)) + TEMPLATE_TOKENS for text in messages)

    for prompt, answer in nlargest(32, map(texts, tasks), key=lambda parts: sum(map(len, chain(*parts)))):
        yield tokens(prompt), tokens(answer)
