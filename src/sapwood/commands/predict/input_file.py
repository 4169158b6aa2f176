"""The file to label: its rows, and the turn that each asks for. Both come from the code that training uses."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sapwood.chat.turn import ToolSpec, Turn
from sapwood.config.choice import RewardChoice
from sapwood.core.errors import InputError
from sapwood.runs.prompting import RowTemplates
from sapwood.text.data.chats import CHAT_COLUMNS, chat_of, without_padding
from sapwood.text.data.csv_reader import COLUMN_ADVICE
from sapwood.text.data.readers import is_columnar, read_rows
from sapwood.text.data.row import Columns, Row
from sapwood.text.data.sources import HUB_PREFIX
from sapwood.text.data.version import reading_as
from sapwood.text.envs.dataset import DatasetEnv
from sapwood.text.envs.env import Task
from sapwood.text.envs.supervised import SupervisedEnv

_ADVICE = "The model's prompt needs it. Rename a column, or give another template with --prompt."
_NO_REPLY = "-"
"""Stands in for the reply of a supervised row that has none. It is never part of the prompt."""


@dataclass(frozen=True)
class Reading:
    """The `dataset` environment's options of these names."""

    encoding: str = "utf-8"
    split: str = "train"
    image_folder: Path | None = None


class InputFile:
    def __init__(self, source: str, templates: RowTemplates, reading: Reading) -> None:
        self.source = source
        self._path = source if source.startswith(HUB_PREFIX) else os.path.abspath(source)
        self._templates, self._reading = templates, reading
        self._image_folder = reading.image_folder and reading.image_folder.absolute()
        try:
            self._env = self._new_env()
        except InputError as error:
            raise InputError(with_flags(error)) from None

    def _new_env(self) -> "_Prompts | _Demonstrations":
        templates, folder = self._templates, self._image_folder
        if templates.is_supervised:
            return _Demonstrations(path=self._path, image=templates.image, image_folder=folder)
        return _Prompts(
            path=self._path,
            system=templates.system,
            prompt=templates.prompt,
            image=templates.image,
            image_folder=folder,
            reward=RewardChoice.parse({"name": "regex", "pattern": "."}),  # never called, and it needs no answer column
        )

    def rows(self) -> Iterator[tuple[str, Row]]:
        """Yields (location, row), from the start each time."""
        try:
            yield from read_rows(
                self.source, self._env.needed, self._reading.encoding, self._reading.split, keeps_cells=True
            )
        except InputError as error:
            raise InputError(with_flags(error)) from None

    def turn(self, place: str, row: Row) -> Turn:
        """Raises an `InputError` if the row makes no prompt."""
        env = self._new_env() if self._templates.image else self._env  # it keeps every image that it has read
        with reading_as(self._templates.data_version):  # which decides how a value is written in the prompt
            task = env.task(place, Row(row))
        turn = Turn(task.messages)
        if self._templates.is_supervised:
            tools = list(map(ToolSpec.of, task.row.get("tools", ())))
            return replace(turn, tools=tools, options=task.row.get("template_options", {}))
        return turn


def as_written(row: Row) -> dict[str, Any]:
    """A shard's partition columns are not among its cells."""
    return {**row.cells, **row, **row.cells} if row.cells else row


def with_flags(error: InputError) -> str:
    """The message of a reader or a template, which names a config's keys, with this command's flags instead."""
    text = str(error).replace(COLUMN_ADVICE, _ADVICE).replace("env.path", "FILE")
    text = text.replace("env.image names no column", "the model was trained without images")
    text = re.sub(r"\benv\.(prompt|system)(?= needs| can't show)", r"the \1 template", text)
    return re.sub(
        r"\benv\.(encoding|split|image_folder|prompt|system)\b", lambda x: "--" + x[1].replace("_", "-"), text
    )


class _Prompts(DatasetEnv):
    @property
    def needed(self) -> Columns:
        return self._needed_columns()

    def task(self, place: str, row: Row) -> Task:
        return self._task(place, row)


class _Demonstrations(SupervisedEnv):
    """A row in any form of supervised data. Its last reply, if it has one, is left out of the prompt."""

    needed: Columns = (("messages", "conversations", "prompt", "instruction", "input"),)

    def task(self, place: str, row: Row) -> Task:
        row = without_padding(row) if is_columnar(self._source.path, place) else row
        column = next((name for name in CHAT_COLUMNS if row.get(name) not in (None, "")), None)
        if column is None:
            column = "completion" if "prompt" in row or not ("instruction" in row or "input" in row) else "output"
            row[row.find(column) or column] = _NO_REPLY
        elif (
            column in ("messages", "conversations")
            and (chat := chat_of(row[column], column))[-1]["role"] != "assistant"
        ):
            row[row.find(column) or column] = [*chat, {"role": "assistant", "content": _NO_REPLY}]
        return self._task(place, row)
