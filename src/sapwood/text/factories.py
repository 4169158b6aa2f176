"""Builds a language model's parts from a config. Importing this imports torch, so it comes after the quick checks."""

import logging
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from sapwood.chat.template import ChatTemplate
from sapwood.chat.token_limit import TokenLimit
from sapwood.config.cluster import ClusterConfig
from sapwood.config.model import ADAPTER_KEYS, ModelConfig
from sapwood.config.schema import Config
from sapwood.core.errors import InputError
from sapwood.core.records import Share
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.quantization import is_four_bit
from sapwood.engine.model.vocabulary import Vocabulary
from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.loading import load_for_sharding, sharded_plan
from sapwood.engine.parallel.plan import ParallelPlan
from sapwood.engine.parallel.process_group import ProcessGroup
from sapwood.engine.sampler.sampling_client import SamplingClient
from sapwood.engine.trainer.training_client import TrainingClient
from sapwood.system.memory import keep_freed_memory, return_freed_memory
from sapwood.text.collector import TextCollector
from sapwood.text.groups import EnvGroupBuilder
from sapwood.text.learner import TextLearner
from sapwood.text.reuse_limit import reuse_limit
from sapwood.text.teacher import Teacher

log = logging.getLogger(__name__)


def load_model(config: ModelConfig) -> Model:
    model = Model(**_model_options(config))
    if is_four_bit(model.quantization) and model.device.type == "cpu":
        return_freed_memory()
    else:
        keep_freed_memory()
    return model


def load_parallel(config: ModelConfig, device: torch.device, cluster: ClusterConfig) -> tuple[Model, ParallelPlan]:
    """Loads the model for one rank of torch.distributed's default group."""
    if not cluster.is_sharded:
        return load_model(config), ParallelPlan(ProcessGroup(torch.distributed.group.WORLD))
    return_freed_memory()
    return load_for_sharding(_model_options(config), device), sharded_plan(cluster, device)


def _model_options(config: ModelConfig) -> dict[str, Any]:
    return config.model_dump(exclude={*ADAPTER_KEYS, "init_from", "activation_cache_gb"})


def new_client(
    model: Model,
    config: ModelConfig,
    value_head: bool = False,
    seed: int = 0,
    plan: ParallelPlan | None = None,
    keeps_reference: bool = True,
) -> TrainingClient:
    keys = config.model_dump(include=ADAPTER_KEYS) | {"lora_experts": bool(config.lora_experts)}
    return TrainingClient(model, **keys, value_head=value_head, seed=seed, plan=plan, keeps_reference=keeps_reference)


def new_learner(model: Model, config: Config, plan: ParallelPlan | None = None) -> TextLearner:
    settings = config.model.for_engine() if config.engine else config.model
    if settings != config.model and settings.lora_rank and settings.lora_mlp and model.lora_targets.experts:
        log.warning("The experts of %s get no adapter, since an engine can't be sent one.", model.name)
    for key, layers in (("lora_experts", model.lora_targets.experts), ("lora_routers", model.lora_targets.routers)):
        if getattr(settings, key) is True and not layers:
            log.warning("model.%s has no effect, because %s has no such layers to adapt.", key, model.name)
    loop, is_half = config.loop, model.dtype.itemsize < 4
    is_ratio_one = loop.resolved_tis_cap(is_half and bool(config.engine)) and loop.num_substeps * loop.epochs == 1
    if is_half and not is_ratio_one and loop.loss.options.get("clip_high_threshold", 2) < 1.01:
        log.warning(
            "In half precision, sampler and trainer may differ by more than this clip range, so rounding will "
            "clip many replies. Watch clip_fraction, and widen the thresholds or set model.dtype to float32."
        )
    client = new_client(model, settings, config.loop.has_critic, config.seed, plan, config.keeps_reference)
    elsewhere, longest = bool(config.cluster or config.engine), config.sampling.max_new_tokens
    limit = partial(reuse_limit, model, settings.activation_cache_gb, config.output_dir)
    return TextLearner(client, config.phase_at, longest, config.seed, elsewhere, config.engine, limit)


def new_template(vocabulary: Vocabulary, config: Config) -> ChatTemplate:
    budget = config.sampling.thinking_budget
    return ChatTemplate(vocabulary.tokenizer, vocabulary.eos_ids, vocabulary.image_tokenizer, config.chat, budget)


def new_teacher(student: Vocabulary, config: Config, base: Model | None) -> Teacher | None:
    """`base` is the student's base model, if this process holds it. A teacher on it adds only an adapter."""
    if not (settings := config.teacher_model):
        return None
    if settings.init_from and not settings.init_from.is_dir():
        raise InputError(
            f"the teacher's weights, {settings.init_from}, are gone. If they moved, set teacher.init_from."
        )
    model = base if base and config.shares_base_with_teacher else load_model(settings)
    return Teacher(model, settings.init_from, student)


def new_collector(
    vocabulary: Vocabulary, config: Config, builder: EnvGroupBuilder, share: Share, teacher: Teacher | None
) -> TextCollector:
    template = new_template(vocabulary, config)
    template.token_limit = TokenLimit(vocabulary.context, "the model's context")
    return TextCollector(builder, template, config, share, vocabulary.context, teacher)


def serving(model: Model, weights: Weights) -> nullcontext[SamplingClient]:
    return nullcontext(SamplingClient(model, weights=weights))
