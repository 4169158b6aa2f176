"""`Unsolved`: the held-out tasks that have not succeeded in any evaluation so far."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from sapwood.core.records import Group
from sapwood.core.traits import Bounds
from sapwood.runs.account import Account
from sapwood.runs.history import with_logged_outcomes
from sapwood.runs.metrics import RewardsByTask
from sapwood.runs.outcomes import logged_outcomes, outcomes_of
from sapwood.runs.run_folder import Run
from sapwood.runs.stored import read_record
from sapwood.runs.task_texts import TaskText, TaskTexts


@dataclass(frozen=True)
class Unsolved:
    headline: str
    tasks: dict[int, TaskText]
    """In order of number. A text is empty where the run kept none."""
    text_step: int | None
    """The step that the replies are from."""

    @classmethod
    def of(cls, run: Run, account: Account) -> Self | None:
        """None if there are none, or if the rewards don't tell a success from a failure."""
        evaluations = [_scored(run, account, row["global_step"]) for row in account.scores]
        trained = [x["reward"] for x in account.history.lines[account.history.since :] if x["reward"] is not None]
        floor = _floor(account.provenance.bounds, evaluations, trained)
        return cls._among(evaluations, floor, lambda: _latest_texts(run, account))

    @classmethod
    def in_one(cls, step: int, groups: Sequence[Group], bounds: Bounds | None) -> Self | None:
        """From a single evaluation, which the run folder need not hold."""
        evaluations = [RewardsByTask.of(groups)]
        return cls._among(evaluations, _floor(bounds, evaluations), lambda: TaskTexts.of(step, outcomes_of(groups)))

    @classmethod
    def _among(
        cls, given: Sequence[RewardsByTask], floor: float | None, read_texts: Callable[[], TaskTexts | None]
    ) -> Self | None:
        evaluations = [scored for scored in given if scored.rewards]
        if all(scored.succeeded for scored in evaluations):
            verdicts, never = [scored.succeeded or {} for scored in evaluations], "never succeeded"
        elif floor is not None:
            verdicts = [{task: x > floor for task, x in scored.rewards.items()} for scored in evaluations]
            never = f"never got a reward above {floor:zg}"
        else:
            return None
        judged = {task for each in verdicts for task in each}
        if not (failed := sorted(judged - {task for each in verdicts for task in each if each[task]})):
            return None
        where = f"in {len(evaluations)} evaluation{'s' * (len(evaluations) > 1)}"
        kept = f" (the run no longer has the other {lost})" if (lost := len(given) - len(evaluations)) else ""
        texts = read_texts()
        tasks = {task: texts.tasks.get(task, TaskText()) if texts else TaskText() for task in failed}
        headline = f"{len(failed)} of {len(judged)} held-out tasks {never}, {where}{kept}."
        return cls(headline, tasks, texts.step if texts else None)


def _scored(run: Run, account: Account, step: int) -> RewardsByTask:
    scored = account.scored_at(step)
    is_early = scored.succeeded is None and step not in account.offline
    return with_logged_outcomes(scored, run, step) if is_early else scored


def _floor(bounds: Bounds | None, evaluations: Iterable[RewardsByTask], trained: Iterable[float] = ()) -> float | None:
    """The reward of an outright failure. Partial credit may be as good as it gets, so it doesn't count as one.

    Without declared bounds, only the usual 0 and -1 are trusted: the lowest of a reward model's scores means nothing.
    """
    if bounds:
        return bounds[0]
    seen = [reward for scored in evaluations for reward in scored.rewards.values()]
    seen += trained
    return min(seen) if seen and min(seen) in (0, -1) and max(seen) > 0 else None


def _latest_texts(run: Run, account: Account) -> TaskTexts | None:
    """`sapwood eval` keeps no replies. The stored ones may be of a step that a resume has dropped."""
    steps = [row["global_step"] for row in account.scores if row["global_step"] not in account.offline]
    if (stored := read_record(run.task_texts_path, TaskTexts)) and stored.step in steps[-1:]:
        return stored
    for step in reversed(steps):
        if outcomes := logged_outcomes(run.rollouts.read(step, "eval"), None):
            return TaskTexts.of(step, outcomes)
    return None
