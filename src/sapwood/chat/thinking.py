"""How a model marks its thinking, and how a reply is split into that and the answer."""

import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Thinking:
    """A reply that thinks is `open lead THOUGHT trail close gap answer_head ANSWER`."""

    open: str
    close: str
    lead: str = ""
    trail: str = ""
    gap: str = ""
    answer_head: str = ""
    """What begins an answer, but not a tool call."""

    @property
    def closing(self) -> str:
        return self.trail + self.close + self.gap

    def write(self, thought: str) -> str:
        return self.open + self.lead + thought + self.closing

    def begins(self, text: str) -> bool:
        """Whether the text starts with a mark. GLM-4.7 writes a turn with no thought as the closing one alone."""
        return text.lstrip().startswith((self.open, self.close))

    def split(self, text: str, whole: bool = True) -> tuple[str, str]:
        """The thought and the rest. With `whole=False` (streaming), only what no later token can change."""
        if not self.begins(text):
            return "", text if whole or before_any(text.lstrip(), [self.open, self.close]) else ""
        thought, ended, rest = text.lstrip().removeprefix(self.open).partition(self.close)
        return (thought if whole or ended else before_any(thought, [self.close])).strip(), rest.lstrip()

    def before_empty(self, prompt: str) -> str:
        """The prompt without the marks of a thought that it ends in."""
        return re.sub(rf"{self._empty}\Z", "", prompt)

    def after_empty(self, reply: str) -> str:
        """The reply without the empty thought that it begins with."""
        return re.sub(rf"\A{self._empty}", "", reply)

    def lacks_opening(self, text: str) -> bool:
        """Whether the text closes a thought that its prompt opened."""
        return self.close in text and not self.begins(text)

    @property
    def _empty(self) -> str:
        """A pattern for the marks of a thought with nothing in it. Either may be missing."""
        return rf"(?:{re.escape(self.open)}\s*)?(?:{re.escape(self.close)}\s*)?"

    def opened_by(self, prompt: str) -> str:
        """The end of the prompt, if that opens a thought."""
        return prompt[prompt.rindex(self.open) :] if prompt.rstrip().endswith(self.open) else ""


@dataclass(frozen=True)
class Channels(Thinking):
    """gpt-oss's Harmony format: a reply is several messages, each with a header that names its channel."""

    _HEADERS = ("<|channel|>", "to=functions.", "<|start|>")

    def begins(self, text: str) -> bool:
        return text.lstrip().startswith(self._HEADERS)

    def split(self, text: str, whole: bool = True) -> tuple[str, str]:
        """A call names its tool before or after its channel. The rest has it as the template writes it."""
        thoughts, rest, parts = list[str](), list[str](), text.split(self.close)
        for number, part in enumerate(parts, start=1):
            is_growing = not whole and number == len(parts)
            part = before_any(part, [self.close]) if is_growing else part
            header, is_headed, body = part.partition("<|message|>")
            if not self.begins(part):
                is_unsure = is_growing and any(start.startswith(part.lstrip()) for start in self._HEADERS)
                rest.append("" if is_unsure else part)
            elif is_headed and (called := re.search(r"to=functions\.[\w.-]+", header)):
                rest.append(f" {called[0]}<|channel|>commentary json<|message|>{body}")
            elif is_headed:
                (thoughts if "analysis" in header else rest).append(body)
        return "\n".join(thoughts).strip(), "\n".join(filter(None, rest))


def before_any(text: str, markers: Iterable[str]) -> str:
    """The text up to the first marker, or up to an ending that could still grow into one."""
    end = len(text)
    for marker in markers:
        starts = range(max(0, len(text) - len(marker)), len(text))
        partial = (start for start in starts if marker.startswith(text[start:]))
        end = min(end, text.index(marker) if marker in text else next(partial, end))
    return text[:end]
