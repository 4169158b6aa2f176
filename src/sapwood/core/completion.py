"""A reply's thinking: how the sampler ends it, and how a reward tells it from the answer."""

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
    """The reply without its thinking. Plain text comes from no known model, so its tags are taken to be `<think>`."""
    if isinstance(completion, Completion):
        return completion.answer
    _, ended, rest = completion.rpartition("</think>")
    return rest.lstrip() if ended else "" if completion.lstrip().startswith("<think>") else completion
