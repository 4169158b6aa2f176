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
from sapwood.text.data.readers import is_columnar
from sapwood.text.data.row import Row
from sapwood.text.data.sources import Source
from sapwood.text.envs.env import Holdout, Task
from sapwood.text.envs.row_env import RowEnv, RowSource
from sapwood.text.rollout.policy import Policy

_HOLDOUT = 0.1


@Traits(is_supervised=True, scores_itself=True)
class SupervisedEnv(RowEnv):
    """Every assistant turn of each row's chat is trained on. The reward is their mean log-prob per token."""

    def __init__(
        self,
        *,
        path: Source,
        image: Text | None = None,
        image_folder: Path | None = None,
        holdout: Holdout = _HOLDOUT,
        encoding: str = "utf-8",
        split: str = "train",
        test_path: Source | None = None,
        test_split: Text | None = None,
        test_encoding: str | None = None,
        test_image_folder: Path | None = None,
    ) -> None:
        self.holdout = holdout
        self._source = RowSource(str(path), encoding, split, [CHAT_COLUMNS])
        self._images = ImageColumn.of(image, image_folder, str(path))
        self._set_test_file(test_path, test_split, test_encoding, _HOLDOUT)
        self._set_test_images(image, test_image_folder, image_folder)

    def _task(self, place: str, row: Row) -> Task:
        row = without_padding(row) if is_columnar(self._source.path, place) else row
        chat = demonstrated_chat(row)
        return _task(self._images.attach(chat, row) if self._images else chat, row)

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
    last = chat[-1]
    row: dict[str, Any] = {}
    if max(map(len, chat)) > 2:  # a message has more than its role and content
        _check_weights(chat)
        reply = {key: last[key] for key in ("tool_calls", *REASONING_KEYS) if last.get(key)}
        if reply := reply | ({"weight": 0} if last.get("weight") == 0 else {}):
            row["reply"] = reply
    if len(given) > 1:  # it has more columns than its chat
        extras = {"tools": tools_of(given), "template_options": template_options_of(given)}
        row |= {key: value for key, value in extras.items() if value}
    return Task(chat[:-1], last["content"], row=row)


def _check_weights(chat: list[Message]) -> None:
    if any(message.get("weight") not in (None, 0, 1) for message in chat):
        raise InputError("a message's weight must be 0 or 1")
    if all(message.get("weight") == 0 for message in chat if message["role"] == "assistant"):
        raise InputError("there is nothing to learn: every turn of the assistant's has a weight of 0")
