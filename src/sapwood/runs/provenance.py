"""`Provenance`: under which conditions each of a run's steps was scored, and what its own code declared."""

from dataclasses import dataclass, field, replace

from sapwood.core.traits import Bounds
from sapwood.runs.conditions import TASKS, UNKNOWN, Conditions


@dataclass(frozen=True)
class Period:
    """Steps whose scores can be compared with each other."""

    conditions: Conditions
    trained_from: int = 0
    evaluated_from: int = 0
    """One less than `trained_from`, if the step that the run resumed from had not yet been evaluated."""
    changed: tuple[str, ...] = ()
    """What differs from the period before."""
    other_tasks_until: int = 0
    """The last step that trained under another split. A held-out task that was trained on by then is not scored."""


@dataclass(frozen=True)
class Provenance:
    """What `provenance.json` holds. A reader of a run imports none of the user's code, so its traits are kept here."""

    periods: tuple[Period, ...]
    bounds: Bounds | None = None
    """The lowest and highest possible reward."""
    advantage: dict[str, bool | None] = field(default_factory=dict)
    """The advantage's traits that the diagnosis reads."""
    held_out: str | None = None
    """A fingerprint of the tasks that are scored now."""
    knows_training: bool = False
    """Whether `trained_tasks.jsonl` has all that the weights were trained on since the base model."""
    leak: str | None = None
    """Sentences on the held-out tasks that were, or may have been, trained on, and on a test file's unscored rows."""

    @classmethod
    def of_early_release(cls, digest: str, comparable_from: int) -> "Provenance":
        """Such a run kept only the last step at which something changed, and not what."""
        last = Period(Conditions(digest), comparable_from, comparable_from, (UNKNOWN,) if comparable_from else ())
        return cls((Period(Conditions("")), last) if comparable_from else (last,))

    @property
    def latest(self) -> Period:
        return self.periods[-1]

    def differences(self, other: "Provenance") -> list[str]:
        """What differs between two runs' latest evaluations. Their training tasks don't count."""
        found = self.latest.conditions.differences(other.latest.conditions)
        held_out = {self.held_out, other.held_out} - {None}
        return ["the held-out tasks"] * (len(held_out) > 1) + [name for name in found if name != TASKS]

    def period_of(self, step: int, *, evaluation: bool) -> int:
        """The index of the period that a step's training batch, or its evaluation, belongs to."""
        starts = [period.evaluated_from if evaluation else period.trained_from for period in self.periods]
        return max(index for index, start in enumerate(starts) if start <= step)

    def continued(self, conditions: Conditions, start: int, *, is_evaluated: bool, same_tasks: bool) -> "Provenance":
        """The periods of a run that goes on from step `start`. Later ones are dropped, as their steps are redone."""
        if not start:
            return replace(self, periods=(Period(conditions),))
        *earlier, last = (period for period in self.periods if period.evaluated_from <= start)
        if not (changed := last.conditions.differences(conditions)):
            return replace(self, periods=(*earlier, replace(last, conditions=conditions)))
        until = last.other_tasks_until if same_tasks and TASKS not in changed else start
        new = Period(conditions, start + 1, start + is_evaluated, tuple(changed), until)
        return replace(self, periods=(*earlier, last, new))
