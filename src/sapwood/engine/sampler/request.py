"""One completion in progress: its tokens so far, its random stream, its grammar, and when it stops."""

import random
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from sapwood.core.completion import Thought
from sapwood.core.errors import InputError, PromptTooLongError
from sapwood.core.records import Sample, SamplingParams, Token, Watcher
from sapwood.core.token_set import TokenSet
from sapwood.engine.model.matcher import only
from sapwood.engine.model.vocabulary import Vocabulary
from sapwood.engine.model.weights import Weights


class Request:
    def __init__(
        self,
        model: Vocabulary,
        weights: Weights,
        prompt: Sequence[int],
        params: SamplingParams,
        watcher: Watcher | None,
        among: TokenSet | None = None,
    ) -> None:
        """If `among` is given, every token is sampled from that fixed set."""
        tokens, self.images = model.prompt_array(prompt, "the prompt")
        self.tokens: list[int] = tokens.tolist()
        if not self.tokens:
            raise InputError("the prompt is empty")
        if len(self.tokens) >= model.context:
            raise PromptTooLongError(
                f"the prompt has {len(self.tokens)} tokens, and the model's context holds {model.context} "
                "with the reply"
            )
        self.weights = weights
        self.params = params
        self.watcher = watcher
        self.random = random.Random(params.seed)
        self.prompt_length = len(self.tokens)
        self.max_length = min(self.prompt_length + params.max_tokens, model.context)
        self.allowed = among
        """What the grammar allows next. It is never a single token: a forced token needs no sampling."""
        self.stop_reason: Literal["stop", "length"] | None = None
        self.keeps_prompt_state = False
        self.prompt_state: Tensor | None = None
        """If it is kept, the last hidden state from which the first token was sampled."""

        self._tokenizer = model.tokenizer
        self._constraint = model.grammars.start(params)
        self.stop_strings = [stop for stop in params.stops if isinstance(stop, str)]
        stop_ids = [stop for stop in params.stops if not isinstance(stop, str)]
        self.stop_ids = set(model.token_array(stop_ids, "stop").tolist())
        if params.stop is None or params.stops:
            self.stop_ids.update(model.eos_ids)
        if self._constraint:
            self.stop_ids.add(self._constraint.eos)
        self._thought = params.thought
        """None once the reply is past its thinking."""
        self._logprobs: list[float] = []
        self._sets: list[TokenSet | None] = []
        self._append_forced()

    def accept(self, token: Token, allowed: TokenSet | None) -> None:
        self._append(token, allowed)
        self._append_forced()

    def _append_forced(self) -> None:
        if self._thought and not self.stop_reason and (closing := self._closing(self._thought)) is not None:
            for token in self._tokenizer.encode(closing, add_special_tokens=False):
                if not self.stop_reason:
                    self._append(Token(token, 0.0, ((token, 0.0),)), only(token))
            self._thought = None
        while self._constraint and not self._thought and not self.stop_reason:
            self.allowed = self._constraint.allowed()
            if len(self.allowed) > 1:
                return
            (forced,) = self.allowed
            self._append(Token(forced, 0.0, ((forced, 0.0),)), self.allowed)

    def _closing(self, thought: Thought) -> str | None:
        """The text to force if the thinking is over, or must be. None while it may go on."""
        if self._constraint and self._ends_with_any([thought.close]):
            return thought.gap
        if thought.budget is None or len(self.tokens) - self.prompt_length < thought.budget:
            return None
        text = self._decode(self.tokens[self.prompt_length :]).lstrip()
        if text.startswith(thought.open):
            has_trail = text.endswith(thought.trail)  # a second would be trimmed from the next turn's prompt
            return "" if thought.close in text else thought.closing.removeprefix(thought.trail * has_trail)
        return None if thought.open.startswith(text) else ""

    def _append(self, token: Token, allowed: TokenSet | None) -> None:
        self.tokens.append(token.id)
        self._logprobs.append(token.logprob)
        self._sets.append(allowed)
        if self.watcher:
            self.watcher.on_token(token)
        if token.id in self.stop_ids or self._ends_with_any(self.stop_strings):
            self.stop_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.stop_reason = "length"
        elif self._constraint and not self._thought:
            self._constraint.consume(token.id)

    def _ends_with_any(self, marks: Sequence[str]) -> bool:
        """Whether the reply's last few tokens hold one of the marks."""
        if not marks:
            return False
        reach = max(len(mark.encode()) for mark in marks) + 1  # a token holds at least one byte
        tail = self._decode(self.tokens[max(self.prompt_length, len(self.tokens) - reach) :])
        return any(mark in tail for mark in marks)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def sample(self) -> Sample:
        assert self.stop_reason is not None
        tokens = self.tokens[self.prompt_length :]
        text = self._decode(tokens[:-1] if tokens[-1] in self.stop_ids else tokens)
        end = min((text.index(stop) for stop in self.stop_strings if stop in text), default=len(text))
        return Sample(tuple(tokens), tuple(self._logprobs), tuple(self._sets), text[:end], self.stop_reason)
