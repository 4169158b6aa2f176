"""Tasks whose answer is a number: generated sums, and a list of the user's own."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, PositiveInt, with_config

from sapwood.config.base import Text
from sapwood.config.choice import RewardChoice
from sapwood.core.errors import InputError
from sapwood.rewards.matching import as_number
from sapwood.text.envs.env import Holdout, SingleTurnEnv, Task

_NUMBER_MATCH = RewardChoice(name="number_match")
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_SYSTEM = "You are a calculator. Reply with the result only."
_EXAMPLE = (23, 14)


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class MathTask:
    prompt: Annotated[str, Field(min_length=1)]
    answer: Text


class ArithmeticEnv(SingleTurnEnv):
    """Up to `count` distinct problems on two numbers from 0 to `max_number`, each after one worked example."""

    def __init__(
        self,
        *,
        max_number: Annotated[int, Field(ge=1, le=10**9)] = 49,
        operation: Literal["+", "-", "*"] = "+",
        count: PositiveInt = 2500,
        reward: RewardChoice = _NUMBER_MATCH,
        holdout: Holdout = 0.1,
    ) -> None:
        super().__init__(reward, holdout)
        self._size, self._operation, self._count = max_number + 1, operation, count

    def tasks(self) -> list[Task]:
        pairs = self._size**2
        chosen = (divmod(n, self._size) for n in Random(0).sample(range(pairs), min(self._count, pairs)))
        return [self._task(a, b) for a, b in chosen if {a, b} != set(_EXAMPLE)]

    def _task(self, a: int, b: int) -> Task:
        # The example is an earlier turn. Put in the same message, a small model learns to copy its answer.
        example, problem = self._problem(*_EXAMPLE), self._problem(a, b)
        turns = [("user", example.prompt), ("assistant", example.answer), ("user", problem.prompt)]
        chat = [{"role": role, "content": content} for role, content in turns]
        return Task(chat, problem.answer, _SYSTEM, vars(problem) | {"a": a, "b": b})

    def _problem(self, a: int, b: int) -> MathTask:
        return MathTask(f"{a} {self._operation} {b}", str(_OPERATIONS[self._operation](a, b)))

    def split_key(self, task: Task) -> str:
        """Training on 3 + 5 would give away 5 + 3."""
        return str(sorted((task.row["a"], task.row["b"])))


class MathTasksEnv(SingleTurnEnv):
    def __init__(
        self,
        *,
        tasks: Annotated[Sequence[MathTask], Field(min_length=1)],
        system: str | None = None,
        reward: RewardChoice = _NUMBER_MATCH,
        holdout: Holdout = 0.2,
    ) -> None:
        super().__init__(reward, holdout)
        for index, task in enumerate(tasks if reward.traits.answer == "number" else ()):
            if as_number(task.answer) is None:
                raise InputError(
                    f"env.tasks.{index}: the answer {task.answer!r} is not a number. To compare text, set "
                    "env.reward to exact_match."
                )
        self._tasks = [Task(task.prompt, task.answer, system, vars(task)) for task in tasks]

    def tasks(self) -> list[Task]:
        return self._tasks
