"""For tasks with choices: an evaluation's confusion matrix, and each class's recall and precision."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from sapwood.core.completion import answer_of
from sapwood.core.errors import InputError
from sapwood.rewards.matching import answers_in, as_number, exact_match
from sapwood.runs.outcomes import Outcome
from sapwood.system.secrets import secret_hider

NO_CHOICE = "(no choice)"
"""The class of a reply that is none of the choices, such as one that was cut off while it thought."""


class ChoiceMatcher:
    """Finds the choices that an answer or a reply stands for, as their indices."""

    def __init__(self, choices: Sequence[str]) -> None:
        self.classes = list(dict.fromkeys(choice.strip() for choice in choices))
        self._index = {name: index for index, name in enumerate(self.classes)}
        self._right: dict[str, list[int]] = {}

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Self | None:
        """None unless the tasks share one set of choices, and most of their answers are among them."""
        given = list(dict.fromkeys(outcome.choices for outcome in outcomes if outcome.choices))
        if len(set(map(frozenset, given))) != 1:
            return None
        matcher = cls(given[0])
        return matcher if 2 * sum(bool(matcher.right(x.answer)) for x in outcomes) > len(outcomes) else None

    def right(self, answer: Any) -> list[int]:
        """The right choices for an answer, which may be a list. The first is the task's class."""
        if (key := repr(answer)) not in self._right:
            self._right[key] = []
            with suppress(InputError):  # an answer that can't be written as text, which a custom reward may read
                self._right[key] = [index for each in answers_in(answer) for index in self._matching(each)]
        return self._right[key]

    def _matching(self, answer: Any) -> list[int]:
        """As `exact_match` compares, and failing that as `number_match` does. An exact spelling comes first."""
        same = [name for name in self.classes if exact_match(name, {"answer": answer})["correct"]]
        if not same and (number := as_number(answer)) is not None:
            same = [name for name in self.classes if as_number(name) == number]
        return [self._index[name] for name in sorted(same, key=lambda name: name != str(answer))]

    def chosen(self, reply: str) -> int | None:
        return self._index.get(reply.strip(), self._index.get(answer_of(reply).strip()))

    def is_right(self, outcome: Outcome) -> bool:
        return self.chosen(outcome.reply) in self.right(outcome.answer)


@dataclass(frozen=True)
class ClassResult:
    name: str
    tasks: int
    """How many held-out tasks have it as their answer."""
    episodes: int
    """How many replies those tasks got: `eval.samples` each."""
    right: int
    predicted: int
    """How many replies, to any task, were this class."""
    mistaken_for: tuple[str, int] | None
    """The commonest wrong reply to its tasks, and how often that was given."""

    @property
    def recall(self) -> float | None:
        return self.right / self.episodes if self.episodes else None

    @property
    def precision(self) -> float | None:
        return self.right / self.predicted if self.predicted else None


@dataclass(frozen=True)
class Confusion:
    """One evaluation's confusion matrix. It is sparse, since a task can have a thousand choices."""

    classes: list[str]
    tasks: list[int]
    """How many tasks each class has."""
    cells: list[tuple[int, int, int]]
    """The answer's class, the reply's class, and how many episodes had both."""
    left_out: int = 0
    """How many tasks have an answer that is none of the choices."""

    @classmethod
    def of(cls, outcomes: Sequence[Outcome], matcher: ChoiceMatcher) -> Self:
        """A right reply counts on the diagonal, even where it is not the first of a task's several answers."""
        cells, class_of = Counter[tuple[int, int]](), {}
        no_choice = len(matcher.classes)
        for outcome in outcomes:
            if right := matcher.right(outcome.answer):
                class_of[outcome.task], chosen = right[0], matcher.chosen(outcome.reply)
                cells[right[0], right[0] if chosen in right else no_choice if chosen is None else chosen] += 1
        classes = list(map(secret_hider(), matcher.classes)) + [NO_CHOICE] * any(x == no_choice for _, x in cells)
        tasks, left_out = Counter(class_of.values()), len({outcome.task for outcome in outcomes}) - len(class_of)
        counts = [(*cell, count) for cell, count in sorted(cells.items())]
        return cls(classes, [tasks[index] for index in range(len(classes))], counts, left_out)

    @property
    def counts(self) -> Counter[tuple[str, str]]:
        """By the names of the answer and the reply."""
        return Counter({(self.classes[answer], self.classes[reply]): count for answer, reply, count in self.cells})

    @property
    def mistakes(self) -> list[tuple[str, str, int]]:
        """The answer, the reply and the count of each cell off the diagonal, commonest first."""
        return [(answer, reply, count) for (answer, reply), count in self.counts.most_common() if answer != reply]

    @property
    def results(self) -> list[ClassResult]:
        """Each class that was an answer or a reply. The lowest recall comes first, and of equals the largest class."""
        counts, episodes, predicted = self.counts, Counter[str](), Counter[str]()
        for (answer, reply), count in counts.items():
            episodes[answer] += count
            predicted[reply] += count
        commonest = {answer: (reply, count) for answer, reply, count in reversed(self.mistakes)}
        results = (
            ClassResult(name, tasks, episodes[name], counts[name, name], predicted[name], commonest.get(name))
            for name, tasks in zip(self.classes, self.tasks, strict=True)
            if tasks or predicted[name]
        )
        return sorted(results, key=lambda x: (x.recall is None, x.recall or 0, -x.tasks, x.precision or 0))
