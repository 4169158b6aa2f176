"""`env.choices: auto`: the distinct answers of the training file."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

from sapwood.core.errors import InputError, suggest
from sapwood.core.values import as_text
from sapwood.rewards.matching import answers_in, as_number, comparable, exact_match
from sapwood.text.classes import are_nearly_all_distinct
from sapwood.text.data.row import Row, Template
from sapwood.text.envs.row_env import RowSource

log = logging.getLogger(__name__)

MAX_AUTO_CHOICES = 1000
_FREE_TEXT = "Check env.answer, list the choices yourself, or remove env.choices for free replies."


def find_choices(training: RowSource, test: RowSource | None, answer: Template | None) -> tuple[str, ...]:
    """Sorted, with numbers first and by value, so that the order of the rows doesn't matter."""

    def answers_of(row: Row) -> list[Any]:
        return _labels(answer.value(row) if answer else row.get("answer"))

    if answer is None:  # a custom reward may not have needed the column
        training = replace(training, needed=[*training.needed, ["answer"]])
    counts = _count_spellings(training, answers_of)
    choices = _merged(counts, training.name)
    if len(choices) < 2:
        raise InputError(f"env.choices: auto needs two different answers, and {training.name} has only {choices[0]!r}")
    if are_nearly_all_distinct(len(choices), counts.total()):
        raise InputError(
            f"env.choices: auto found {len(choices):,} different answers among the {counts.total():,} of "
            f"{training.name}, so they don't look like classes. {_FREE_TEXT}"
        )
    _warn_of_equal_numbers(choices, training.name)
    if test:
        _refuse_new_answers(test, answers_of, choices)
    return tuple(sorted(choices, key=_sort_key))


def _labels(answer: Any) -> list[Any]:
    """A row's answer, or each of a list of them."""
    given = answers_in(answer)
    if any(isinstance(each, dict | list) for each in given):
        raise InputError(f"the answer {answer!r:.60} is not text, a number or a list of those, as choices must be")
    if not (labels := [each for each in given if _spelling(each)]):
        raise InputError("there is no answer, and env.choices: auto needs one")
    return labels


def _spelling(label: Any) -> str:
    return (label if type(label) is str else as_text(label)).strip()


def _count_spellings(source: RowSource, answers_of: Callable[[Row], list[Any]]) -> Counter[str]:
    counts, keys = Counter[str](), set[str]()
    for labels in source.read(lambda _, row: answers_of(row)):
        for text in map(_spelling, labels):
            if text not in counts:
                keys.add(comparable(text))
            counts[text] += 1
        if len(keys) > MAX_AUTO_CHOICES:
            raise InputError(
                f"env.choices: auto takes up to {MAX_AUTO_CHOICES:,} different answers, and {source.name} has more. "
                f"{_FREE_TEXT}"
            )
    return counts


def _merged(counts: Counter[str], name: str) -> list[str]:
    """The most common spelling of each answer. Only those that `exact_match` takes for the same can be merged."""
    kept: dict[str, str] = {}
    others = []
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        first = kept.setdefault(" ".join(comparable(text).split()), text)
        if comparable(first) != comparable(text):
            raise InputError(
                f"{name} has the answers {first!r} and {text!r}, which differ only in spacing. Spell them alike, or "
                "list env.choices yourself."
            )
        if first != text:
            others.append((text, first))
    if others:
        message = "%s spells some answers in several ways. env.choices: auto takes the most common, so %r counts as %r."
        log.warning(message, name, *others[0])
    return list(kept.values())


def _warn_of_equal_numbers(choices: Sequence[str], name: str) -> None:
    """They aren't merged, since 1.1 and 1.10 may be two sections, and 01 and 1 two codes."""
    first: dict[Decimal, str] = {}
    for choice in sorted(choices):
        if (number := as_number(choice)) is not None and first.setdefault(number, choice) != choice:
            message = "%s has the answers %r and %r, which become two choices. If they are one class, spell them alike."
            log.warning(message, name, first[number], choice)
            return


def _refuse_new_answers(test: RowSource, answers_of: Callable[[Row], list[Any]], choices: Sequence[str]) -> None:
    @lru_cache(maxsize=None, typed=True)
    def is_known(label: Any) -> bool:
        return any(exact_match(choice, {"answer": label})["correct"] for choice in choices)

    def check(_: str, row: Row) -> None:
        if not any(map(is_known, labels := answers_of(row))):
            text = _spelling(labels[0])
            raise InputError(
                f"no training row has the answer {text!r:.60}, so env.choices: auto lacks it. {suggest(text, choices)} "
                "Correct the row, add training rows with that answer, or list env.choices yourself."
            )

    for _ in test.read(check):
        pass


def _sort_key(choice: str) -> tuple[bool, Decimal, str]:
    number = as_number(choice)
    return number is None, number or Decimal(), comparable(choice)
