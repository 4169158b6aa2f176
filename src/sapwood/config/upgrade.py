"""Opens a config that an earlier release saved, so that its run goes on as it began.

A saved config spells out every key. If it lacks one, it is older than that key, whose default may not be how it ran.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sapwood.config.syntax import read_config_file


def values_before_keys(saved: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By section, each key that `saved` lacks and whose default is not how it ran, with the value that is."""
    before: dict[str, dict[str, Any]] = {}
    if (model := saved.get("model", {})).get("lora_rank") is not None:  # an action policy has no such keys
        experts, routers = (False, "linear") if model["lora_rank"] and model.get("lora_mlp", True) else ("auto", False)
        before["model"] = {"lora_experts": experts, "lora_routers": routers}
        before["chat"] = {"version": 1}
        before["data"] = {"version": 1}
    if saved.get("engine"):
        before["loop"] = {"tis_cap": None}
    return {
        section: lacking
        for section, values in before.items()
        if (lacking := {key: value for key, value in values.items() if key not in saved.get(section, {})})
    }


def read_saved_config(path: Path) -> dict[str, Any]:
    saved = read_config_file(path)
    return saved | {section: saved.get(section, {}) | keys for section, keys in values_before_keys(saved).items()}
