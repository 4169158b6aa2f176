"""`Renderer`: runs a model's chat template, or a plain layout if it has none."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import Environment, TemplateError, meta

from sapwood.chat.image_parts import as_parts, images_of
from sapwood.chat.turn import ToolSpec
from sapwood.core.errors import InputError
from sapwood.core.records import Message

THINKING_SWITCH = "enable_thinking"
QUESTION: Message = {"role": "user", "content": "probe question"}


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the prefix that two texts, or two lists of tokens, have in common."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


class Renderer:
    def __init__(self, tokenizer: Any, switches_effort: bool = True) -> None:
        """`switches_effort` lets the thinking switch set `reasoning_effort`, in a template that has only that."""
        self._tokenizer, self._switches_effort = tokenizer, switches_effort

    @property
    def source(self) -> str:
        """The template's text. Some tokenizers have several, by name."""
        template = self._tokenizer.chat_template or ""
        return "\n".join(template.values()) if isinstance(template, dict) else template

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSpec] = (),
        options: Mapping[str, Any] | None = None,
        *,
        opens_turn: bool = True,
    ) -> str:
        if not self._tokenizer.chat_template:
            if images_of(messages):
                raise InputError("a chat with images needs a model that has a chat template")
            lines = [f"{m['role'].capitalize()}: {m['content']}" for m in messages]
            return "\n".join([*lines, "Assistant:"] if opens_turn else lines)
        given = [dict(as_parts(m) if m.get("images") or self._needs_content_parts else m) for m in messages]
        options = dict(options or {})
        if reserved := self._reserved.intersection(options):
            raise InputError(f"{min(reserved)} can't be set as an option of the chat template")
        if THINKING_SWITCH in options and self._has_short_switch:
            options.setdefault("thinking", options[THINKING_SWITCH])
        if THINKING_SWITCH in options and self._switches_effort and self._has_effort_switch:
            effort = options.get("reasoning_effort", "high") if options[THINKING_SWITCH] else "none"
            options["reasoning_effort"] = effort
        try:
            return self._tokenizer.apply_chat_template(
                given,
                tools=[{"type": "function", "function": tool.function} for tool in tools] or None,
                tokenize=False,
                add_generation_prompt=opens_turn,
                **options,
            )
        except Exception as error:  # a template is a small program that comes with the model
            raise InputError(f"the model's chat template refused the messages: {error}") from error

    def probe(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSpec] = (),
        thinking: bool = False,
        opens_turn: bool = False,
    ) -> str:
        """Renders a chat that the template may refuse, and then gives no text."""
        try:
            return self.render(messages, tools, {THINKING_SWITCH: thinking}, opens_turn=opens_turn)
        except InputError:
            return ""

    def unread(self, options: Mapping[str, Any]) -> list[str]:
        """The options that the template never reads. Thinking can be switched off without its help."""
        return [name for name in options if name != THINKING_SWITCH and not self._reads(name)]

    @property
    def has_switch(self) -> bool:
        return self._reads(THINKING_SWITCH) or self._has_short_switch or self._has_effort_switch

    def _reads(self, name: str) -> bool:
        return name in self._variables

    @cached_property
    def _variables(self) -> set[str]:
        source = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", self.source)  # a tag of transformers' own
        try:
            return meta.find_undeclared_variables(Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source))
        except TemplateError:
            return set(re.findall(r"\w+", source))  # rendering it will say what is wrong

    @cached_property
    def _has_effort_switch(self) -> bool:
        """Mistral's switch is a `reasoning_effort` of `none` or `high`."""
        if self._reads("reasoning_effort") and not self._reads(THINKING_SWITCH):
            return all(re.search(f"['\"]{effort}['\"]", self.source) for effort in ("none", "high"))
        return False

    @cached_property
    def _has_short_switch(self) -> bool:
        """DeepSeek-V3.1 calls its switch `thinking`."""
        if self._reads("thinking") and not self._reads(THINKING_SWITCH):
            with suppress(InputError):
                return len({self.render([QUESTION], (), {"thinking": is_on}) for is_on in (False, True)}) > 1
        return False

    @cached_property
    def _reserved(self) -> set[str]:
        """The arguments of the renderer itself. One of them would replace the template with the caller's own."""
        own = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*own, "self", "messages", "conversations"} - {"documents"}

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Some vision-language models' templates silently drop text that comes as a plain string."""
        with suppress(Exception):
            return "probe" not in self._tokenizer.apply_chat_template([dict(QUESTION)], tokenize=False)
        return False
