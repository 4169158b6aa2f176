"""How a model writes thinking and tool calls, learnt from its chat template, and how a reply is read back."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from sapwood.chat.turn import Reply, ToolCall, ToolSpec
from sapwood.core.errors import InputError
from sapwood.core.records import Message

_PROBE = ToolSpec("probe_tool")
_PROBE_ARGUMENTS = {"probe_key": "probe_value"}
_PROBE_ID = "probe0id0"  # Mistral's template wants nine letters and digits
_ID_FIELD = r',\s*"id":\s*"\w*"'
"""A call id, which some models write after the arguments. It is ignored, since the endpoint assigns the ids."""


@dataclass(frozen=True)
class CallFormat:
    """Calls are written `open NAME middle ARGUMENTS (joint NAME middle ARGUMENTS)* close`."""

    open: str
    middle: str
    joint: str | None
    """None where a turn holds one call at most."""
    close: str

    def write(self, calls: Sequence[ToolCall]) -> str:
        joint = self.joint or f"{self.close}\n{self.open}"
        return self.open + joint.join(call.name + self.middle + call.arguments for call in calls) + self.close

    def before_calls(self, text: str) -> str:
        """The prefix of a streaming reply that can't turn out to be part of a tool call."""
        opening = "".join(self.open.split())
        for found in re.finditer(re.escape(opening[0]), text):
            if opening.startswith("".join(text[found.start() :].split())[: len(opening)]):
                return text[: found.start()]
        return text

    def read(self, text: str) -> tuple[str, list[ToolCall]]:
        """Returns the text outside the tool calls, and the calls. A truncated or malformed call stays text."""
        calls, rest = list[ToolCall](), ""
        named = rf"\s*([\w.-]+)\s*{_loose_pattern(self.middle)}\s*"
        start = re.compile(_loose_pattern(self.open) + named)
        further = re.compile(rf"\s*{_loose_pattern(self.joint or self.close + self.open)}{named}")
        while head := start.search(text):
            end = None
            cursor: re.Match[str] | None = head
            while cursor and (found := _json_at(text, cursor.end())):
                calls.append(ToolCall(cursor[1], found))
                end = cursor.end() + len(found)
                end += len(own_id[0]) if (own_id := re.match(_ID_FIELD, text[end:])) else 0
                cursor = further.match(text, end)
            if end is None:
                rest, text = rest + text[: head.end()], text[head.end() :]
            else:
                closed = re.compile(rf"\s*{_loose_pattern(self.close)}").match(text, end)
                is_cut_in_close = self.close.startswith(text[end:])
                rest += text[: head.start()]
                text = "" if is_cut_in_close else text[closed.end() if closed else end :]
        return rest + text, calls


FALLBACK = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)

Render = Callable[[Sequence[Message], Sequence[ToolSpec]], str]


def learn_call_format(render: Render) -> CallFormat | None:
    """None if the template ignores tools, or writes their arguments as anything but JSON."""
    question = {"role": "user", "content": "probe question"}
    function = {"name": _PROBE.name, "arguments": _PROBE_ARGUMENTS}
    call = {"id": _PROBE_ID, "type": "function", "function": function}

    def pieces(count: int) -> list[str]:
        try:
            plain = render([question, {"role": "assistant", "content": "\N{SNOWMAN}"}], [_PROBE])
            text = render([question, {"role": "assistant", "content": "", "tool_calls": [call] * count}], [_PROBE])
        except InputError:
            return []
        before, _, after = plain.rpartition("\N{SNOWMAN}")
        if _PROBE.name not in before:
            return []
        text = text[_common_prefix_length(before, text) :]
        text = text[: len(text) - _common_prefix_length(after[::-1], text[::-1])]
        return re.split(f"{_PROBE.name}|{re.escape(json.dumps(_PROBE_ARGUMENTS))}", re.sub(_ID_FIELD, "", text))

    one, two = pieces(1), pieces(2)
    if len(one) != 3 or not one[0].strip():
        return None
    return CallFormat(one[0], one[1], two[2] if len(two) == 5 else None, one[2])


def _common_prefix_length(one: str, other: str) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _loose_pattern(literal: str) -> str:
    """A pattern for `literal` with any spacing between its words and punctuation, and any call id."""
    return r"\s*".join(r"\w+" if part == _PROBE_ID else re.escape(part) for part in re.findall(r"\w+|\S", literal))


def _json_at(text: str, start: int) -> str | None:
    try:
        return text[start : json.JSONDecoder().raw_decode(text, start)[1]]
    except (ValueError, RecursionError):
        return None


THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ReplyReader:
    """Parses a reply into reasoning, content and tool calls. With the defaults, all text is content."""

    may_think: bool = False
    is_thinking: bool = False
    """Whether the prompt ends in an open `<think>` tag."""
    calls: CallFormat | None = None
    max_calls: int | None = None

    def read(self, text: str, whole: bool = True) -> Reply:
        """With `whole=False` (streaming), returns only what no later token can change, and no tool calls."""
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
        """Whether the reply has a tool call that is truncated or malformed."""
        return self.calls is not None and "".join(self.calls.open.split()) in "".join(reply.content.split())


def before_any(text: str, markers: Iterable[str]) -> str:
    """The text up to the first marker, or up to an ending that could still grow into one."""
    end = len(text)
    for marker in markers:
        starts = range(max(0, len(text) - len(marker)), len(text))
        partial = (start for start in starts if marker.startswith(text[start:]))
        end = min(end, text.index(marker) if marker in text else next(partial, end))
    return text[:end]
