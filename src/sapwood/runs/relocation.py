"""Follows a project that was moved with its run: a saved config's paths are absolute, and so is its `output_dir`."""

import os
from collections.abc import Mapping
from glob import iglob
from pathlib import Path
from typing import Any

from sapwood.config.row_file import is_row_file
from sapwood.config.saving import texts_of


def moved_paths(saved: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """By dotted key, the new value of each path that is gone, and is now at the same place relative to the run.

    A copy of a run reads its own copy of `env.rows`, even while the first is still there.
    """
    old, new = saved.get("output_dir"), str(folder.resolve())
    if not isinstance(old, str) or old == new:
        return {}
    texts = {key: text for key, text in texts_of(saved).items() if os.path.isabs(text) and key != "output_dir"}
    there = {key: os.path.normpath(os.path.join(new, os.path.relpath(text, old))) for key, text in texts.items()}
    return {key: there[key] for key, x in texts.items() if (is_row_file(x) or not _exists(x)) and _exists(there[key])}


def _exists(text: str) -> bool:
    """Also of a glob of shards, and of the file in `file.py:name` or `file.py@task`."""
    head, is_code, _ = text.rpartition(".py")
    return os.path.exists(text) or any(iglob(text)) or bool(is_code and os.path.isfile(f"{head}.py"))
