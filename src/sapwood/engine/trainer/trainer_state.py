"""`trainer_state.pt`: all that a trainer saves besides its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sapwood.core.errors import InputError
from sapwood.system.format_version import current_fields, with_version

_FILE = "trainer_state.pt"


@dataclass(frozen=True)
class TrainerState:
    base: str
    """The fingerprint of the base model."""
    version: int
    adam: dict[str, dict[str, Tensor]]
    value_head: dict[str, Tensor]


def write_fields(fields: Mapping[str, Any], folder: Path) -> None:
    with (folder / _FILE).open("wb") as file:
        try:
            torch.save(with_version(fields), file)
        except RuntimeError as error:  # torch reports a full disk this way
            raise OSError(f"{file.name}: {error.__context__ or error}") from error


def read_fields(folder: Path) -> dict[str, Any]:
    if not (folder / _FILE).is_file():
        raise InputError(f"{folder} has no {_FILE}")
    return current_fields(torch.load(folder / _FILE, map_location="cpu", weights_only=True), folder)


def read_state(folder: Path, base: str, base_name: str) -> TrainerState:
    """Refuses a state that was not trained from the model whose fingerprint is `base`."""
    fields = read_fields(folder)
    if fields.get("base") != base:
        raise InputError(f"{folder} was trained from other base weights than those of {base_name}")
    return TrainerState(**fields)
