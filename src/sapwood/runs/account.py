"""`Account`: the one account of a run. The terminal, dashboard, report and job status show it, and work out nothing."""

from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass
from typing import Self, cast

from sapwood.core.figures import listed, number
from sapwood.runs.classes import Confusion
from sapwood.runs.conditions import TASKS, UNKNOWN
from sapwood.runs.diagnosis import Finding, diagnose
from sapwood.runs.held_out import offline_scores
from sapwood.runs.history import History
from sapwood.runs.instructions import InstructionResult
from sapwood.runs.intervals import Gain, paired_gain
from sapwood.runs.metrics import RewardsByTask
from sapwood.runs.provenance import Provenance
from sapwood.runs.reports import Figure, HeldOutScores, RunResult
from sapwood.runs.run_folder import Run
from sapwood.runs.status import State, Status, status_of

_COUNTS = ("global_step", "episodes")


def _is_empty(row: HeldOutScores) -> bool:
    """Whether an evaluation has no reward, and no other score such as Inspect's."""
    return all(x is None for key, x in row.items() if key not in _COUNTS)


@dataclass(frozen=True)
class Break:
    """A point at which the tasks or their scoring changed, so that scores on its two sides can't be compared."""

    after_step: int
    text: str
    has_new_tasks: bool
    """Whether a task's number may mean another task afterwards."""


