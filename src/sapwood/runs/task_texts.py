"""`TaskTexts`: excerpts of an evaluation's prompts, answers and replies, which outlast the rollout log."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Self

from sapwood.runs.excerpts import gist, shortened
from sapwood.runs.outcomes import Outcome
from sapwood.system.secrets import secret_hider

LENGTH = 300
_MIN_SHARED = 40
"""Prompts that share a shorter start or end keep it."""


@dataclass(frozen=True)
class TaskText:
    prompt: str = ""
    answer: str = ""
    reply: str = ""


@dataclass(frozen=True)
class TaskTexts:
    step: int
    tasks: dict[int, TaskText]

    @classmethod
    def of(cls, step: int, outcomes: Sequence[Outcome]) -> Self:
        """Of each task's first episode."""
        firsts, hide = {outcome.task: outcome for outcome in reversed(outcomes)}, secret_hider()
        prompts = _without_shared_ends([hide(_question(outcome)) for outcome in firsts.values()])
        tasks = {}
        for outcome, prompt in zip(firsts.values(), prompts, strict=True):
            texts = prompt, hide(_answer(outcome)), hide(gist(outcome.reply))
            tasks[outcome.task] = TaskText(*(shortened(text, LENGTH) for text in texts))
        return cls(step, tasks)


def _question(outcome: Outcome) -> str:
    asked = [message for message in outcome.prompt if message.get("role") == "user"] or outcome.prompt
    return str(asked[-1].get("content") or "") if asked else outcome.instruction or ""


def _answer(outcome: Outcome) -> str:
    answer = "" if outcome.answer is None else outcome.answer
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=str)


def _without_shared_ends(prompts: list[str]) -> list[str]:
    """A template's instructions would fill every excerpt, so the words that all prompts begin or end with go."""
    if len(set(prompts)) < 2:
        return prompts
    for _ in ("start", "end"):
        shared = re.match(r"(?s)(.*\s)?", commonprefix(prompts))  # noqa: RUF071 (these are not paths)
        cut = shared.end() if shared and shared.end() >= _MIN_SHARED else 0
        prompts = [("…" * bool(cut) + prompt[cut:])[::-1] for prompt in prompts]
    return prompts
