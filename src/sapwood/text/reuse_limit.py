"""The memory that a run gives to activation reuse. That may change a step's rounding, so a resumed run keeps it."""

import json
import logging
from pathlib import Path
from typing import Literal

from sapwood.core.errors import InputError
from sapwood.engine.model.base_model import Model
from sapwood.system.files import write_atomically
from sapwood.system.format_version import current_fields, with_version
from sapwood.system.memory import REUSE_LIMIT_FILE, machine_bytes

log = logging.getLogger(__name__)


def reuse_limit(model: Model, gb: float | Literal["auto"], folder: Path | None) -> int:
    """In bytes: what was configured, or what the run in `folder` chose before, or a new choice that is stored there."""
    if gb != "auto":
        if gb * 1e9 > machine_bytes():
            raise InputError(
                f"model.activation_cache_gb is {gb:g}, and this machine has {machine_bytes() / 1e9:.1f} GB"
            )
        return round(gb * 1e9)
    spare, stored = model.backend.reusable_bytes(), _read(folder / REUSE_LIMIT_FILE) if folder else None
    if stored is not None and stored <= spare:
        return stored
    limit = spare // 2  # the rest is for rewards and other programs
    if stored and model.device.type == "cpu":
        log.warning(
            "This run kept up to %.1f GB of the sampler's activations, and now has room for %.1f GB. It goes on with "
            "that, so its rounding may differ. To insist, set model.activation_cache_gb=%s.",
            *(stored / 1e9, limit / 1e9, stored / 1e9),
        )
    if folder and model.device.type == "cpu":
        write_atomically(folder / REUSE_LIMIT_FILE, json.dumps(with_version({"activation_cache_bytes": limit})) + "\n")
    return limit


def _read(path: Path) -> int | None:
    if not path.exists():
        return None
    try:
        return max(0, int(current_fields(json.loads(path.read_bytes()), path.parent)["activation_cache_bytes"]))
    except InputError:  # the format is from a newer version, which is not damage
        raise
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise InputError(f"{path} is damaged: it is not as Sapwood wrote it. Delete it to go on.") from None
