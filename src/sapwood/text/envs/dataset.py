"""The `dataset` environment: one task for each row of the user's file."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import Field, PlainValidator, TypeAdapter

from sapwood.config.base import Text
from sapwood.config.choice import RewardChoice
from sapwood.core.errors import InputError
from sapwood.core.limits import check_size
from sapwood.core.records import Message
from sapwood.core.values import as_text, plain
from sapwood.rewards.weighted import needs_answer
from sapwood.text.data.chats import chat_in, chat_of
from sapwood.text.data.image_column import ImageColumn
from sapwood.text.data.row import Columns, Row, Template, column_text
from sapwood.text.data.sources import Source
from sapwood.text.data.version import is_version_1
from sapwood.text.envs.answer_check import AnswerCheck
from sapwood.text.envs.auto_choices import find_choices
from sapwood.text.envs.env import Holdout, SingleTurnEnv, Task
from sapwood.text.envs.row_env import RowEnv, RowSource

log = logging.getLogger(__name__)

MAX_PROMPT_SIZE = 4_000_000
"""A longer prompt fits no model, and tokenizing it to find that out would take seconds for each episode."""
_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
EXACT_MATCH = RewardChoice(name="exact_match")
HOLDOUT = 0.25
AUTO: Final = "auto"
_LISTED = TypeAdapter[Any](Annotated[tuple[Annotated[Text, Field(min_length=1)], ...], Field(min_length=2)] | None)


def _listed_or_auto(given: Any) -> Any:
    """As a plain union, a wrong list would also get an error for not being `auto`."""
    if not isinstance(given, str):
        return _LISTED.validate_python(given)
    if given != AUTO:
        raise ValueError(f"give a list, such as [yes, no], or auto, and not {given!r:.60}")
    return AUTO


Choices = Annotated[tuple[str, ...] | Literal["auto"] | None, PlainValidator(_listed_or_auto)]


class DatasetEnv(RowEnv, SingleTurnEnv):
    def __init__(
        self,
        *,
        path: Source,
        system: str | None = None,
        prompt: str | None = None,
        answer: Text | None = None,
        image: Text | None = None,
        image_folder: Path | None = None,
        choices: Choices = None,
        reward: RewardChoice = EXACT_MATCH,
        holdout: Holdout = HOLDOUT,
        encoding: str = "utf-8",
        split: str = "train",
        test_path: Source | None = None,
        test_split: Text | None = None,
        test_encoding: str | None = None,
        test_image_folder: Path | None = None,
    ) -> None:
        super().__init__(reward, holdout)
        self._system, self._prompt, self._answer = (
            None if text is None else Template(text, f"env.{option}")
            for option, text in (("system", system), ("prompt", prompt), ("answer", answer))
        )
        self._needs_answer = needs_answer(reward)
        self._images = ImageColumn.of(image, image_folder, str(path))
        self._source = RowSource(str(path), encoding, split, self._needed_columns())
        if self._prompt and not self._prompt.fields and not image:
            raise InputError(f"env.prompt has no {{column}} in it, so every task would be {prompt!r}")
        self._set_test_file(test_path, test_split, test_encoding, HOLDOUT)
        self._set_test_images(image, test_image_folder, image_folder)
        listed = find_choices(self._source, self.test_source, self._answer) if choices == AUTO else choices
        self._choices, self._answer_check = listed, AnswerCheck(reward, listed)
        self._labels = listed

    @property
    def listed_choices(self) -> Sequence[str] | None:
        """`env.choices`, with the training file's answers in place of `auto`."""
        return self._labels

    def _needed_columns(self) -> Columns:
        templates = [template for template in (self._system, self._prompt, self._answer) if template]
        needed: list[Sequence[str]] = [[name] for template in templates for name in template.fields]
        if not self._prompt:
            needed.append(["prompt", "messages"])
        if not self._answer and self._needs_answer:
            needed.append(["answer"])
        if self._images:
            needed.append([self._images.name])
        return needed

    def stream_tasks(self) -> Iterator[Task]:
        tasks = super().stream_tasks()
        if self._labels and self._answer and not self._needs_answer:
            return _warning_of_other_answers(tasks, self._labels)
        return tasks

    def _task(self, place: str, row: Row) -> Task:
        prompt = _filled(self._prompt, row) if self._prompt else _own_prompt(row)
        system = self._system.text(row) if self._system else None
        _check_prompt(system, prompt)
        if system is not None and not isinstance(prompt, str) and prompt[0]["role"] == "system":
            raise InputError("the messages have a system turn, and env.system would add a second")
        if self._answer:
            row[row.find("answer") or "answer"] = self._answer.value(row)
        answer = row.get("answer")
        if self._needs_answer:
            self._answer_check(answer)
        if self._images:
            prompt = self._images.attach(Task(prompt).messages, row)
        if type(answer) is not str and not is_version_1():
            with suppress(InputError):  # bytes that are not text, which a custom reward may read
                answer = plain(answer)
        return Task(prompt, answer, system, row)


def _warning_of_other_answers(tasks: Iterator[Task], choices: Sequence[str]) -> Iterator[Task]:
    """Warns of answers outside `choices`. It is no error, since a custom reward may relate the two in any way."""
    total, others, example = 0, 0, None
    for task in tasks:
        total += 1
        if isinstance(task.answer, list | bytes) or as_text(task.answer) not in choices:
            others, example = others + 1, example if others else task.answer
        yield task
    if others:
        message = "%d of %d answers, such as %.60r, are not among env.choices as typed. Does your reward allow for it?"
        log.warning(message, others, total, example)


def _check_prompt(system: str | None, prompt: str | list[Message]) -> None:
    if isinstance(prompt, str) and (not prompt or prompt.isspace()):
        raise InputError("the prompt is empty")
    text = (system or "") + (prompt if isinstance(prompt, str) else _encode(prompt))
    if len(text) > MAX_PROMPT_SIZE // 8:  # or it is under the limit, however many values it has
        check_size([system, prompt], MAX_PROMPT_SIZE, "the prompt")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            "the prompt holds half of a character (a lone surrogate), as text cut in mid-emoji does"
        ) from None


def _filled(template: Template, row: Row) -> str | list[Message]:
    """A template that is a single field may name a list of messages."""
    if template.only_field and (chat := chat_in(template.value(row), template.only_field)):
        return _chat(chat, template.only_field)
    return template.text(row)


def _own_prompt(row: Row) -> str | list[Message]:
    column = "messages" if row.get("prompt") is None else "prompt"
    value = row.get(column)
    if value is None:
        raise InputError(f"there is no prompt or messages among {', '.join(row)}. Set env.prompt to a template.")
    value = chat_in(value, column) or value
    return _chat(value, column) if column == "messages" or isinstance(value, list | dict) else column_text(value)


def _chat(value: Any, column: str) -> list[Message]:
    chat = chat_of(value, column)
    # In `prompt` it is the start of the reply. In `messages` it is a whole one, as in supervised data.
    if chat[-1]["role"] == "assistant" and (column != "prompt" or len(chat) == 1 or chat[-1].get("tool_calls")):
        raise InputError(
            f"{column} ends with the assistant's turn, which is the one to sample. Move it to `answer`. To have its "
            "text continued, put the chat in `prompt`."
        )
    return chat
