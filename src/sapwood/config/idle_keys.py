"""Warns of keys that the rest of a config leaves with no effect. None is an error, since older configs have them."""

import logging
from collections.abc import Iterator

from sapwood.config.choice import RewardChoice
from sapwood.config.control import CONTROL_EVAL
from sapwood.config.schema import TEXT, Config
from sapwood.core.registry import ENVS

log = logging.getLogger(__name__)


def warn_of_idle_keys(config: Config) -> None:
    """Only a key that is not at its default counts, since a saved config spells out all of them."""
    reasons = {key: reason for keys, reason in _idle_keys(config) for key in keys if _is_changed(config, key)}
    for key, reason in reasons.items():
        log.warning("%s has no effect, because %s.", key, reason)
    if cluster := config.cluster:
        used = {placement.node_group for placement in cluster.component_placement.values()}
        for name in sorted(cluster.node_groups.keys() - used):
            log.warning("cluster.node_groups.%s has no effect, because no placement names it as its node_group.", name)


def _idle_keys(config: Config) -> Iterator[tuple[list[str], str]]:
    loop, model, env = config.loop, config.model, config.env
    if not loop.beta_kl:
        yield ["loop.kl_mode"], "loop.beta_kl is 0"
    if loop.warmup_steps >= loop.iterations > 0:
        yield ["loop.lr_schedule"], "loop.warmup_steps covers every step"
    if config.warm_start and config.warm_start.warmup_steps >= config.warm_start.steps:
        yield ["warm_start.lr_schedule"], "warm_start.warmup_steps covers every step"
    if not config.eval.every_steps:
        keys = [f"eval.{key}" for key in type(config.eval).model_fields if key != "every_steps"]
        yield keys, "eval.every_steps is 0. Only `sapwood eval` will use it"
    if model.device in ("cpu", "mps") and model.cuda_graphs:
        yield ["model.cuda_graphs"], f"model.device is {model.device}"
    if config.engine:
        keys = ["model.kv_cache_gb", "model.cuda_graphs", "model.activation_cache_gb"]
        yield keys, f"{config.engine.name} does the sampling"
    elif config.cluster and model.activation_cache_gb:
        yield ["model.activation_cache_gb"], "on a cluster, other processes do the sampling"
    if env.traits.is_supervised:
        yield ["loop.mask_cut_off"], "supervised learning samples nothing"
        if not config.eval.inspect:
            sizes_loss = loop.aggregation == "constant_length"
            keys = ["eval.temperature", "eval.samples", *([] if sizes_loss else ["sampling.max_new_tokens"])]
            yield keys, "supervised learning samples nothing"
    # A user's environment may run other rewards than its `reward` option.
    if env.name in ENVS.builtins and isinstance(reward := env.options.get("reward"), RewardChoice):
        traits = [part.traits for part in _leaves(reward)]
        if all(own.is_inline for own in traits):
            yield ["scoring.timeout_seconds", "scoring.workers"], f"{reward.name} runs in the trainer's own process"
        elif all(own.is_inline or own.loads_model for own in traits):
            yield ["scoring.workers"], "a reward model is loaded in one worker"


def _leaves(reward: RewardChoice) -> list[RewardChoice]:
    """The rewards that do the scoring: a built-in sum's parts, or else the reward itself."""
    parts = reward.options.get("parts", ()) if reward.name in reward.registry.builtins else ()
    return [leaf for part in parts for leaf in _leaves(part)] or [reward]


def _is_changed(config: Config, path: str) -> bool:
    name, key = path.split(".")
    section = getattr(config, name)
    defaults = CONTROL_EVAL if name == "eval" and config.domain is not TEXT else {}
    return bool(getattr(section, key) != defaults.get(key, type(section).model_fields[key].default))
