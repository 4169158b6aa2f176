"""Refuses a row whose answer no reply can get right, since it would only waste samples and lower the score."""

from collections.abc import Sequence
from typing import Any

from sapwood.config.choice import RewardChoice
from sapwood.core.errors import InputError
from sapwood.core.values import is_chat
from sapwood.rewards.calling import RewardCall
from sapwood.rewards.matching import answers_in, as_number, comparable
from sapwood.text.data.version import is_version_1

_SHOWN_CHOICES = 12


class AnswerCheck:
    def __init__(self, reward: RewardChoice, choices: Sequence[str] | None) -> None:
        self._reward, self._traits, self._labels = reward, reward.traits, choices
        self._form = reward.form
        self._good_answers = set[str]()
        """Those found among the choices, which would be slow to find again for every row."""

    def __call__(self, answer: Any) -> None:
        if type(answer) is str and answer in self._good_answers:
            return
        reward, traits = self._reward, self._traits
        answers = answers_in(answer) if traits.takes_answer_list else [answer]
        if traits.answer in ("text", "number") and any(isinstance(each, dict | list) for each in answers):
            kinds = "text, a number or a list of those" if traits.takes_answer_list else "text or a number"
            raise InputError(f"the answer {answer!r:.60} is not {kinds}, as {reward.name} needs")
        if is_chat(answer):
            if is_version_1():
                return
            raise InputError(f"the answer is a list of messages, and {reward.name} compares with text")
        if not any(map(comparable, answers)):
            raise InputError(f"there is no answer, and {reward.name} needs one")
        if traits.answer == "number" and None in map(as_number, answers):
            raise InputError(f"the answer {answer!r} is not a number")
        if traits.is_match and self._labels and not any(self._is_right(label, answer) for label in self._labels):
            shown, more = ", ".join(self._labels[:_SHOWN_CHOICES]), len(self._labels) - _SHOWN_CHOICES
            raise InputError(
                f"the answer {answer!r} is not one of env.choices ({shown}{f', and {more} more' * (more > 0)}). "
                "Correct the row, or add its answer to env.choices."
            )
        if traits.is_match and self._labels and type(answer) is str:
            self._good_answers.add(answer)

    def _is_right(self, label: str, answer: Any) -> bool:
        (score,) = RewardCall(self._form, [(label, {"answer": answer})]).run(self._reward.entry, self._reward.options)
        return bool(score.metrics.get("correct"))
