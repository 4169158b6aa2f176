"""llguidance's compiler and matcher: the native code that reads a grammar. It needs no torch or transformers."""

import re
from functools import lru_cache
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from sapwood.core.errors import InputError
from sapwood.core.token_set import TokenSet


class Matcher:
    """One completion's state in its grammar. Once the text is complete, only `eos` is allowed."""

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer, vocab_size: int, eos: int) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self._vocab_size = vocab_size
        self.eos = eos
        self._forced: list[int] = []

    def allowed(self) -> TokenSet:
        self._forced = self._forced or self._fixed_text()  # fixed text is tokenized once, as a whole
        if self._forced:
            return only(self._forced[0])
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise InputError(f"the constraint failed in mid-text: {_error_of(self._matcher)}")
        return TokenSet.of_bits(np.packbits(np.unpackbits(mask, count=self._vocab_size, bitorder="little")))

    def _fixed_text(self) -> list[int]:
        """llguidance tokenizes a literal `</s>` as the control token, which the grammar then refuses. It is spelt."""
        tokens = self._matcher.compute_ff_tokens()
        if not any(map(self._vocabulary.is_special_token, tokens)):
            return tokens
        if valid := self._matcher.validate_tokens(tokens):
            return tokens[:valid]
        return self._vocabulary.tokenize_bytes(self._matcher.compute_ff_bytes()[:1])

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        del self._forced[:1]


@lru_cache(maxsize=4096)
def only(token: int) -> TokenSet:
    return TokenSet.of([token])


class Compiler:
    def __init__(self, tokenizer_json: str, known_tokens: int, vocab_size: int, cache_size: int = 64) -> None:
        """`vocab_size` is the LM head's, which may be more or less than the tokenizer's `known_tokens`."""
        self._tokenizer_json, self._known_tokens, self._vocab_size = tokenizer_json, known_tokens, vocab_size
        self._compiled = lru_cache(cache_size)(self._compile)
        self.vocabulary = lru_cache(maxsize=4)(self._read_vocabulary)

    def start(self, grammar: str, eos: int) -> Matcher:
        return Matcher(self._compiled(grammar, eos).deep_copy(), self.vocabulary(eos), self._vocab_size, eos)

    def _compile(self, grammar: str, eos: int) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary(eos), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise InputError(f"the constraint is not valid: {_error_of(matcher)}")
        return matcher

    def _read_vocabulary(self, eos: int) -> LLTokenizer:
        return LLTokenizer(self._tokenizer_json, n_vocab=max(self._vocab_size, self._known_tokens), eos_token=eos)


def _error_of(matcher: LLMatcher) -> str:
    """Without the grammar or the backtrace that it quotes."""
    lines = takewhile(lambda line: not re.match(r"\s*\d+( \||: )|<", line), matcher.get_error().splitlines())
    text = " ".join(" ".join(lines).split())
    return text if len(text) < 600 else f"{text[:300]} ... {text[-300:]}"  # the cause follows any regex that it quotes
