"""Tables of text, and the short forms of names, prompts and replies that go in their cells."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from sapwood.chat.calls.any_format import calls_in
from sapwood.core.completion import answer_of
from sapwood.core.records import Message
from sapwood.system.secrets import hide_secrets
from sapwood.system.streams import plain

Table = list[list[str]]
"""The first row has the headings, which may all be empty."""
Block = Table | str
"""A table, or a sentence, which is the caption of any table that follows."""


def excerpt(text: str, length: int) -> str:
    text = " ".join(hide_secrets(text).split())
    return text if len(text) <= length else text[:length] + "…"


def shortened(text: str, width: int) -> str:
    """One line of at most `width` terminal cells. The middle is cut, since similar texts often differ at the end."""
    text = plain(" ".join(text.split()))
    if cell_len(text) <= width:
        return text
    head, tail = set_cell_size(text[:width], (width - 1) // 2), set_cell_size(text[: -width - 1 : -1], width // 2)
    return f"{head.rstrip()}…{tail.rstrip()[::-1]}"


def shown_prompt(messages: Sequence[Message]) -> str:
    return excerpt(str(messages[-1]["content"]).strip().rpartition("\n")[2], 60)


def shown_reply(text: str) -> str:
    return excerpt(gist(text), 80)


def gist(reply: str) -> str:
    """A reply without its thinking. Of a tool call, only the arguments are kept: the rest is boilerplate."""
    text = answer_of(reply) or reply
    return " ".join(made.arguments for made in calls_in(text)) or text
