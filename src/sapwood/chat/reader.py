"""`ReplyReader`: parses what a model sampled into its reasoning, content and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.chat.calls.call_format import CallFormat
from sapwood.chat.thinking import Thinking
from sapwood.chat.turn import Reply, ToolSpec
from sapwood.core.completion import Completion


@dataclass(frozen=True)
class ReplyReader:
    """With the defaults, all text is content."""

    thinking: Thinking | None = None
    opened: str = ""
    """The mark with which the prompt has opened a thought."""
    calls: CallFormat | None = None
    tools: Sequence[ToolSpec] = ()
    max_calls: int | None = None

    def completion(self, text: str) -> Completion:
        return Completion(self.opened + text, *self._split(text, True))

    def read(self, text: str, whole: bool = True) -> Reply:
        """With `whole=False` (streaming), returns only what no later token can change, and no tool calls."""
        reasoning, text = self._split(text, whole)
        if self.calls is None:
            return Reply(text, reasoning)
        if not whole:
            return Reply(self.calls.before_calls(text).rstrip(), reasoning)
        content, calls = self.calls.read(text, self.tools)
        return Reply(content.rstrip() if calls else text, reasoning, tuple(calls[: self.max_calls]))

    def has_broken_call(self, reply: Reply) -> bool:
        """Whether the reply has a tool call that is truncated or malformed."""
        return self.calls is not None and self.calls.is_opened_in(reply.content)

    def _split(self, text: str, whole: bool) -> tuple[str, str]:
        if self.thinking is None:
            return "", text
        is_reopened = text.lstrip().startswith(self.thinking.open) or (
            not whole and self.thinking.open.startswith(text.lstrip())
        )
        return self.thinking.split(text if is_reopened else self.opened + text, whole)
