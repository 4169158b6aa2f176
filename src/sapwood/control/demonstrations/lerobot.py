"""`LeRobotEpisodes`: a LeRobot data set. Opening it checks its files and numbers, and frames are decoded on demand."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sapwood.control.demonstrations.columns import (
    ACTION,
    checked_numbers,
    episode_rows,
    match_columns,
    report_clipping,
    report_unused,
    steps_out_of_bounds,
)
from sapwood.control.demonstrations.fingerprint import visible_files
from sapwood.control.demonstrations.frames import MODES, embedded_pictures, stacked, video_pictures
from sapwood.control.demonstrations.lerobot_metadata import (
    read_episodes,
    read_info,
    read_tasks,
    reading,
    require_downloaded,
)
from sapwood.control.envs.driver import Arrays
from sapwood.control.envs.spaces import Spaces, encode_instruction, is_camera
from sapwood.core.errors import InputError
from sapwood.system.extras import require_extra
from sapwood.system.progress import note_progress

log = logging.getLogger(__name__)

_INDEX_COLUMNS = ("episode_index", "frame_index", "task_index", "timestamp")


@dataclass(frozen=True)
class _Location:
    number: int
    file: Path
    rows: range


class LeRobotEpisodes:
    def __init__(self, folder: Path, spaces: Spaces, chosen: Mapping[str, str]) -> None:
        self._folder, self._spaces, self._info = folder, spaces, read_info(folder)
        features = {name: x for name, x in self._info.features.items() if name not in (*_INDEX_COLUMNS, "index")}
        numeric = [name for name, feature in features.items() if feature.is_numeric]
        frames = [name for name, feature in features.items() if feature.is_camera]
        columns = match_columns(folder, spaces, numeric, frames, chosen)
        self._cameras = {part: column for part, column in columns.items() if is_camera(part)}
        self._numbers = {part: column for part, column in columns.items() if not is_camera(part)}
        self._videos = [column for column in self._cameras.values() if features[column].dtype == "video"]
        self._check_cameras()

        self._listed, self._tasks = read_episodes(folder, self._info, self._videos), read_tasks(folder, self._info)
        for file in sorted({clip.file for episode in self._listed.values() for clip in episode.clips.values()}):
            require_downloaded(file)
        self._locations = self._locate()
        unused = [name for name in features if name not in columns.values()]
        if "instruction" in spaces.observations:
            self._instructions = {number: encode_instruction(text) for number, text in self._tasks.items()}
        else:
            unused += [f"the text of {len(self._tasks)} tasks"] * (len(self._tasks) > 1)
        report_unused(folder, unused)
        first = self[0]  # a codec that is missing shows now, and not in the first step
        self._step_bytes = sum(part[0].nbytes for part in first.values())

    def __len__(self) -> int:
        return len(self._locations)

    @property
    def decoded_bytes(self) -> int:
        return self._step_bytes * sum(len(location.rows) for location in self._locations)

    def __getitem__(self, place: int) -> Arrays:
        """An episode's observations and `action`, with a row for each step."""
        location = self._locations[place]
        embedded = [column for column in self._cameras.values() if column not in self._videos]
        with reading(location.file):
            names = [*_INDEX_COLUMNS, *self._numbers.values(), *embedded]
            table = _read_rows(location.file, names, location.rows)
            arrays = self._checked_numbers(location.file, table)
            for part, column in self._cameras.items():
                if clip := self._listed[location.number].clips.get(column):
                    seconds = clip.start_seconds + _array(table, "timestamp").ravel().astype(float)
                    pictures = video_pictures(clip.file, seconds.tolist(), self._info.fps)
                else:
                    where = f"{location.file}: {column} of episode {location.number}"
                    pictures = embedded_pictures(table[column].to_pylist(), where)
                arrays[part] = stacked(pictures, len(table), self._spaces.observations[part])
            if "instruction" in self._spaces.observations:
                arrays["instruction"] = np.stack([self._instructions[n] for n in _array(table, "task_index").ravel()])
        return arrays

    def _check_cameras(self) -> None:
        if self._videos:
            require_extra("av", "demonstrations")
        for part, column in self._cameras.items():
            height, width, channels = self._spaces.observations[part]
            if channels not in MODES:
                raise InputError(f"the environment's {part} has {channels} channels, and a data set's frames have 3")
            shape = self._info.features[column].shape
            if (height, width) not in (shape[:2], shape[1:]):  # some data sets list the channels first
                log.warning("%s: %s is resized from %s to %s.", self._folder, column, shape, (height, width, channels))

    def _checked_numbers(self, file: Path, table: pa.Table) -> Arrays:
        return {
            part: checked_numbers(file, column, part, _array(table, column), self._spaces)
            for part, column in self._numbers.items()
        }

    def _locate(self) -> list[_Location]:
        """Finds the episodes in the data files themselves, as lerobot does, and checks everything but their frames."""
        found: dict[int, _Location] = {}
        clipped = 0
        for file in visible_files(self._folder, "data/*/*.parquet"):
            with reading(file):
                if not len(table := _read_rows(file, [*_INDEX_COLUMNS, *self._numbers.values()])):
                    continue
                clipped += steps_out_of_bounds(self._checked_numbers(file, table)[ACTION], self._spaces)
                numbers, steps, tasks = (_array(table, name).ravel() for name in _INDEX_COLUMNS[:3])
            if unknown := set(tasks.tolist()) - self._tasks.keys():
                raise InputError(f"{file} has the task_index {min(unknown)}, which meta/tasks does not list")
            for rows in episode_rows(numbers):
                if (number := int(numbers[rows.start])) not in self._listed:
                    raise InputError(f"{file} holds episode {number}, which meta/episodes does not list")
                if number in found:
                    raise InputError(f"episode {number} is in two places: in {found[number].file}, and again in {file}")
                if len(rows) != (length := self._listed[number].length):
                    raise InputError(
                        f"{file} has {len(rows)} steps of episode {number}, and meta/episodes says {length}"
                    )
                if (np.diff(steps[rows.start : rows.stop]) != 1).any():
                    raise InputError(f"{file}: the steps of episode {number} are not in the order of frame_index")
                found[number] = _Location(number, file, rows)
            note_progress()
        if missing := self._listed.keys() - found.keys():
            raise InputError(
                f"{self._folder}/data lacks {len(missing)} of the {len(self._listed)} episodes, beginning with episode "
                f"{min(missing)}. Finish the download, or make a smaller data set with lerobot-edit-dataset."
            )
        report_clipping(self._folder, clipped, sum(episode.length for episode in self._listed.values()))
        return [found[number] for number in sorted(found)]


