"""Refuses a row whose answer no reply can get right, since it would only waste samples and lower the score."""

from collections.abc import Sequence
from typing import Any

from sapwood.config.choice import RewardChoice
from sapwood.core.errors import InputError
from sapwood.core.values import is_chat
from sapwood.rewards.matching import as_number, comparable
from sapwood.text.data.version import is_version_1


class AnswerCheck:
    def __init__(self, reward: RewardChoice, choices: Sequence[str] | None) -> None:
        self._reward, self._traits, self._labels = reward, reward.traits, choices
        self._good_answers = set[str]()
        """Those found among the choices, which would be slow to find again for every row."""

    def __call__(self, answer: Any) -> None:
        if type(answer) is str and answer in self._good_answers:
            return
        reward, traits = self._reward, self._traits
        if isinstance(answer, dict | list) and traits.answer in ("text", "number"):
            raise InputError(f"the answer {answer!r:.60} is not text or a number, as {reward.name} needs")
        if is_chat(answer):
            if is_version_1():
                return
            raise InputError(f"the answer is a list of messages, and {reward.name} compares with text")
        if not comparable(answer):
            raise InputError(f"there is no answer, and {reward.name} needs one")
        if traits.answer == "number" and as_number(answer) is None:
            raise InputError(f"the answer {answer!r} is not a number")
        scores = (reward.bind()(label, {"answer": answer})["correct"] for label in self._labels or ())
        if traits.is_match and self._labels and not any(scores):
            raise InputError(f"the answer {answer!r} is not one of env.choices ({', '.join(self._labels)})")
        if traits.is_match and self._labels and type(answer) is str:
            self._good_answers.add(answer)
