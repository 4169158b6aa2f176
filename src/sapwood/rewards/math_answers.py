"""A reward for a worked solution's final answer. Plain numbers are compared here, and the rest by math-verify."""

import re
from collections.abc import Mapping
from typing import Any

from sapwood.core.completion import answer_of
from sapwood.core.traits import Traits
from sapwood.core.values import as_text
from sapwood.rewards.matching import answers_in, as_number
from sapwood.rewards.math_equality import have_same_value

_NOT_THE_ANSWER = re.compile(
    r"<(think|tool_response|tool_result|tool_output|output|information)>.*?(</\1>|\Z)|```output.*?(```|\Z)", re.DOTALL
)
TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}")
# A word, with any power that makes it a unit. Letters straight after a digit or a backslash are mathematics.
WORD = re.compile(
    r"(?<![\\\w])(?!(?:sqrt|pi|sin|cos|tan|log|ln|exp)\b)(?:[A-Za-z]{2,}|I)(?:'[a-z]+)?\b(?:\s*\^\{?[23]\}?)?"
)
_CHANGES_THE_VALUE = re.compile(
    r"\b(not|isn't|never|negative|minus|than|least|most|hundred|thousand|million|billion)\W+[0-9]"
    r"|[0-9]\W+(hundred|thousand|million|billion)",
    re.IGNORECASE,
)
_SECOND_GUESS = re.compile(r"\b(or|maybe|perhaps)\W+[0-9]|[0-9]\W+and\W+[0-9]")
_SENTENCE_END = re.compile(r"[.!?]\s+|\n")
_NUMBERED_HEADING = re.compile(r"[0-9]+[.):]\s+\W*[A-Za-z]")


def final_answers(completion: str) -> list[str]:
    """Extracts answers from the first kind found: boxes, `####` lines, "answer is", "answer:", the last sentence.

    Every guess is returned, so that listing several earns nothing.
    """
    text = _NOT_THE_ANSWER.sub("\n", answer_of(completion).rpartition("</think>")[2])
    text = re.sub(r"\\\[\s*|\s*\\\]|\$\$\s*", " ", text).strip()
    if boxed := boxes(text):
        return boxed
    hashed = re.findall(r"####\s*((?:\W|[0-9]).*)", text)
    for lines in (
        [line for line in hashed if _opens_with_a_value(line) and not _NUMBERED_HEADING.match(line)],
        re.findall(r"\banswer is\b[\s:*]*(.+)", text, re.IGNORECASE),
        re.findall(r"\banswer\W{0,2}:[\s*]*(.+)", text, re.IGNORECASE),
        hashed if len(hashed) == 1 else [],
    ):
        if answers := [answer for line in lines if _opens_with_a_value(line) for answer in _leading_answer(line)]:
            return answers
    last = _SENTENCE_END.split(text)[-1]
    return formulas(last.rpartition("=")[2] if WORD.search(last) else last)


def boxes(text: str) -> list[str]:
    found = []
    for start in re.finditer(r"\\(?:boxed|fbox)\s*\{", text):
        depth = 1
        for brace in re.finditer(r"[{}]", text[start.end() :]):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                found.append(text[start.end() : start.end() + brace.start()])
                break
    return [box for box in found if box.strip()]


def formulas(sentence: str) -> list[str]:
    """The spans between words that hold a digit or a LaTeX command. Empty if a word such as "not" alters a value."""
    plain = TEXT_COMMAND.sub(r" \1 ", sentence)
    if not WORD.search(plain):
        return [plain] if plain.strip() else []
    if _CHANGES_THE_VALUE.search(plain):
        return []
    stretches = (stretch.lstrip(" ,;:*)").rstrip(" ,;:.!*(") for stretch in WORD.split(plain))
    return [stretch for stretch in stretches if re.search(r"[0-9]|\\[a-z]", stretch)]


def _opens_with_a_value(line: str) -> bool:
    return not WORD.match(line.lstrip(" *"))


def _leading_answer(line: str) -> list[str]:
    """The answer that opens a line. Prose may follow it, but not a second guess."""
    sentence = _SENTENCE_END.split(line)[0]
    if _SECOND_GUESS.search(sentence):
        return formulas(sentence)
    return formulas(re.sub(r" \([^()\\]*[A-Za-z]{2}[^()\\]*\)", "", sentence))[:1]


_FRACTION = re.compile(r"-?(\\[dt]?frac\{-?[0-9]+\}\{[0-9]+\}|\\[dt]?frac[0-9]{2}|[0-9]+\s*/\s*[0-9]+)")
_CLOCK = re.compile(r"[0-9]+:[0-9]{2}")


@Traits(answer="text", takes_answer_list=True, bounds=(0, 1))
def math(completion: str, row: Mapping[str, Any]) -> dict[str, float]:
    """1 if the final answer equals the row's, which may be a worked solution that ends in `#### n` or a box."""
    solutions = dict.fromkeys(map(as_text, [row["answer"], *answers_in(row["answer"])]))  # [1, 2] may be an interval
    golds, given = list(map(_gold, solutions)), final_answers(completion)
    correct = float(bool(given) and any(all(_equal(gold, answer) for answer in given) for gold in golds))
    return {"reward": correct, "correct": correct}


math.needs_extra = ("math_verify", "rewards")  # type: ignore[attr-defined]


def _gold(solution: str) -> str:
    return solution.rpartition("####")[2] if "####" in solution else (boxes(solution) or [solution])[-1]


def _normalize(answer: str) -> str:
    answer = TEXT_COMMAND.sub(r" \1", answer).replace("\\,", "").replace("±", r"\pm ")
    answer = answer.replace("\u2212", "-").replace("{,}", ",")
    return re.sub(r"\\?\$|\\[()\[\]!]|\*\*$|^\*\*", "", answer).strip().removesuffix(".").strip()


def _equal(gold: str, given: str) -> bool:
    gold, given = _normalize(gold), _normalize(given if "=" in gold else given.rpartition("=")[2])
    if gold.casefold() == given.casefold():
        return True
    if (number := as_number(gold)) is not None:
        if WORD.search(given):  # a unit in a box
            parts = formulas(given)
            return len(parts) == 1 and _equal(gold, parts[0])
        if not _FRACTION.fullmatch(given):  # an unevaluated expression may be just the question, copied
            return as_number(re.sub(r"\\?%$|°$|\^\{?\\circ\}?$", "", given)) == number
    # math-verify reads a time as a division, and can take one member of a set for the set.
    if _CLOCK.search(gold) or _CLOCK.search(given) or (r"\pm" in given and r"\pm" not in gold and "," not in gold):
        return gold.lstrip("0") == given.lstrip("0")
    return have_same_value(gold, given)