def _read_rows(file: Path, columns: Sequence[str], rows: range | None = None) -> pa.Table:
    """Reads only the row groups that hold `rows`."""
    with pq.ParquetFile(file) as parquet:
        if missing := [name for name in columns if name not in parquet.schema_arrow.names]:
            raise InputError(f"{file} has no column {missing[0]}")
        names = list(dict.fromkeys(columns))
        if rows is None:
            return parquet.read(names)
        edges = np.cumsum([0, *(parquet.metadata.row_group(n).num_rows for n in range(parquet.num_row_groups))])
        if rows.stop > edges[-1]:
            raise InputError(f"{file} has changed since the run began")
        first, last = np.searchsorted(edges, [rows[0], rows[-1]], side="right") - 1
        return parquet.read_row_groups(range(first, last + 1), names).slice(rows.start - edges[first], len(rows))


def _array(table: pa.Table, name: str) -> NDArray[Any]:
    """[rows, numbers], from a column of numbers or of lists, however deeply nested."""
    values = table[name].combine_chunks()
    while True:
        values = getattr(values, "storage", values)  # the `datasets` library stores a matrix as an extension type
        if values.null_count:
            raise ValueError(f"{name} has empty cells")
        if not hasattr(values.type, "value_type"):
            return values.to_numpy(zero_copy_only=False).reshape(len(table), -1)
        if len(values.value_lengths().unique()) > 1:
            raise ValueError(f"the rows of {name} differ in length")
        values = values.flatten()
