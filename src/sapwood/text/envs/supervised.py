"""The `supervised` environment: chats to imitate, as a warm start. It goes through the same loop as any other."""

import asyncio
from pathlib import Path
from random import Random
from statistics import fmean

from sapwood.config.base import Text
from sapwood.core.errors import InputError
from sapwood.core.records import Message
from sapwood.core.traits import Traits
from sapwood.text.data.image_column import ImageColumn
from sapwood.text.data.readers import Source, chat_of, read_rows
from sapwood.text.envs.env import Env, Holdout, Task
from sapwood.text.rollout.policy import Policy


@Traits(is_supervised=True, scores_itself=True)
class SupervisedEnv(Env):
    """Every assistant turn of each row's `messages` is trained on. The reward is their mean log-prob per token."""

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
        for place, row in read_rows(self._source, [["messages"]], self._encoding, self._split):
            try:
                chat = chat_of(row.get("messages"), "messages")
                tasks.append(_task(self._images.attach(chat, row) if self._images else chat))
            except InputError as error:
                raise InputError(f"{self._source}, {place}: {error}") from None
        return tasks

    async def episode(self, task: Task, policy: Policy, rng: Random) -> float:
        chat = [*task.messages, {"role": "assistant", "content": task.answer}]
        turns = [i for i, message in enumerate(chat) if message["role"] == "assistant"]
        samples = await asyncio.gather(*(policy.imitate(chat[:i], chat[i]["content"]) for i in turns))
        return fmean(logprob for sample in samples for logprob in sample.logprobs)


def _task(chat: list[Message]) -> Task:
    if chat[0]["role"] == "assistant" or chat[-1]["role"] != "assistant":
        raise InputError("messages must end with an assistant's turn to learn, and can't begin with one")
    return Task(chat[:-1], chat[-1]["content"])
