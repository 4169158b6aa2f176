"""Rewards that compare a completion's text with the row's `answer`, a pattern or a JSON schema."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, NoReturn

import numpy as np
from pydantic import AfterValidator, Field

from sapwood.core.completion import answer_of
from sapwood.core.errors import InputError
from sapwood.core.limits import check_size
from sapwood.core.traits import Traits
from sapwood.core.values import as_text
from sapwood.system.extras import import_extra

MAX_PATTERN_SIZE = 100_000
"""For a regular expression or a schema. Checking a much larger one takes many seconds."""
_NUMBER = re.compile(r"[-+]?\$?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)")
_THINKING_TAG = re.compile(r"think>|THINK]|channel\|>|<\|channel")


def comparable(value: object) -> str:
    return unicodedata.normalize("NFC", as_text(value)).strip().casefold()


def as_number(value: object) -> Decimal | None:
    """The value if it is one number and nothing else. A dollar sign, thousands commas and a full stop may come too."""
    if isinstance(value, float):
        return Decimal(str(value))
    text = as_text(value).strip().removesuffix(".")
    return Decimal(re.sub("[$,]", "", text)) if _NUMBER.fullmatch(text) else None


def answers_in(answer: Any) -> list[Any]:
    """The right answers: each one of a list, or else the answer itself."""
    is_list = isinstance(answer, list | tuple) or (isinstance(answer, np.ndarray) and answer.ndim)
    return list(answer) if is_list else [answer]


@Traits(answer="text", takes_answer_list=True, is_match=True, is_inline=True, bounds=(0, 1))
def exact_match(completion: str, row: Mapping[str, Any]) -> dict[str, float]:
    """1 if the completion is the answer, or any of a list of them, apart from case and surrounding space."""
    given = answer_of(completion)
    correct = float(_is_same(given, row["answer"]) or any(_is_same(given, x) for x in _listed(row["answer"])))
    return {"reward": correct, "correct": correct}


def _listed(answer: Any) -> list[Any]:
    """A blank in a list is padding, and doesn't make an empty reply right."""
    return [each for each in answers_in(answer) if each is not answer and comparable(each)]


def _is_same(given: str, answer: Any) -> bool:
    is_same_float = isinstance(answer, float | Decimal) and as_number(given) == as_number(answer)  # 1 is 1.0
    has_two_spellings = isinstance(answer, float | Decimal | datetime | timedelta)
    spellings = (answer, str(answer)) if has_two_spellings else (answer,)  # such as 2e-05, or a date with 00:00:00
    return is_same_float or comparable(given) in map(comparable, spellings)


@Traits(answer="number", takes_answer_list=True, is_match=True, is_inline=True, bounds=(0, 1))
def number_match(
    completion: str, row: Mapping[str, Any], *, format_reward: Annotated[float, Field(ge=0, lt=1)] = 0.1
) -> dict[str, float]:
    """1 if the completion is the answer as a bare number, and `format_reward` if it is some other bare number.

    `last_number_correct` ignores the format. It earns nothing, and shows how much of a gain is only format.
    """
    text = answer_of(completion)
    answers, given = list(map(as_number, answers_in(row["answer"]))), as_number(text)
    if not answers or None in answers:
        raise InputError(f"number_match needs a number as the answer, not {row['answer']!r}")
    numbers = _NUMBER.findall(text)
    return {
        "reward": 1.0 if given in answers else 0.0 if given is None else format_reward,
        "correct": float(given in answers),
        "format": float(given is not None),
        "last_number_correct": float(bool(numbers) and as_number(numbers[-1]) in answers),
    }


@Traits(answer="any", is_inline=True, bounds=(0, 1))
def token_f1(completion: str, row: Mapping[str, Any]) -> dict[str, float]:
    """Word overlap as in SQuAD (Rajpurkar et al. 2016), with the best of the answers if the row lists several."""
    given = _words(answer_of(completion))
    answers = list(map(_words, answers_in(row["answer"])))
    overlaps = [(Counter(given) & Counter(answer)).total() for answer in answers]
    scores = [2 * n / (len(given) + len(answer)) if n else 0.0 for n, answer in zip(overlaps, answers, strict=True)]
    return {"reward": max(scores, default=0.0), "correct": float(bool(given) and given in answers)}


def _words(text: object) -> list[str]:
    return [word for word in re.sub(r"[^\w\s]", "", comparable(text)).split() if word not in ("a", "an", "the")]


def _compiles(pattern: str) -> str:
    check_size(pattern, MAX_PATTERN_SIZE, "the pattern")
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"this is not a regular expression: {error}") from None
    return pattern


@Traits(bounds=(0, 1))
def regex(
    completion: str, row: Mapping[str, Any], *, pattern: Annotated[str, AfterValidator(_compiles)], whole: bool = False
) -> float:
    """1 if the pattern is found in the completion or, with `whole`, is all of it but the surrounding space.

    Only a pattern that has a thinking tag in it, as a reward for the format does, is given the thinking too.
    """
    text = completion if _THINKING_TAG.search(pattern.replace("\\", "")) else answer_of(completion)
    return float(bool(re.fullmatch(pattern, text.strip()) if whole else re.search(pattern, text)))


def _checked(schema: dict[str, Any]) -> dict[str, Any]:
    check_size(schema, MAX_PATTERN_SIZE, "the schema")
    library = import_extra("jsonschema", "rewards")
    try:
        library.validators.validator_for(schema).check_schema(schema)
    except library.SchemaError as error:
        raise ValueError(f"this is not a JSON schema: {error.message}") from None
    return schema


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


@Traits(bounds=(0, 1))
def json_schema(
    completion: str, row: Mapping[str, Any], *, schema: Annotated[dict[str, Any], AfterValidator(_checked)]
) -> dict[str, float]:
    """1 if the whole completion is JSON that fits the schema. A `$ref` is never fetched from the network."""
    try:
        value = json.loads(answer_of(completion), parse_constant=_refuse)
    except (ValueError, RecursionError):
        return {"reward": 0.0, "is_json": 0.0}
    validator = import_extra("jsonschema", "rewards").validators.validator_for(schema)
    no_remotes = import_extra("referencing", "rewards").Registry()
    return {"reward": float(validator(schema, registry=no_remotes).is_valid(value)), "is_json": 1.0}


@Traits(is_inline=True)
def zero(completion: str, row: Mapping[str, Any]) -> float:
    """For prompts that have no answer and no reward, where a teacher does all the teaching."""
    return 0.0
