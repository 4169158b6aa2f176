"""Limits on the settings that size a submitted job's memory and processes. A local run has none."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sapwood.config.base import Section
from sapwood.config.choice import Choice, RewardChoice
from sapwood.config.schema import Config
from sapwood.core.errors import InputError, suggest
from sapwood.rewards.weighted import parts_of

LIMITS = {
    "model.lora_rank": 4096,
    "model.token_budget": 2**22,
    "model.kv_cache_gb": 4096,
    "model.image_size": 8192,
    "loop.batch_size": 2**18,
    "loop.group_size": 2**14,
    "loop.max_refills": 1024,
    "loop.max_staleness": 256,
    "warm_start.batch_size": 2**18,
    "warm_start.group_size": 2**14,
    "scoring.workers": 1024,
    "eval.max_tasks": 2**20,
    "eval.samples": 2**14,
    "eval.gifs": 1024,
    "env.count": 10**7,
    "env.size": 10**7,
    "env.workers": 1024,
    "env.pixels": 4096,
    "env.image_size": 4096,
    "env.idle_steps": 10_000,
    "env.max_steps": 2**20,
    "control.horizon": 2**20,
    "control.num_envs": 2**18,
    "control.micro_batch_size": 2**24,
    "control.expert_episodes": 2**20,
    "control.world_model.real_batch_size": 2**18,
    "control.world_model.rollout_steps": 2**20,
    "control.world_model.members": 256,
    "control.world_model.hidden": 2**15,
    "policy.hidden": 2**15,
    "policy.chunk": 1024,
    "policy.steps": 1024,
    "policy.horizon": 1024,
    "policy.image_size": 8192,
    "policy.lora_rank": 4096,
    "cluster.tensor_parallel": 1024,
    "cluster.pipeline_parallel": 1024,
    "step_episodes": 2**18,
    "warm_start_episodes": 2**18,
    "step_decisions": 2**26,
    "eval_episodes": 2**20,
    "reward_processes": 4096,
}
"""By config key, or by a name in `PRODUCTS`. A list of layers' widths counts as their sum."""
_REWARDS = "the number of rewards"
PRODUCTS = {
    "step_episodes": ("loop.batch_size", "loop.group_size"),
    "warm_start_episodes": ("warm_start.batch_size", "warm_start.group_size"),
    "step_decisions": ("loop.batch_size", "control.horizon"),
    "eval_episodes": ("eval.max_tasks", "eval.samples"),
    "reward_processes": ("scoring.workers", _REWARDS),
}


def parse_limits(flags: Sequence[str]) -> dict[str, int]:
    """The limits that `--max-job-size KEY=N` changes."""
    limits = {}
    for key, _, number in (flag.partition("=") for flag in flags):
        if key not in LIMITS:
            raise InputError(f"--max-job-size: there is no limit on {key!r}. {suggest(key, LIMITS)}")
        if not number.isdecimal():
            raise InputError(f"--max-job-size takes a whole number, as in {key}={2 * LIMITS[key]}")
        limits[key] = int(number)
    return limits


def check_sizes(config: Config, changed: Mapping[str, int]) -> None:
    limits, sizes = {**LIMITS, **changed}, dict(_numbers(config, ""))
    sizes[_REWARDS] = _count_rewards(config.env.options.get("reward"))
    sizes |= {name: math.prod(sizes.get(key, 0) for key in keys) for name, keys in PRODUCTS.items()}
    for name, limit in limits.items():
        if sizes.get(name, 0) > limit:
            what = " times ".join(PRODUCTS.get(name, [name]))
            raise InputError(
                f"{what} is {sizes[name]:,}, and this service's limit is {limit:,} (--max-job-size {name}=N)"
            )


def _numbers(section: Section, prefix: str) -> Iterator[tuple[str, float]]:
    """Each number by its dotted key. The options of a user's own entry may mean anything, so they are left out."""
    if isinstance(section, Choice) and section.name not in section.registry.builtins:
        return
    for key, value in section:
        if isinstance(value, Section):
            yield from _numbers(value, f"{prefix}{key}.")
        elif isinstance(value, int | float):
            yield prefix + key, value
        elif isinstance(value, tuple) and all(isinstance(item, int) for item in value):
            yield prefix + key, sum(value)


def _count_rewards(reward: Any) -> int:
    """Each part of a weighted sum has its own workers."""
    return sum(map(_count_rewards, parts_of(reward))) or 1 if isinstance(reward, RewardChoice) else 0
