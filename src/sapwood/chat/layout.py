"""`Layout`: the text of a chat in one template: up to the assistant's turn, part of the way into it, or through it."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from sapwood.chat.control_tokens import Escaper
from sapwood.chat.dialect import Dialect, control_tokens, learn_dialect, reply_marks
from sapwood.chat.history import (
    for_template,
    reasoning_of,
    with_thought_apart,
    with_thought_placed,
    without_reasoning,
)
from sapwood.chat.renderer import QUESTION, THINKING_SWITCH, Renderer, shared_length
from sapwood.chat.turn import ToolSpec
from sapwood.config.sections import ChatConfig
from sapwood.core.errors import InputError
from sapwood.core.records import Message

log = logging.getLogger(__name__)

Options = Mapping[str, Any]
_MARK = "a_mark_that_no_template_rewrites"


@lru_cache(maxsize=256)  # a message may name an option that a client made up
def warn_once(message: str) -> None:
    log.warning("%s", message)


class Layout:
    def __init__(
        self,
        renderer: Renderer,
        added: Collection[str],
        special: Collection[str],
        eos: Collection[str],
        config: ChatConfig,
    ) -> None:
        """`added` are the tokenizer's added tokens, `special` and `eos` among them."""
        self.renderer, self._is_first_version = renderer, config.version == 1
        self.dialect: Dialect = learn_dialect(renderer, added, eos, json_only=self._is_first_version)
        controls = () if self._is_first_version else control_tokens(renderer, self.dialect, added, {*special, *eos})
        self.controls = frozenset(controls).difference(config.allowed_special)
        self.escaper = Escaper(self.controls, reply_marks(self.dialect, self.controls))

    def asking(self, messages: Sequence[Message], tools: Sequence[ToolSpec], options: Options) -> str:
        """The prompt for the assistant's next turn."""
        return self._render(messages, tools, options, True)

    def answering(
        self, messages: Sequence[Message], reply: Message, tools: Sequence[ToolSpec], options: Options
    ) -> tuple[str, str]:
        """The prompt, and the same text with `reply` after it, as the template writes that turn."""
        marks, asked = self.dialect.thinking, self.asking(messages, tools, options)
        if len(reply.get("tool_calls") or ()) > 1 and self.dialect.calls.joint is None:
            raise InputError("a turn has several tool calls, and this model's template writes one in a turn")
        whole = self._through(asked, messages, reply, tools, options)
        start = asked if marks.answer_head else marks.before_empty(asked)
        start = start[: shared_length(start, whole)]
        apart = with_thought_apart({**reply, "content": reply.get("content") or ""}, self.dialect, self.opened)
        if (thought := reasoning_of(apart).strip()) and not marks.split(whole[len(start) :])[0]:
            plain = self._through(asked, messages, without_reasoning(apart), tools, options)
            if "".join(plain.split()) == "".join(whole.split()):  # the template drops even this turn's thought
                whole = start + marks.write(self.escaper.reply(thought)) + marks.after_empty(plain[len(start) :])
        if options.get(THINKING_SWITCH) is False and not marks.answer_head:
            asked += marks.closing if marks.opened_by(asked) else ""
            if thought:
                warn_once(
                    "enable_thinking is false, and a turn has reasoning. It is trained as the template writes it."
                )
            elif not whole.startswith(asked):  # the template leaves out the empty thought that its prompts end in
                whole = asked + marks.after_empty(whole[len(start) :])
        return asked if whole.startswith(asked) else start, whole

    def continuing(self, messages: Sequence[Message], tools: Sequence[ToolSpec], options: Options) -> tuple[str, str]:
        """The prompt that ends with the last message, unfinished; and the mark of any thought that this leaves open."""
        *before, prefill = messages
        if prefill["role"] != "assistant" or prefill.get("tool_calls") or not before:
            raise InputError("only the assistant's text can be continued, so the chat must end with it")
        marks, text = self.dialect.thinking, prefill.get("content") or ""
        if not text and (thought := reasoning_of(prefill)):
            text = marks.open + marks.lead + thought
        if not text or (text.lstrip().startswith(marks.open) and marks.close not in text):
            asked = self.asking(before, tools, options)
            asked = marks.before_empty(asked) + self.escaper.reply(text.lstrip()) if text else asked
            return asked, marks.open + marks.lead if text else marks.opened_by(asked)
        _, whole = self.answering(before, {**prefill, "content": text + _MARK}, tools, options)
        if _MARK not in whole:
            raise InputError("the model's chat template doesn't write the message that is to be continued")
        return whole.rpartition(_MARK)[0], ""

    def _through(
        self, asked: str, messages: Sequence[Message], reply: Message, tools: Sequence[ToolSpec], options: Options
    ) -> str:
        """A template may rewrite earlier turns once a reply follows. They stay as the model sees them, in `asked`."""
        whole = self._render([*messages, reply], tools, options, False)
        if whole.startswith(asked):
            return whole
        marked = [*messages[:-1], {**messages[-1], "content": _MARK, "images": None}]
        _, found, opening = self.asking(marked, tools, options).rpartition(_MARK)
        if not (found and asked.endswith(opening)):
            return whole
        return asked.removesuffix(opening) + self._render([*marked, reply], tools, options, False).partition(_MARK)[2]

    def _render(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], options: Options, opens_turn: bool
    ) -> str:
        if tools and self.dialect.is_unknown:
            warn_once("The chat template writes tool calls in an unknown form, so the model is asked for generic ones.")
        tools = [replace(tool, definition=self.escaper.value(tool.function)) for tool in tools]
        options = {name: self.escaper.value(x) if name == "documents" else x for name, x in options.items()}
        chat = for_template([self.escaper.message(self._normalized(x)) for x in messages], tools, self.dialect)
        text = self.renderer.render(chat, tools if self.dialect.lists_tools else (), options, opens_turn=opens_turn)
        for message in chat:
            word = re.search("[A-Za-z0-9]+", message["content"]) if isinstance(message["content"], str) else None
            if word and message["role"] != "assistant" and word[0] not in text:
                warn_once(f"The chat template leaves out a {message['role']} message where this chat has one.")
        return text

    def _normalized(self, message: Message) -> Message:
        """Drops the nulls that a table of messages is padded with, and puts any thought in its place."""
        message = {"content": ""} | {key: value for key, value in message.items() if value is not None}
        if self._is_first_version:
            return message
        if message["role"] == "developer" and "developer" not in self.renderer.source:
            return message | {"role": "system"}
        return with_thought_placed(message, self.dialect, self.opened) if message["role"] == "assistant" else message

    @cached_property
    def opened(self) -> str:
        """The mark with which the template opens a thought in the prompt, if it does."""
        return self.dialect.thinking.opened_by(self.renderer.probe([QUESTION], thinking=True, opens_turn=True))