@dataclass(frozen=True)
class Account:
    status: Status
    history: History
    provenance: Provenance
    saved_step: int
    scores: list[HeldOutScores]
    """The held-out scores under the run's latest conditions, in order of step. Only these can be compared."""
    earlier_scores: list[HeldOutScores]
    """Training's scores from before the last break."""
    offline: dict[int, RewardsByTask]
    """The evaluations among `scores` that are from `sapwood eval`."""
    other_offline: list[str]
    """What differed, if the last `sapwood eval` was under other conditions."""
    findings: list[Finding]

    @classmethod
    def of(cls, run: Run) -> Self:
        provenance = run.provenance()
        status, history, conditions = status_of(run), History.of(run), provenance.latest.conditions
        inline, found = {row["global_step"]: row for row in history.evaluations}, offline_scores(run)
        comparable = (scores.steps.items() for scores in found if not scores.conditions.differences(conditions))
        offline = {step: x for steps in comparable for step, x in steps if step not in inline}
        rows = inline | {step: cast(HeldOutScores, score.row) for step, score in offline.items()}
        steps = sorted(step for step, row in rows.items() if step <= len(history.lines) and not _is_empty(row))
        other = found[-1].conditions.differences(conditions) if found else []
        saved, scores = run.saved_step(), [rows[step] for step in steps]
        earlier = [row for row in run.evaluations() if row["global_step"] < provenance.latest.evaluated_from]
        by_task = {step: score.scored for step, score in offline.items()}
        account = cls(status, history, provenance, saved, scores, earlier, by_task, other, diagnose(history))
        for row in filter(None, (account.first, account.warm_start, account.latest)):
            account.scored_at(row["global_step"])  # so that a damaged file is found here, and not by a reader
        return account

    def scored_at(self, step: int) -> RewardsByTask:
        """One of `scores`, task by task."""
        return self.offline[step] if step in self.offline else self.history.scored_at(step)

    @property
    def ends(self) -> list[RewardsByTask]:
        """The first and the latest of `scores`, task by task."""
        return [self.scored_at(row["global_step"]) for row in (self.first, self.latest) if row]

    @property
    def confusions(self) -> tuple[Confusion, Confusion | None] | None:
        """For tasks with choices, that of the latest score, and that of the first if it is known."""
        *before, after = [scored.confusion for scored in self.ends] or [None]
        return (after, before[0] if before else None) if after else None

    @property
    def instructions(self) -> tuple[tuple[InstructionResult, ...], tuple[InstructionResult, ...]]:
        """The results by instruction of the latest score, and of the first. Either may be empty."""
        *before, after = [scored.instructions for scored in self.ends] or [()]
        return after, before[0] if before else ()

    @property
    def state(self) -> State:
        return self.status.state

    @property
    def error(self) -> str | None:
        return self.status.error

    @property
    def step(self) -> int:
        return len(self.history.lines)

    @property
    def steps(self) -> int:
        return self.history.total_steps

    @property
    def first(self) -> HeldOutScores | None:
        """The score that `gain` starts from. None unless there is a later one."""
        return self.scores[0] if len(self.scores) > 1 else None

    @property
    def latest(self) -> HeldOutScores | None:
        return self.scores[-1] if self.scores else None

    @property
    def warm_start(self) -> HeldOutScores | None:
        """The score of the warm start alone. None unless RL has a later one."""
        return next((row for row in self.scores[:-1] if 0 < row["global_step"] == self.history.warm_steps), None)

    @property
    def gain(self) -> Gain | None:
        return self._gain_since(self.first)

    @property
    def rl_gain(self) -> Gain | None:
        """What RL added to the warm start."""
        return self._gain_since(self.warm_start)

    def _gain_since(self, row: HeldOutScores | None) -> Gain | None:
        if not row:
            return None
        return paired_gain(self.scored_at(row["global_step"]).rewards, self.ends[-1].rewards, self.provenance.bounds)

    @property
    def breaks(self) -> list[Break]:
        changes = ((period.trained_from - 1, period.changed) for period in self.provenance.periods[1:])
        return [
            Break(step, f"After step {step}, {listed(changed)} changed", TASKS in changed or UNKNOWN in changed)
            for step, changed in changes
        ]

    @property
    def headline(self) -> str:
        """The state, in a sentence."""
        if self.state == "finished":
            return f"Finished at step {self.step}."
        where = f"{self.state.capitalize()} at step {self.step} of {self.steps}"
        if self.state == "running":
            return f"{where}."
        cause = ". Its process was killed, as for lack of memory, or its machine went down"
        saved = f"Step {self.saved_step} is saved" if self.saved_step else "No step is saved"
        return f"{where}{cause * (self.state == 'ended unexpectedly')}. {saved}."

    @property
    def notes(self) -> list[str]:
        """What a reader must know in order not to misread the scores."""
        return list(self._notes())

    def _notes(self) -> Iterator[str]:
        if self.breaks:
            yield f"{self.breaks[-1].text}, so scores from before that are not compared with later ones."
        if empty := [str(row["global_step"]) for row in self.history.evaluations if _is_empty(row)]:
            yield f"No held-out episode got a reward at step {listed(empty)}."
        if self.provenance.leak:
            yield self.provenance.leak
        scored = self.latest["global_step"] if self.latest else None
        if self.state != "running" and (self.scores or self.breaks) and self.saved_step > (scored or 0):
            last = "" if scored is None else f": the latest is of step {scored}"
            yield f"The weights of step {self.saved_step} have no held-out score{last}. `sapwood eval` scores them."
        if self.other_offline:
            yield f"The last `sapwood eval` differed in {listed(self.other_offline)}, so its scores are not shown."
        warm, rl = self.history.lines[: self.history.warm_steps], self.history.lines[self.history.warm_steps :]
        if skipped := sum(not line["updates"] for line in warm):
            yield f"{skipped} of {len(warm)} warm-start steps had nothing to imitate, and changed no weights."
        if skipped := sum(not line["updates"] for line in rl):
            steps = f"{len(rl)} {'RL ' * bool(warm)}steps"
            yield f"{skipped} of {steps} had no learning signal, and left the weights as they were."

    def differences(self, other: "Account") -> list[str]:
        """What keeps two runs' held-out scores from being compared. Empty if nothing does."""
        return self.provenance.differences(other.provenance)

    def result(self) -> RunResult:
        """The account as JSON, with each figure also as text."""
        first, latest, gain = self.first, self.latest, self.gain
        warm_start, rl_gain = self.warm_start, self.rl_gain
        return {
            "state": self.state,
            "headline": self.headline,
            "error": self.error,
            "first": self._figure(first) if first else None,
            "latest": self._figure(latest) if latest else None,
            "gain": self._figure(latest, gain) if gain and latest else None,
            "warm_start_steps": self.history.warm_steps,
            "warm_start": self._figure(warm_start) if warm_start else None,
            "rl_gain": self._figure(latest, rl_gain) if rl_gain and latest else None,
            "breaks": list(map(asdict, self.breaks)),
            "notes": self.notes,
        }

    def _figure(self, row: HeldOutScores, gain: Gain | None = None) -> Figure:
        """The score in `row`, or else the gain that ends at it."""
        mean, low, high = astuple(gain)[:3] if gain else (row["reward_mean"], row["reward_low"], row["reward_high"])
        step = row["global_step"]
        offline = step in self.offline
        return Figure(step=step, mean=mean, low=low, high=high, text=number(mean, low, high), offline=offline)
