"""The `meta` folder of a LeRobot data set, in the formats v2.0, v2.1 and v3.0."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, ValidationError

from sapwood.control.demonstrations.fingerprint import visible_files
from sapwood.core.errors import InputError
from sapwood.system.files import read_text

VERSIONS = ("v2.0", "v2.1", "v3.0")
_LFS_POINTER = b"version https://git-lfs"
_VIDEO_FIELDS = ("chunk_index", "file_index", "from_timestamp")


class Feature(BaseModel):
    dtype: str
    shape: tuple[int, ...] = ()
    info: dict[str, Any] | None = None

    @property
    def is_camera(self) -> bool:
        is_depth = any(value for key, value in (self.info or {}).items() if key.endswith("is_depth_map"))
        return self.dtype in ("image", "video") and not is_depth

    @property
    def is_numeric(self) -> bool:
        return self.dtype.startswith(("float", "int", "uint", "bool"))


class Info(BaseModel):
    """The fields of `meta/info.json` that reading needs."""

    codebase_version: str
    fps: float = Field(gt=0, allow_inf_nan=False)
    total_episodes: int
    features: dict[str, Feature]
    chunks_size: int = 1000
    video_path: str | None = None


@dataclass(frozen=True)
class Clip:
    """Where one camera's video of an episode is."""

    file: Path
    start_seconds: float


@dataclass(frozen=True)
class ListedEpisode:
    length: int
    clips: dict[str, Clip]


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Names the file in any error that its absence or its content causes."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        require_downloaded(file)
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"can't read {file}: {cause}") from None


def require_downloaded(file: Path) -> None:
    try:
        with file.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
    except OSError as error:
        raise InputError(f"can't read {file}: {error.strerror}. Is the data set's download complete?") from None
    if start == _LFS_POINTER:
        raise InputError(f"{file} is a Git LFS pointer, and not the data. Run `git lfs pull` in the data set.")
    if not start:
        raise InputError(f"{file} is empty. Is the data set's download complete?")


def read_info(folder: Path) -> Info:
    if not (file := folder / "meta/info.json").exists():
        near = [folder.parent] * (folder.parent / "meta/info.json").exists()
        near += [
            found.parents[1] for depth in ("*", "*/*") for found in visible_files(folder, f"{depth}/meta/info.json")
        ]
        hint = f" Did you mean {near[0]}?" if near else ""
        raise InputError(f"{folder} is not a LeRobot data set, since it has no meta/info.json.{hint}")
    with reading(file):
        fields = json.loads(read_text(file))
        if (version := fields["codebase_version"]) not in VERSIONS:
            raise InputError(
                f"{folder} has LeRobot's format {version}, and only {', '.join(VERSIONS)} can be read. Convert it with "
                "lerobot's scripts."
            )
        try:
            return Info.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{file}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def read_tasks(folder: Path, info: Info) -> dict[int, str]:
    """Each task's text, by its `task_index`."""
    is_v3 = info.codebase_version == "v3.0"
    with reading(file := folder / ("meta/tasks.parquet" if is_v3 else "meta/tasks.jsonl")):
        rows = pq.read_table(file).to_pylist() if is_v3 else _json_lines(file)
        # The text is a pandas index, which early writers of v3.0 left unnamed.
        tasks: dict[int, Any] = {
            _whole(row, "task_index"): row.get("task", row.get("__index_level_0__")) for row in rows
        }
    if wrong := [number for number, text in tasks.items() if not isinstance(text, str)]:
        raise InputError(f"{file}: task {wrong[0]} has no text")
    return tasks


def read_episodes(folder: Path, info: Info, videos: Sequence[str]) -> dict[int, ListedEpisode]:
    """By `episode_index`, with the clips of these columns."""

    def clip(row: dict[str, Any], key: str) -> Clip:
        if is_v3:
            chunk, number, start = (row[f"videos/{key}/{field}"] for field in _VIDEO_FIELDS)
            place = {"chunk_index": chunk, "file_index": number}
        else:
            number, start = _whole(row, "episode_index"), 0
            place = {"episode_chunk": number // max(info.chunks_size, 1), "episode_index": number}
        try:
            return Clip(folder / (info.video_path or "{video_path}").format(video_key=key, **place), float(start))
        except (LookupError, AttributeError):
            raise InputError(f"{folder}/meta/info.json: can't fill in the video_path {info.video_path}") from None

    is_v3, episodes = info.codebase_version == "v3.0", {}
    names = ["episode_index", "length", *(f"videos/{key}/{field}" for key in videos for field in _VIDEO_FIELDS)]
    for file in visible_files(folder, "meta/episodes/*/*.parquet") if is_v3 else [folder / "meta/episodes.jsonl"]:
        with reading(file), pq.ParquetFile(file) if is_v3 else nullcontext() as table:
            for row in table.read(names).to_pylist() if table else _json_lines(file):
                clips = {key: clip(row, key) for key in videos}
                episodes[_whole(row, "episode_index")] = ListedEpisode(_whole(row, "length"), clips)
    if len(episodes) != info.total_episodes:
        raise InputError(
            f"{folder}: meta/info.json counts {info.total_episodes} episodes, and meta/episodes lists {len(episodes)}. "
            "Its download is incomplete, or its recording ended without `finalize()`."
        )
    if not episodes:
        raise InputError(f"{folder} holds no episodes")
    return episodes


def _whole(row: dict[str, Any], key: str) -> int:
    if not isinstance(row[key], int):
        raise ValueError(f"{key} must be an integer, not {row[key]!r}")
    return row[key]


def _json_lines(file: Path) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        try:
            rows += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError):
            raise InputError(f"{file}, line {number}: not a JSON object") from None
    return rows
