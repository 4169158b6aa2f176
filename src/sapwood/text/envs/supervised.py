"""The `supervised` environment: chats to imitate, as a warm start. It goes through the same loop as any other."""

import asyncio
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from sapwood.config.base import Text
from sapwood.core.errors import InputError
from sapwood.core.records import REASONING_KEYS, Message
from sapwood.core.traits import Traits
from sapwood.text.data.chats import CHAT_COLUMNS, demonstrated_chat, template_options_of, tools_of, without_padding
from sapwood.text.data.image_column import ImageColumn
from sapwood.text.data.readers import Source, is_columnar, read_rows
from sapwood.text.data.row import Row
from sapwood.text.envs.env import Env, Holdout, Task
from sapwood.text.rollout.policy import Policy


@Traits(is_supervised=True, scores_itself=True)
class SupervisedEnv(Env):
    """Every assistant turn of each row's chat is trained on. The reward is their mean log-prob per token."""

    def __init__(
        self,
        *,
        path: Source,
        image: Text | None = None,
        image_folder: Path | None = None,
        holdout: Holdout = 0.1,
        encoding: str = "utf-8",
        split: str = "train",
    ) -> None:
        self.holdout = holdout
        self._source, self._encoding, self._split = str(path), encoding, split
        self._images = ImageColumn.of(image, image_folder, self._source)

    def tasks(self) -> list[Task]:
        tasks = []
        for place, row in read_rows(self._source, [CHAT_COLUMNS], self._encoding, self._split):
            try:
                row = without_padding(row) if is_columnar(self._source) else row
                chat = demonstrated_chat(row)
                tasks.append(_task(self._images.attach(chat, row) if self._images else chat, row))
            except InputError as error:
                raise InputError(f"{self._source}, {place}: {error}") from None
        if not tasks:
            raise InputError(f"{self._source} has no rows")
        return tasks

    async def episode(self, task: Task, policy: Policy, rng: Random) -> float:
        tools, options = task.row.get("tools", ()), task.row.get("template_options")
        turns = (policy.imitate(*turn, tools=tools, template_options=options) for turn in turns_to_learn(task))
        samples = await asyncio.gather(*turns)
        return fmean(logprob for sample in samples for logprob in sample.logprobs)


def turns_to_learn(task: Task) -> list[tuple[list[Message], Message]]:
    """Each of the assistant's turns that is trained on, after the messages before it."""
    chat = [*task.messages, {"role": "assistant", "content": task.answer, **task.row.get("reply", {})}]
    return [(chat[:i], turn) for i, turn in enumerate(chat) if turn["role"] == "assistant" and turn.get("weight") != 0]


def _task(chat: list[Message], given: Row) -> Task:
    if chat[0]["role"] == "assistant" or chat[-1]["role"] != "assistant":
        raise InputError("messages must end with an assistant's turn to learn, and can't begin with one")
    if any(message.get("weight") not in (None, 0, 1) for message in chat):
        raise InputError("a message's weight must be 0 or 1")
    reply = {key: chat[-1][key] for key in ("tool_calls", *REASONING_KEYS) if chat[-1].get(key)}
    row: dict[str, Any] = {"reply": reply | ({"weight": 0} if chat[-1].get("weight") == 0 else {})}
    row |= {"tools": tools_of(given), "template_options": template_options_of(given)}
    task = Task(chat[:-1], chat[-1]["content"], row={key: value for key, value in row.items() if value})
    if not turns_to_learn(task):
        raise InputError("there is nothing to learn: every turn of the assistant's has a weight of 0")
    return task
