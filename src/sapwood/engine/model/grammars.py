"""Constrained decoding: which tokens a choice list, a regex, a JSON schema or a Lark grammar allows next."""

import json
import re
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from sapwood.core.errors import InputError
from sapwood.core.records import JSON_LAYOUT, SamplingParams
from sapwood.core.token_set import TokenSet


class Constraint:
    """One completion's state in its grammar. Once the text is complete, only `eos` is allowed."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, eos: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self.eos = eos
        self._forced: list[int] = []

    def allowed(self) -> TokenSet:
        self._forced = self._forced or self._matcher.compute_ff_tokens()  # fixed text is tokenized once, as a whole
        if self._forced:
            return only(self._forced[0])
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise InputError(f"the constraint failed in mid-text: {self._matcher.get_error()}")
        return TokenSet.of_bits(np.packbits(np.unpackbits(mask, count=self._vocab_size, bitorder="little")))

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        del self._forced[:1]


@lru_cache(maxsize=4096)
def only(token: int) -> TokenSet:
    return TokenSet.of([token])


class Grammars:
    """Compiles constraints for one tokenizer."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: tuple[int, ...]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._compiled = lru_cache(maxsize=64)(self._compile)
        self._vocabulary = lru_cache(maxsize=4)(self._read_vocabulary)

    def start(self, params: SamplingParams) -> Constraint | None:
        grammar = _grammar(params)
        if grammar is None:
            return None
        if (eos := next(iter(self._eos_ids), None) if params.end_token is None else params.end_token) is None:
            raise InputError("constrained decoding needs a model with an EOS token")
        if not 0 <= eos < self._vocab_size:
            raise InputError(f"end_token is {eos}, and the vocabulary has {self._vocab_size} tokens")
        return Constraint(self._compiled(grammar, eos).deep_copy(), self._vocab_size, eos)

    def _compile(self, grammar: str, eos: int) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary(eos), grammar, log_level=0)
        if matcher.is_error():
            lines = takewhile(lambda line: not re.match(r"\s*\d+ \|", line), matcher.get_error().splitlines())
            raise InputError(f"the constraint is not valid: {' '.join(lines)}")  # without the grammar that it quotes
        return matcher

    def _read_vocabulary(self, eos: int) -> LLTokenizer:
        size = max(self._vocab_size, len(self._tokenizer))
        return from_tokenizer(self._tokenizer, n_vocab=size, eos_token=eos)


def _grammar(params: SamplingParams) -> str | None:
    if params.choices is not None:
        literals = (json.dumps(choice, ensure_ascii=False) for choice in params.choices)
        return LLMatcher.grammar_from_lark("start: " + " | ".join(literals))
    if params.regex is not None:
        return LLMatcher.grammar_from_regex(params.regex)
    if params.json_schema is not None:
        return LLMatcher.grammar_from_json_schema(dict(params.json_schema), defaults=JSON_LAYOUT)  # type: ignore[arg-type]
    return None if params.grammar is None else LLMatcher.grammar_from_lark(params.grammar)
