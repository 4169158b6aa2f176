"""`CallFormat`: the text around a model's tool calls, and how the calls are read out of a reply."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sapwood.chat.calls.arguments import Json, Python, Syntax, loose
from sapwood.chat.turn import ToolCall, ToolSpec

PROBE_ID = "probe0id0"  # Mistral's template wants nine letters and digits
"""Stands for any call id, where a format has one."""
ID_FIELD = r',\s*"id":\s*"\w*"'
"""A call id, which some models write after the arguments. It is ignored, since the endpoint assigns the ids."""


@dataclass(frozen=True)
class CallFormat:
    """Calls are written `open NAME middle ARGUMENTS (joint NAME middle ARGUMENTS)* close`."""

    open: str
    middle: str
    joint: str | None
    """None where a turn holds one call at most."""
    close: str
    syntax: Syntax = field(default_factory=Json)

    def write(self, calls: Sequence[ToolCall]) -> str:
        """For a template that doesn't write calls itself."""
        assert isinstance(self.syntax, Json | Python)
        joint = self.joint or f"{self.close}\n{self.open}"
        written = (call.name + self.middle + self.syntax.write(call.arguments) for call in calls)
        return self.open + joint.join(written) + self.close

    @cached_property
    def _openings(self) -> list[str]:
        """Llama, whose call is a bare object, may put a tag before it and a `type` in it."""
        if not self.open.lstrip().startswith("{"):
            return [self.open]
        objects = self.open, self.open.replace("{", '{"type": "function", ', 1)
        return [tag + start for tag in ("<|python_tag|>", "") for start in objects]

    def is_opened_in(self, text: str) -> bool:
        return any(re.search(_pattern(opening), text) for opening in self._openings)

    def before_calls(self, text: str) -> str:
        """The prefix of a streaming reply that can't turn out to be part of a tool call."""
        openings = ["".join(opening.split()) for opening in self._openings]
        for found in re.finditer("|".join(re.escape(opening[0]) for opening in openings), text):
            rest = "".join(text[found.start() :].split(maxsplit=max(map(len, openings))))
            if any(opening.startswith(rest[: len(opening)]) for opening in openings):
                return text[: found.start()]
        return text

    def read(self, text: str, tools: Sequence[ToolSpec] = ()) -> tuple[str, list[ToolCall]]:
        """Returns the text outside the tool calls, and the calls. A truncated or malformed call stays text."""
        calls, rest, schemas = list[ToolCall](), "", {tool.name: tool.parameters.body for tool in tools}
        odd = "".join(f"{re.escape(name)}|" for name in sorted(schemas, reverse=True) if re.search(r"[^\w.-]", name))
        named = rf"\s*({odd}[\w.-]++)\s*{_pattern(self.middle)}\s*"
        joined, close = _pattern(self.joint or self.close + self.open) + named, _pattern(self.close)
        start = re.compile(f"(?:{'|'.join(map(_pattern, self._openings))}){named}")
        further, closing = re.compile(rf"\s*{joined}"), re.compile(rf"\s*{close}")
        while head := start.search(text):
            end = None
            cursor: re.Match[str] | None = head
            while cursor:
                if not (found := self.syntax.read(text, cursor.end(), schemas.get(cursor[1], {}), f"{joined}|{close}")):
                    break
                calls.append(ToolCall(cursor[1], found[0]))
                end = found[1] + (len(own_id[0]) if (own_id := re.match(ID_FIELD, text[found[1] :])) else 0)
                cursor = further.match(text, end)
            if end is None:
                rest, text = rest + text[: head.end()], text[head.end() :]
            else:
                closed, is_cut_in_close = closing.match(text, end), self.close.startswith(text[end:])
                rest += text[: head.start()]
                text = "" if is_cut_in_close else text[closed.end() if closed else end :]
        return rest + text, calls


def _pattern(literal: str) -> str:
    return loose(literal).replace(PROBE_ID, r"\w+")


FALLBACK = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)
