"""Matches an environment's cameras with a checkpoint's, and prepares their frames for the vision tower."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from sapwood.control.envs.spaces import Spaces, short_name
from sapwood.control.notices import say_once
from sapwood.core.errors import InputError


def match_cameras(
    spaces: Spaces, slots: Sequence[str], rename_map: Mapping[str, str], chosen: Mapping[str, str | None] | None
) -> dict[str, str]:
    """The checkpoint's camera (its slot) for each of the environment's that is used, in the checkpoint's order.

    Those in `chosen` go where it says, then others go by name, and the rest take the free slots in order.
    """
    matched: dict[str, str | None] = {}
    for given, slot in (chosen or {}).items():
        if (camera := _find(given, spaces.cameras)) is None:
            raise InputError(f"policy.cameras names {given}, and the environment has {list(spaces.cameras)}")
        matched[camera] = slot and _find(slot, slots)
        if slot is not None and not matched[camera]:
            raise InputError(f"policy.cameras names {slot}, and the checkpoint has {list(slots)}")
        if slot and list(matched.values()).count(matched[camera]) > 1:
            raise InputError(f"policy.cameras gives {slot} two cameras")
    for camera in spaces.cameras:
        slot = _find(rename_map.get(_find(camera, list(rename_map)) or "", camera), slots)
        if camera not in matched and slot and slot not in matched.values():
            matched[camera] = slot
    free = [slot for slot in slots if slot not in matched.values() and "empty_camera" not in slot]
    left = [camera for camera in spaces.cameras if camera not in matched]
    if len(left) > len(free):
        raise InputError(
            f"the checkpoint has the cameras {list(slots)}, and none is left for {left[len(free)]}. "
            "Give it one in policy.cameras, or null there to leave it out."
        )
    matched |= zip(left, free, strict=False)
    used = {camera: slot for slot in slots for camera in matched if matched[camera] == slot}
    for camera in used:
        if (shape := spaces.observations[camera])[2] != 3:
            raise InputError(f"the model takes RGB frames, and {camera} has the shape {list(shape)}")
    if left:
        say_once(logging.INFO, f"Cameras matched by order: {', '.join(f'{name} is {used[name]}' for name in left)}.")
    if masked := free[len(left) :]:
        names = ", ".join(masked)
        say_once(logging.WARNING, f"The environment has no camera for the checkpoint's {names}: it is masked.")
    return used


def _find(name: str, keys: Sequence[str]) -> str | None:
    """`wrist`, `images.wrist` and `observation.images.wrist` are one name."""
    return name if name in keys else next((key for key in keys if short_name(key) == short_name(name)), None)


def pixel_values(frames: Tensor, side: int) -> Tensor:
    """uint8 [rows, height, width, 3] to [rows, 3, side, side] in [-1, 1], centred on black with its aspect kept."""
    pixels = frames.permute(0, 3, 1, 2).to(torch.float32) / 255
    if (size := pixels.shape[2:]) != (side, side):
        height, width = (max(int(length / (max(size) / side)), 1) for length in size)
        pixels = nn.functional.interpolate(pixels, (height, width), mode="bilinear")
        top, left = (side - height) // 2, (side - width) // 2
        pixels = nn.functional.pad(pixels, (left, side - width - left, top, side - height - top))
    return pixels * 2 - 1
