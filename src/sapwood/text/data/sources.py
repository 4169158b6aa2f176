"""What `env.path` names: a hub data set, a file, or the shards in a folder or a glob."""

import logging
import mimetypes
import os
import re
from pathlib import Path, PurePath
from typing import Annotated, Any, Self
from urllib.parse import unquote

from pydantic import BeforeValidator

from sapwood.config.base import locate
from sapwood.config.permissions import permit_files
from sapwood.core.errors import InputError
from sapwood.text.data.streams import DECOMPRESSORS

log = logging.getLogger(__name__)

HUB_PREFIX = "hf://"
_TEXT_FORMATS = {".csv": "csv", ".tsv": "csv", ".txt": "csv", ".json": "json", ".jsonl": "json", ".ndjson": "json"}
_FORMATS = {text + packed: name for text, name in _TEXT_FORMATS.items() for packed in ("", *DECOMPRESSORS)}
_FORMATS |= {".parquet": "parquet", ".xlsx": "excel"}
SUFFIXES = tuple(_FORMATS)
KINDS = "a .csv, .tsv, .json or .jsonl file (or its .gz, .bz2, .xz or .zst), or a .parquet or .xlsx file"
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_SPLIT_NAMES = {"training": "train", "testing": "test", "valid": "validation", "val": "validation"}
_SPLITS = ("train", "test", "validation", "dev", "eval", *_SPLIT_NAMES)


def _locate_source(path: Any) -> Any:
    if str(path).startswith(HUB_PREFIX):
        permit_files("read hub data sets with the server's account")
        return path
    return str(locate(path)) if isinstance(path, str | Path) else path


Source = Annotated[str, BeforeValidator(_locate_source)]


class HeldOutSplit(str):
    """The split of a test file. By default it is `test`, if the source has splits."""

    is_default = False

    @classmethod
    def of(cls, name: str | None) -> Self:
        split = cls("test" if name is None else name)
        split.is_default = name is None
        return split


def is_default_split(split: str) -> bool:
    """Whether a source that has no splits is read whole. A split that the user named must exist."""
    return split.is_default if isinstance(split, HeldOutSplit) else split == "train"


def data_suffix(name: str | PurePath) -> str | None:
    """The one of `SUFFIXES` that a file's name ends with, such as `.jsonl.gz`."""
    return next(filter(str(name).lower().endswith, SUFFIXES), None)


def format_of(path: Path) -> str | None:
    return _FORMATS.get(data_suffix(path) or "")


def is_sharded(source: str) -> bool:
    """Whether it is a folder or a glob. A file that exists is itself, whatever characters its name has."""
    return os.path.isdir(source) or (not os.path.exists(source) and bool(re.search(r"[*?[]", _pattern(source))))


def folder_of(source: str) -> Path:
    """A folder itself, a file's folder, or the folder in which a glob begins."""
    return next(path for path in (Path(source), *Path(source).parents) if os.path.isdir(path))


def _pattern(source: str) -> str:
    return str(Path(source).relative_to(folder_of(source)))


def shards_of(source: str, split: str) -> list[Path]:
    """The data files of one split, in sorted order. Hidden files, `_SUCCESS`, a README and the like are not data."""
    folder, is_glob = folder_of(source), not os.path.isdir(source)
    try:
        found = sorted(folder.glob(re.sub(r"\*\*$", "**/*", _pattern(source)) if is_glob else "**/*"))
    except ValueError as error:
        raise InputError(f"{source} is not a glob that can be read: {error}") from None
    # A broken link is a missing shard, and `**` doesn't enter a linked folder. Neither may go unmentioned.
    files = [x for x in found if (x.is_file() or x.is_symlink()) and not _is_metadata(x.relative_to(folder))]
    shards = list(filter(format_of, files))
    if not shards:
        raise InputError(f"{source} has no data file. Each must be {KINDS}.")
    if odd := [path.name for path in files if not format_of(path) and not _is_image(path)]:
        log.warning("Left out of %s, as not data files: %d, such as %s.", source, len(odd), odd[0])
    shards = _of_split(shards, source, split, is_glob)
    if other := next((path for path in shards if format_of(path) != format_of(shards[0])), None):
        raise InputError(
            f"{source} has data in several formats ({shards[0].name}, {other.name}), which may be copies of each "
            f"other. Name the files with a glob, such as {folder}/*{data_suffix(shards[0])}."
        )
    return shards


def _is_metadata(path: Path) -> bool:
    return any(part.startswith((".", "_", "~$")) for part in path.parts) or bool(_NOT_DATA.fullmatch(path.name))


def _is_image(path: Path) -> bool:
    return (mimetypes.guess_type(path.name)[0] or "").startswith("image/")


def _of_split(shards: list[Path], source: str, split: str, is_glob: bool) -> list[Path]:
    """A word in a file's path names its split, as on the hub. A glob must itself match only one."""
    folder, wanted = folder_of(source), _SPLIT_NAMES.get(split.lower(), split.lower())
    words = re.compile(rf"(?<![a-z])({'|'.join((re.escape(wanted), *_SPLITS))})(?![a-z])")
    splits: dict[str, list[Path]] = {}
    for path in shards:
        word = words.search(str(path.relative_to(folder)).lower())
        splits.setdefault(_SPLIT_NAMES.get(word[0], word[0]) if word else "", []).append(path)
    is_default, is_test = is_default_split(split), isinstance(split, HeldOutSplit)
    if len(splits) == 1 and is_default and (is_glob or "" in splits):
        return shards
    listed = ", ".join(f"{paths[0].name} is of {name or 'none'}" for name, paths in splits.items())
    if wanted not in splits:
        raise InputError(f"env.split is {split}, and no file in {source} is of that split: {listed}")
    if "" in splits or (is_glob and is_default and len(splits) > 1):
        raise InputError(f"{source} would mix splits: {listed}. Name the files of one with a glob.")
    subsets = sorted({path.parent for path in splits[wanted] if "=" not in path.parent.name})
    if len(subsets) > 1 and not is_glob:
        raise InputError(f"{source} has {split} files in both {subsets[0]} and {subsets[1]}. Name one, or use a glob.")
    if len(splits) > 1 and not is_test:
        log.warning("Only the %s split of %s is read. env.split chooses it.", split, source, extra={"label": "note"})
    return splits[wanted]


def partition_columns(shard: Path) -> dict[str, Any]:
    """The columns that Spark and pandas write as folders named `column=value`. `shard` is a relative path."""
    columns: dict[str, Any] = {}
    for name, _, text in (part.partition("=") for part in shard.parent.parts if "=" in part):
        value = int(text) if re.fullmatch(r"0|-?[1-9][0-9]*", text) else unquote(text)
        columns[unquote(name)] = None if text == "__HIVE_DEFAULT_PARTITION__" else value
    return columns
