"""`Prompt`: a turn that is ready to be sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sapwood.chat.reader import ReplyReader
from sapwood.core.completion import Thought
from sapwood.core.records import Message, SamplingParams


@dataclass(frozen=True)
class Prompt:
    messages: tuple[Message, ...]
    tokens: Sequence[int]
    reader: ReplyReader = field(default_factory=ReplyReader)
    grammar: str | None = None
    frame_tokens: int = 0
    """The length of the fixed text around a required call's arguments, which a cap on tokens doesn't count."""
    is_chat: bool = True
    choices: Sequence[str] | None = None
    thought: Thought | None = None
    end_token: int | None = None
    """What the template ends this turn with."""
    stop_ids: tuple[int, ...] = ()
    """The tokens that end a turn in the template, and are not among the model's EOS ids."""
    closing_tokens: int = 0
    """The length of the marks that close a thought."""
    hinted_tokens: tuple[int, ...] | None = None
    """The same prompt with a teacher's hint in it."""

    def constrain(self, params: SamplingParams) -> SamplingParams:
        params = self._with_thought(replace(params, end_token=self.end_token))
        if self.choices is not None:  # no choice is truncated: a token holds at least one byte, then the EOS
            cap = max((len(choice.encode()) for choice in self.choices), default=0) + 1
            cap += (params.thought.budget or 0) + self.closing_tokens if params.thought else 0
            return replace(params, choices=self.choices, max_tokens=cap, stop=self.stop_ids or None)
        if self.grammar is None:
            return replace(params, stop=(*params.stops, *self.stop_ids)) if self.stop_ids else params
        # Stop strings are dropped, since one could cut the arguments short.
        cap = params.max_tokens + self.frame_tokens
        return replace(params, grammar=self.grammar, max_tokens=cap, stop=self.stop_ids or None)

    def _with_thought(self, params: SamplingParams) -> SamplingParams:
        """If the cap would cut a thought off before its budget, the thought gets three quarters of the cap."""
        thought, cap = self.thought, params.max_tokens
        if thought is None or (thought.budget is not None and thought.budget + self.closing_tokens < cap):
            return replace(params, thought=thought)
        budget = cap * 3 // 4 if thought.budget is None or thought.budget >= cap else thought.budget
        return replace(params, thought=replace(thought, budget=budget), max_tokens=cap + self.closing_tokens)
