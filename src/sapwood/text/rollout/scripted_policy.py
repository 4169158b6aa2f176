"""`ScriptedPolicy`: a function plays the model, to test an environment or to write demonstrations."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sapwood.chat.image_parts import without_images
from sapwood.chat.prompt import Prompt
from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import Turn
from sapwood.core.errors import InputError
from sapwood.core.records import Call, Message, Sample, SamplingParams, Watcher
from sapwood.text.rollout.policy import Policy

Player = Callable[[Sequence[Message]], str]


class _ByteTokenizer:
    """A byte-level tokenizer with only the methods that `ChatTemplate` needs."""

    chat_template = None

    def encode(self, text: str, **options: Any) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: list[int], **options: Any) -> str:
        return bytes(tokens).decode()

    def get_added_vocab(self) -> dict[str, int]:
        return {}


class _TextOnlyTemplate(ChatTemplate):
    def refuse_unread(self, options: Mapping[str, Any], source: str) -> None:
        """The options are for the template of a real model."""

    def prepare(self, turn: Turn, previous: Call | None = None) -> Prompt:
        """Leaves images out of the tokens. They stay in `messages`, for the scripted `player`."""
        words = replace(turn, messages=without_images(turn.messages), options={})
        return replace(super().prepare(words, previous), messages=tuple(turn.messages))


class ScriptedPolicy(Policy):
    """`player` maps a chat to the reply's text, for every role. The text must fit a turn's `choices` or `regex`."""

    def __init__(self, player: Player) -> None:
        super().__init__(None, _TextOnlyTemplate(_ByteTokenizer()), SamplingParams(), 0, None)  # type: ignore[arg-type]
        self._player = player

    @property
    def model_name(self) -> str:
        return "scripted"

    async def sample(self, prompt: Prompt, params: SamplingParams, watcher: Watcher | None = None) -> Sample:
        text = self._player(prompt.messages)
        if text not in (params.choices or [text]) or (params.regex and not re.fullmatch(params.regex, text)):
            raise InputError(f"the model could not have said {text!r}: it is held to {params.choices or params.regex}")
        sample = Sample((), (), (), text, "stop")
        self.calls.append(Call(prompt.messages, (), sample, 1.0, 0))
        self.last_reply = text
        return sample
