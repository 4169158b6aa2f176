"""A reward for a maths problem's final answer. Plain numbers are compared here, and the rest by math-verify."""

import logging
import re
import threading
from collections.abc import Mapping
from typing import Any

from sapwood.core.traits import Traits
from sapwood.rewards.final_answer import TEXT_COMMAND, WORD, boxes, final_answers, formulas
from sapwood.rewards.matching import as_number
from sapwood.system.extras import import_extra

VERIFY_SECONDS = 5

_FRACTION = re.compile(r"-?(\\[dt]?frac\{-?[0-9]+\}\{[0-9]+\}|\\[dt]?frac[0-9]{2}|[0-9]+\s*/\s*[0-9]+)")
_CLOCK = re.compile(r"[0-9]+:[0-9]{2}")


@Traits(answer="text")
def math(completion: str, row: Mapping[str, Any]) -> dict[str, float]:
    """1 if the final answer equals the row's, which may be a worked solution that ends in `#### n` or a box."""
    solution = str(row["answer"])
    gold = solution.rpartition("####")[2] if "####" in solution else (boxes(solution) or [solution])[-1]
    given = final_answers(completion)
    correct = float(bool(given) and all(_equal(gold, answer) for answer in given))
    return {"reward": correct, "correct": correct}


math.needs_extra = ("math_verify", "rewards")  # type: ignore[attr-defined]


def _tidy(answer: str) -> str:
    answer = (
        TEXT_COMMAND.sub(r" \1", answer)
        .replace("\\,", "")
        .replace("±", r"\pm ")
        .replace("\u2212", "-")
        .replace("{,}", ",")
    )
    return re.sub(r"\\?\$|\\[()\[\]!]|\*\*$|^\*\*", "", answer).strip().removesuffix(".").strip()


def _equal(gold: str, given: str) -> bool:
    gold, given = _tidy(gold), _tidy(given if "=" in gold else given.rpartition("=")[2])
    if gold.casefold() == given.casefold():
        return True
    if (number := as_number(gold)) is not None:
        if WORD.search(given):  # a unit in a box
            parts = formulas(given)
            return len(parts) == 1 and _equal(gold, parts[0])
        if not _FRACTION.fullmatch(given):  # a sum that is not worked out may be just the question, copied
            return as_number(re.sub(r"\\?%$|°$|\^\{?\\circ\}?$", "", given)) == number
    # math-verify reads a time as a division, and can take one member of a set for the set.
    if _CLOCK.search(gold) or _CLOCK.search(given) or (r"\pm" in given and r"\pm" not in gold and "," not in gold):
        return gold.lstrip("0") == given.lstrip("0")
    library = import_extra("math_verify", "rewards")
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    seconds = VERIFY_SECONDS if threading.current_thread() is threading.main_thread() else None  # it uses a signal
    parsed = [
        library.parse(f"${side}$", [library.LatexExtractionConfig()], parsing_timeout=seconds) for side in (gold, given)
    ]
    return bool(library.verify(*parsed, timeout_seconds=seconds))
