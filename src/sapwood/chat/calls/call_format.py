"""`CallFormat`: the text around a model's tool calls, and how the calls are read out of a reply."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sapwood.chat.calls.arguments import Json, Python, Syntax, loose
from sapwood.chat.calls.schemas import ArgumentTypes
from sapwood.chat.turn import ToolCall, ToolSpec

PROBE_ID = "probe0id0"  # Mistral's template wants nine letters and digits
"""Stands for any call id, where a format has one."""
ID_FIELD = r',\s*"id":\s*"\w*"'
"""A call id, which some models write after the arguments. It is ignored, since the endpoint assigns the ids."""
_ID_FIELD = re.compile(ID_FIELD)
MAX_MALFORMED = 16
"""After this many malformed calls, the rest of a reply is text. Each may have been searched to the reply's end."""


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
    def openings(self) -> list[str]:
        """Llama, whose call is a bare object, may put a tag before it and a `type` in it."""
        if not self.open.lstrip().startswith("{"):
            return [self.open]
        objects = self.open, self.open.replace("{", '{"type": "function", ', 1)
        return [tag + start for tag in ("<|python_tag|>", "") for start in objects]

    def is_opened_in(self, text: str) -> bool:
        return any(re.search(_pattern(opening), text) for opening in self.openings)

    def before_calls(self, text: str) -> str:
        """The prefix of a streaming reply that can't turn out to be part of a tool call."""
        found = self._begun.search(text)
        return text[: found.start()] if found else text

    @cached_property
    def _begun(self) -> re.Pattern[str]:
        """An opening with any spacing, or as much of one as the text ends with."""
        spelt = (map(re.escape, "".join(opening.split())) for opening in self.openings)
        return re.compile("|".join(first + "".join(rf"\s*+(?:{x}|\Z)" for x in rest) for first, *rest in spelt))

    def read(self, text: str, tools: Sequence[ToolSpec] = ()) -> tuple[str, list[ToolCall]]:
        """Returns the text outside the tool calls, and the calls. A truncated or malformed call stays text."""
        types = defaultdict(ArgumentTypes, {tool.name: ArgumentTypes(tool.parameters.body) for tool in tools})
        odd = "".join(f"{re.escape(name)}|" for name in sorted(types, reverse=True) if re.search(r"[^\w.-]", name))
        named = rf"\s*+({odd}[\w.-]++)\s*+{_pattern(self.middle)}\s*+"
        joined, close = _pattern(self.joint or self.close + self.open) + named, _pattern(self.close)
        start = re.compile(f"(?:{'|'.join(map(_pattern, self.openings))}){named}")
        further, closing = re.compile(rf"\s*+{joined}"), re.compile(rf"\s*+{close}")
        calls, outside, taken, searched, malformed = list[ToolCall](), "", 0, 0, 0
        while malformed < MAX_MALFORMED and (head := start.search(text, searched)):
            end = None
            cursor: re.Match[str] | None = head
            while cursor and (found := self.syntax.read(text, cursor.end(), types[cursor[1]], f"{joined}|{close}")):
                calls.append(ToolCall(cursor[1], found[0]))
                end = own_id.end() if (own_id := _ID_FIELD.match(text, found[1])) else found[1]
                cursor = further.match(text, end)
            malformed += cursor is not None
            if end is None:
                searched = head.end()
            else:
                closed, is_cut_in_close = closing.match(text, end), self.close.startswith(text[end:])
                outside += text[taken : head.start()]
                taken = searched = len(text) if is_cut_in_close else closed.end() if closed else end
        return outside + text[taken:], calls


def _pattern(literal: str) -> str:
    return loose(literal).replace(PROBE_ID, r"\w+")


FALLBACK = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)
