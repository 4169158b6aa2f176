"""The starter configs of `sapwood init`: the checkout's `configs/`, which a wheel carries inside the package."""

import re
from pathlib import Path

from sapwood.core.errors import InputError, suggest
from sapwood.system.files import write_atomically


def templates() -> dict[str, Path]:
    """The starter configs, by file name without the suffix."""
    packaged = Path(__file__).parents[1] / "configs"
    folder = packaged if packaged.is_dir() else Path(__file__).parents[3] / "configs"
    return {path.stem: path for path in sorted(folder.rglob("*")) if path.suffix in (".yaml", ".toml")}


def summary(path: Path) -> str:
    """The first sentence of the config's opening comment."""
    return path.read_text("utf-8").partition("\n")[0].removeprefix("# ").partition(". ")[0].rstrip(".")


def write_template(name: str, folder: Path) -> list[Path]:
    """Writes the configs that a starter needs, then the starter, overwriting nothing. Returns the paths in order."""
    known = templates()
    stem = re.sub(r"\.(yaml|toml)$", "", name)
    if stem not in known:
        raise InputError(f"unknown template {name!r}. {suggest(stem, known)} A folder goes after the template's name.")
    text = known[stem].read_text("utf-8").replace("../../runs/", "runs/")
    path = folder / known[stem].name
    if path.exists() and path.read_bytes() != text.encode():
        raise InputError(f"{path} already exists, and is left as it is. Move it, or name another folder.")
    needed = re.findall(r"(?:extends: |init_from: runs/)(\w+)", text)
    earlier = [written for other in needed for written in write_template(other, folder)]
    write_atomically(path, text)
    return [*earlier, path]
