"""The built-in policies and their options. A config is checked against these without importing torch."""

from __future__ import annotations

import logging
from functools import cache
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from sapwood.config.base import Text
from sapwood.config.model import ModelName
from sapwood.core.errors import InputError
from sapwood.core.traits import Traits

if TYPE_CHECKING:
    from sapwood.control.envs.spaces import Spaces
    from sapwood.control.policies.base_policy import BasePolicy

log = logging.getLogger(__name__)


@Traits(is_small=True)
def mlp(
    spaces: Spaces,
    *,
    hidden: tuple[PositiveInt, ...] = (64, 64),
    chunk: PositiveInt = 1,
    std: PositiveFloat = 1.0,
    learn_std: bool = True,
    normalize: bool = True,
) -> BasePolicy:
    from sapwood.control.policies.actor_critic import ActorCritic

    if spaces.cameras:
        raise InputError(f"the environment gives {spaces}. An image needs policy.name=cnn.")
    return ActorCritic(spaces, hidden, chunk, std, learn_std, normalize)


@Traits(needs_camera=True)
def cnn(
    spaces: Spaces,
    *,
    hidden: tuple[PositiveInt, ...] = (64,),
    chunk: PositiveInt = 1,
    std: PositiveFloat = 1.0,
    learn_std: bool = True,
    normalize: bool = True,
) -> BasePolicy:
    from sapwood.control.policies.actor_critic import ActorCritic

    if not spaces.cameras:
        raise InputError(f"the environment gives {spaces}, and no image. Set env.pixels, or policy.name=mlp.")
    if "state" not in spaces.observations:
        _say_nothing_is_normalized(normalize)
    return ActorCritic(spaces, hidden, chunk, std, learn_std, normalize)


@Traits(fixed_entropy=True, is_small=True)
def flow(
    spaces: Spaces,
    *,
    hidden: tuple[PositiveInt, ...] = (128, 128),
    chunk: PositiveInt = 4,
    steps: PositiveInt = 4,
    std: PositiveFloat = 0.3,
    normalize: bool = True,
) -> BasePolicy:
    from sapwood.control.policies.flow import FlowPolicy

    if spaces.is_discrete:
        raise InputError(f"the environment gives {spaces}, and the flow policy needs continuous ones")
    if "state" not in spaces.observations:
        _say_nothing_is_normalized(normalize)
    return FlowPolicy(spaces, hidden, chunk, steps, std, normalize)


def tokens(
    spaces: Spaces,
    *,
    instruction: Text,
    model: ModelName = "HuggingFaceTB/SmolVLM-256M-Instruct",
    image_size: PositiveInt | None = None,
    chunk: PositiveInt = 4,
    bins: Annotated[int, Field(ge=2, le=256)] = 9,
    lora_rank: PositiveInt = 16,
) -> BasePolicy:
    from sapwood.control.policies.token_policy import TokenPolicy

    if "image" not in spaces.observations:
        raise InputError(f"the environment gives {spaces}, and no image. Set env.pixels.")
    if spaces.is_discrete or not all(0 < high - low < 1e9 for low, high in zip(spaces.low, spaces.high, strict=True)):
        raise InputError("the tokens policy discretises actions into bins, so they must be continuous and bounded")
    return TokenPolicy(spaces, model, instruction, image_size, chunk, bins, lora_rank)


@cache  # a run builds its policy several times
def _say_nothing_is_normalized(normalize: bool) -> None:
    """True is the default, which may not have been typed, so it gets only a note."""
    message = "policy.normalize has no effect, because it applies to the state, and the environment gives only images."
    log.log(logging.INFO if normalize else logging.WARNING, message)
