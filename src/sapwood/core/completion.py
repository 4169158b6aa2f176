"""A reply's thinking: how the sampler ends it, and how a reward tells it from the answer."""

import re
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Thought:
    """The thinking that a reply may begin with: `open ... trail close gap`. A constraint applies to what follows it.

    `open` is empty if the prompt has it. After `budget` tokens, a thought that is still open is closed.
    """

    open: str
    trail: str
    close: str
    gap: str
    budget: int | None = None

    @property
    def closing(self) -> str:
        return self.trail + self.close + self.gap


class Completion(str):
    """The whole reply, with any thinking tag that the prompt opened. A reply cut off in mid-thought has no answer."""

    thinking: str
    answer: str

    def __new__(cls, text: str, thinking: str = "", answer: str | None = None) -> Self:
        completion = super().__new__(cls, text)
        completion.thinking, completion.answer = thinking, str(text) if answer is None else answer
        return completion


def answer_of(completion: str) -> str:
    """The reply without its thinking. Plain text comes from no known model, so any family's tags are looked for."""
    if isinstance(completion, Completion):
        return completion.answer
    *thoughts, rest = re.split(r"</think>|\[/THINK]|<channel\|>|<\|channel\|>final<\|message\|>", completion)
    return rest.lstrip() if thoughts else "" if re.match(r"\s*(<think>|\[THINK]|<\|channel)", rest) else rest
