"""The built-in policies and their options. A config is checked against these without importing torch."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from sapwood.config.base import FilePath, Text
from sapwood.config.model import ModelName
from sapwood.control.notices import say_once
from sapwood.core.errors import InputError
from sapwood.core.traits import Traits

if TYPE_CHECKING:
    from sapwood.control.envs.spaces import Spaces
    from sapwood.control.policies.base_policy import BasePolicy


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


@Traits(needs_camera=True, is_large=True)
def tokens(
    spaces: Spaces,
    *,
    instruction: Text | None = None,
    model: ModelName = "HuggingFaceTB/SmolVLM-256M-Instruct",
    image_size: PositiveInt | None = None,
    chunk: PositiveInt = 4,
    bins: Annotated[int, Field(ge=2, le=256)] = 9,
    lora_rank: PositiveInt = 16,
) -> BasePolicy:
    from sapwood.control.policies.token_policy import TokenPolicy

    if not spaces.cameras:
        raise InputError(f"the environment gives {spaces}, and no image. Set env.pixels.")
    if spaces.is_discrete or not all(0 < high - low < 1e9 for low, high in zip(spaces.low, spaces.high, strict=True)):
        raise InputError("the tokens policy discretises actions into bins, so they must be continuous and bounded")
    return TokenPolicy(spaces, model, instruction, image_size, chunk, bins, lora_rank)


def _pi(kind: Literal["pi0", "pi05"]) -> Callable[..., BasePolicy]:
    @Traits(fixed_entropy=True, is_large=True, needs_camera=True)
    def pi(
        spaces: Spaces,
        *,
        model: ModelName,
        tokenizer: ModelName | None = None,
        statistics: FilePath | None = None,
        instruction: Text | None = None,
        cameras: dict[str, str | None] | None = None,
        chunk: PositiveInt | None = None,
        horizon: PositiveInt | None = None,
        steps: PositiveInt | None = None,
        noise_level: PositiveFloat = 0.5,
        vlm: Literal["frozen", "lora", "full"] = "frozen",
        expert: Literal["frozen", "lora", "full"] = "full",
        lora_rank: PositiveInt | None = None,
        dtype: Literal["auto", "float32", "bfloat16"] = "auto",
        pad_state: bool | None = None,
    ) -> BasePolicy:
        from sapwood.control.policies.pi.pi_policy import PiOptions, PiPolicy

        if spaces.is_discrete or "state" not in spaces.observations:
            raise InputError(f"the environment gives {spaces}, and {kind} needs a state and continuous actions")
        if instruction and "instruction" in spaces.observations:
            raise InputError("the environment gives its own instruction, so remove policy.instruction")
        if not instruction and "instruction" not in spaces.observations:
            raise InputError("the environment gives no instruction, so set policy.instruction")
        if vlm == expert == "frozen":
            raise InputError("policy.vlm and policy.expert are both frozen, so nothing would be trained")
        if lora_rank and "lora" not in (vlm, expert):
            raise InputError("policy.lora_rank needs policy.vlm=lora or policy.expert=lora")
        if pad_state and kind == "pi0":
            raise InputError("policy.pad_state would be ignored, because only pi05 has the state in its prompt")
        options = PiOptions(
            model,
            tokenizer,
            statistics,
            instruction,
            cameras,
            chunk,
            horizon,
            steps,
            noise_level,
            vlm,
            expert,
            lora_rank,
            dtype,
            pad_state,
        )
        return PiPolicy(spaces, kind, options)

    pi.__name__ = pi.__qualname__ = kind
    return pi


pi0, pi05 = _pi("pi0"), _pi("pi05")


@Traits(needs_camera=True, is_large=True)
def openvla(
    spaces: Spaces,
    *,
    model: ModelName,
    variant: Literal["openvla", "oft", "oft_rlinf"] = "openvla",
    chunk: PositiveInt | None = None,
    instruction: Text | None = None,
    camera: Text | None = None,
    unnorm_key: Text | None = None,
    resize: Literal["bicubic", "lanczos"] = "bicubic",
    center_crop: bool = False,
    gripper: Literal["continuous", "binary", "binary_negated"] = "continuous",
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0,
    lora_rank: PositiveInt = 32,
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
) -> BasePolicy:
    from sapwood.control.policies.openvla.oft_policy import OftPolicy
    from sapwood.control.policies.openvla.policy import OpenVlaOptions, OpenVlaPolicy

    if spaces.is_discrete or not spaces.cameras:
        raise InputError(f"the environment gives {spaces}, and OpenVLA needs a camera and continuous actions")
    if variant == "openvla" and chunk not in (None, 1):
        raise InputError(
            "OpenVLA gives one action at a time. Chunks need an OpenVLA-OFT model, and policy.variant=oft."
        )
    kind, chunk = (OpenVlaPolicy, 1) if variant == "openvla" else (OftPolicy, chunk or 8)
    inputs = instruction, camera, unnorm_key, resize, center_crop
    return kind(spaces, OpenVlaOptions(model, variant, chunk, *inputs, gripper, temperature, lora_rank, dtype))


def _say_nothing_is_normalized(normalize: bool) -> None:
    """True is the default, which may not have been typed, so it gets only a note."""
    message = "policy.normalize has no effect, because it applies to the state, and the environment gives only images."
    say_once(logging.INFO if normalize else logging.WARNING, message)
