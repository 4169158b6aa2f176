"""Constrained decoding: which tokens a choice list, a regex, a JSON schema or a Lark grammar allows next."""

import asyncio
import json
import re
from copy import copy
from functools import cached_property
from typing import Any, Protocol

from llguidance import LLMatcher

from sapwood.core.errors import InputError
from sapwood.core.records import JSON_LAYOUT, SamplingParams
from sapwood.core.schema_limits import MAX_GRAMMAR_LENGTH, check_regex, check_schema
from sapwood.core.token_set import TokenSet
from sapwood.engine.model.matcher import Compiler


class Constraint(Protocol):
    """One completion's state in its grammar. Once the text is complete, only `eos` is allowed."""

    eos: int

    def allowed(self) -> TokenSet: ...

    def consume(self, token: int) -> None: ...


class Grammars:
    """Compiles constraints for one tokenizer, in this process."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: tuple[int, ...]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids

    def start(self, params: SamplingParams) -> Constraint | None:
        grammar = grammar_of(params)
        return None if grammar is None else self._compiler.start(grammar, self._eos(params))

    async def prepare(self, params: SamplingParams) -> None:
        """Compiles the constraint, or refuses it, on another thread, so that `start` is then quick."""
        await asyncio.to_thread(self.start, params)

    def _eos(self, params: SamplingParams) -> int:
        if (eos := next(iter(self._eos_ids), None) if params.end_token is None else params.end_token) is None:
            raise InputError("constrained decoding needs a model with an EOS token")
        if not 0 <= eos < self._vocab_size:
            raise InputError(f"end_token is {eos}, and the vocabulary has {self._vocab_size} tokens")
        return eos

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(*self._vocabulary())

    def _vocabulary(self) -> tuple[str, int, int]:
        """The arguments of a `Compiler`."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise InputError("constrained decoding needs a model that has a tokenizer.json")
        backend = copy(self._tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        return backend.to_str(), len(self._tokenizer), self._vocab_size


def grammar_of(params: SamplingParams) -> str | None:
    """The constraint as llguidance takes it, once it is known to be within the limits."""
    if params.choices is not None:
        literals = (json.dumps(choice, ensure_ascii=False) for choice in params.choices)
        return LLMatcher.grammar_from_lark(_checked("start: " + " | ".join(literals)))
    if params.regex is not None:
        check_regex(params.regex, "the regex")
        return LLMatcher.grammar_from_regex(_checked(params.regex))
    if params.json_schema is not None:
        check_schema(params.json_schema, "the schema")
        try:
            return LLMatcher.grammar_from_json_schema(json.dumps(dict(params.json_schema)), defaults=JSON_LAYOUT)  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(f"the constraint is not valid: {error}") from None
    return None if params.grammar is None else LLMatcher.grammar_from_lark(_checked(params.grammar))


def _checked(text: str) -> str:
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise InputError(f"the constraint has {len(text):,} characters, and the limit is {MAX_GRAMMAR_LENGTH:,}")
    if not text.isascii() and re.search("[\\ud800-\\udfff]", text):
        raise InputError("the constraint holds half of a character (a lone surrogate)")
    return text
