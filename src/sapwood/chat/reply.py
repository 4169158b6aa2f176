"""Reads sampled text as a reply: its thinking, its content and its tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass

from sapwood.chat.formats import CallFormat
from sapwood.chat.turn import Reply

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ReplyReader:
    """With its defaults, all text is content."""

    may_think: bool = False
    is_thinking: bool = False
    """The prompt has already opened the thinking."""
    calls: CallFormat | None = None
    max_calls: int | None = None

    def read(self, text: str, whole: bool = True) -> Reply:
        """Of a text that is not yet `whole`, it gives only what no later token can change, and no tool calls."""
        reasoning = ""
        if self.is_thinking or (self.may_think and text.lstrip().startswith(THINK)):
            reasoning, ended, text = text.lstrip().removeprefix(THINK).partition(END_THINK)
            if not (whole or ended):
                reasoning = "" if THINK.startswith(reasoning) else before_any(reasoning, [END_THINK])
            reasoning, text = reasoning.strip(), text.lstrip()
        elif self.may_think and not whole and THINK.startswith(text.lstrip()):
            return Reply()
        if self.calls is None:
            return Reply(text, reasoning)
        if not whole:
            return Reply(self.calls.before_calls(text).rstrip(), reasoning)
        content, calls = self.calls.read(text)
        return Reply(content.rstrip() if calls else text, reasoning, tuple(calls[: self.max_calls]))

    def has_broken_call(self, reply: Reply) -> bool:
        """Whether it began a call that is cut off or malformed."""
        return self.calls is not None and "".join(self.calls.open.split()) in "".join(reply.content.split())


def before_any(text: str, markers: Iterable[str]) -> str:
    """The text up to the first marker, or up to an ending that could still grow into one."""
    end = len(text)
    for marker in markers:
        starts = range(max(0, len(text) - len(marker)), len(text))
        partial = (start for start in starts if marker.startswith(text[start:]))
        end = min(end, text.index(marker) if marker in text else next(partial, end))
    return text[:end]
