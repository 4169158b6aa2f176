"""The `dataset` environment: one task for each row of the user's file."""

import json
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from sapwood.config.base import Text
from sapwood.config.choice import RewardChoice
from sapwood.core.errors import InputError
from sapwood.core.limits import check_size
from sapwood.core.records import Message
from sapwood.rewards.matching import as_number, comparable
from sapwood.rewards.weighted import needs_answer
from sapwood.text.data.chats import chat_of
from sapwood.text.data.image_column import ImageColumn
from sapwood.text.data.readers import Source, read_rows
from sapwood.text.data.row import Row, Template
from sapwood.text.envs.env import Holdout, SingleTurnEnv, Task

log = logging.getLogger(__name__)

MAX_PROMPT_SIZE = 4_000_000
"""A longer prompt fits no model, and tokenizing it to find that out would take seconds for each episode."""
_EXACT_MATCH = RewardChoice(name="exact_match")


class DatasetEnv(SingleTurnEnv):
    def __init__(
        self,
        *,
        path: Source,
        system: str | None = None,
        prompt: str | None = None,
        answer: Text | None = None,
        image: Text | None = None,
        image_folder: Path | None = None,
        choices: Annotated[tuple[Annotated[Text, Field(min_length=1)], ...], Field(min_length=2)] | None = None,
        reward: RewardChoice = _EXACT_MATCH,
        holdout: Holdout = 0.25,
        encoding: str = "utf-8",
        split: str = "train",
    ) -> None:
        super().__init__(reward, holdout, choices)
        self._labels = choices
        self._source, self._encoding, self._split = str(path), encoding, split
        self._system, self._prompt, self._answer = (
            None if text is None else Template(text, f"env.{option}")
            for option, text in (("system", system), ("prompt", prompt), ("answer", answer))
        )
        self._needs_answer, self._reward_traits = needs_answer(reward), reward.traits
        self._images = ImageColumn.of(image, image_folder, self._source)
        if self._prompt and not self._prompt.fields and not image:
            raise InputError(f"env.prompt has no {{column}} in it, so every task would be {prompt!r}")

    def tasks(self) -> list[Task]:
        templates = [template for template in (self._system, self._prompt, self._answer) if template]
        needed: list[Sequence[str]] = [[name] for template in templates for name in template.fields]
        if not self._prompt:
            needed.append(["prompt", "messages"])
        if not self._answer and self._needs_answer:
            needed.append(["answer"])
        if self._images:
            needed.append([self._images.name])
        tasks = []
        for place, row in read_rows(self._source, needed, self._encoding, self._split):
            try:
                tasks.append(self._task(row))
            except InputError as error:
                raise InputError(f"{self._source}, {place}: {error}") from None
        if not tasks:
            raise InputError(f"{self._source} has no rows")
        if self._labels and self._answer and not self._needs_answer:
            _warn_of_other_answers(tasks, self._labels)
        return tasks

    def _task(self, row: Row) -> Task:
        prompt = self._prompt.text(row) if self._prompt else _own_prompt(row)
        if isinstance(prompt, str) and not prompt.strip():
            raise InputError("the prompt is empty")
        system = self._system.text(row) if self._system else None
        check_size([system, prompt], MAX_PROMPT_SIZE, "the prompt")
        if re.search("[\\ud800-\\udfff]", json.dumps([system, prompt], ensure_ascii=False, default=str)):
            raise InputError("the prompt holds half of a character (a lone surrogate), as text cut in mid-emoji does")
        if system is not None and not isinstance(prompt, str) and prompt[0]["role"] == "system":
            raise InputError("the messages have a system turn, and env.system would add a second")
        if self._answer:
            row[row.find("answer") or "answer"] = self._answer.value(row)
        if self._needs_answer:
            self._check_answer(row.get("answer"))
        if self._images:
            prompt = self._images.attach(Task(prompt).messages, row)
        return Task(prompt, row.get("answer"), system, row)

    def _check_answer(self, answer: Any) -> None:
        """A task that no reply can get right would only waste samples and lower the score."""
        reward, traits = self.reward_choice, self._reward_traits
        if answer is None or not comparable(answer) or (isinstance(answer, float) and math.isnan(answer)):
            raise InputError(f"there is no answer, and {reward.name} needs one")
        if isinstance(answer, dict | list) and traits.answer in ("text", "number"):
            raise InputError(f"the answer {answer!r:.60} is not text or a number, as {reward.name} needs")
        if traits.answer == "number" and as_number(answer) is None:
            raise InputError(f"the answer {answer!r} is not a number")
        scores = (reward.bind()(label, {"answer": answer})["correct"] for label in self._labels or ())
        if traits.is_match and self._labels and not any(scores):
            raise InputError(f"the answer {answer!r} is not one of env.choices ({', '.join(self._labels)})")


def _warn_of_other_answers(tasks: Sequence[Task], choices: Sequence[str]) -> None:
    """Warns of answers outside `choices`. It is no error, since a custom reward may relate the two in any way."""
    if others := [task.answer for task in tasks if str(task.answer) not in choices]:
        message = "%d of %d answers, such as %.60r, are not among env.choices as typed. Does your reward allow for it?"
        log.warning(message, len(others), len(tasks), others[0])


def _own_prompt(row: Row) -> str | list[Message]:
    column = "messages" if row.get("prompt") is None else "prompt"
    value = row.get(column)
    if value is None:
        raise InputError(f"there is no prompt or messages among {', '.join(row)}. Set env.prompt to a template.")
    if column == "prompt" and isinstance(value, str | int | float):
        return str(value)
    chat = chat_of(value, column)
    # In `prompt` it is the start of the reply. In `messages` it is a whole one, as in supervised data.
    if chat[-1]["role"] == "assistant" and (column == "messages" or len(chat) == 1 or chat[-1].get("tool_calls")):
        raise InputError(
            f"{column} ends with the assistant's turn, which is the one to sample. Move it to `answer`. To have its "
            "text continued, put the chat in `prompt`."
        )
    return chat
