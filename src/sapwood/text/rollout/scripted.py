"""`ScriptedPolicy`: a function in the model's place, to test an environment or to write chats for a warm start."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sapwood.chat.template import ChatTemplate, Prompt
from sapwood.chat.turn import Turn
from sapwood.core.errors import InputError
from sapwood.core.records import Call, Message, Sample, SamplingParams, Watcher
from sapwood.text.rollout.policy import Policy

Player = Callable[[Sequence[Message]], str]


class _Bytes:
    """As much of a tokenizer as a template needs."""

    chat_template = None

    def encode(self, text: str, **options: Any) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: list[int], **options: Any) -> str:
        return bytes(tokens).decode()

    def get_added_vocab(self) -> dict[str, int]:
        return {}


class _AnyChat(ChatTemplate):
    def prepare(self, turn: Turn, previous: Call | None = None) -> Prompt:
        """Only the player looks at images."""
        words = [{key: value for key, value in message.items() if key != "images"} for message in turn.messages]
        return replace(super().prepare(replace(turn, messages=words), previous), messages=tuple(turn.messages))


class ScriptedPolicy(Policy):
    """`player` maps a chat to the reply's text, for every role. It is held to a turn's `choices` or `regex`."""

    def __init__(self, player: Player) -> None:
        super().__init__(None, _AnyChat(_Bytes()), SamplingParams(), 0, None)  # type: ignore[arg-type]
        self._player = player

    async def sample(self, prompt: Prompt, params: SamplingParams, watcher: Watcher | None = None) -> Sample:
        text = self._player(prompt.messages)
        if text not in (params.choices or [text]) or (params.regex and not re.fullmatch(params.regex, text)):
            raise InputError(f"the model could not have said {text!r}: it is held to {params.choices or params.regex}")
        sample = Sample((), (), (), text, "stop")
        self.calls.append(Call(prompt.messages, (), sample, 1.0, 0))
        return sample
