"""For a simulator whose instruction varies: an evaluation's results for each instruction."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from sapwood.core.figures import number
from sapwood.runs.excerpts import Block, shortened
from sapwood.runs.outcomes import Outcome
from sapwood.system.secrets import secret_hider

MAX_LISTED = 12
"""With more, the terminal lists only the worst."""


@dataclass(frozen=True)
class InstructionResult:
    instruction: str
    episodes: int
    reward: float
    success: float | None
    """The share of its episodes that succeeded. None if the environment doesn't report success."""

    @property
    def figure(self) -> str:
        return number(self.reward) if self.success is None else f"{self.success:.2f}"


def results_by_instruction(outcomes: Sequence[Outcome]) -> list[InstructionResult]:
    """The worst comes first. Empty unless there are several instructions."""
    scores, hide = defaultdict(list), secret_hider()
    for outcome in outcomes:
        if outcome.instruction is not None:
            scores[outcome.instruction].append(outcome.score)
    if len(scores) < 2:
        return []
    has_success = any("success" in outcome.score.metrics for outcome in outcomes)
    results = []
    for instruction, own in scores.items():
        success = fmean(score.metrics.get("success", 0) for score in own) if has_success else None
        results.append(InstructionResult(hide(instruction), len(own), fmean(x.reward or 0 for x in own), success))
    return sorted(results, key=lambda result: (result.success or 0, result.reward))


def measure_of(results: Sequence[InstructionResult]) -> str:
    return "reward" if results[0].success is None else "success"


def figures(after: Sequence[InstructionResult], before: Sequence[InstructionResult]) -> list[list[str]]:
    """For each of `after`, its figure, preceded by the earlier one if there was an earlier evaluation."""
    earlier = {result.instruction: result.figure for result in before}
    return [[*([earlier.get(x.instruction, "none")] if before else []), x.figure] for x in after]


def instruction_tables(
    after: Sequence[InstructionResult], before: Sequence[InstructionResult], width: int
) -> Iterator[Block]:
    if not after:
        return
    listed, measure = after[:MAX_LISTED], measure_of(after)
    which = f"The {MAX_LISTED} worst of {len(after)} instructions" if len(after) > MAX_LISTED else "Each instruction"
    yield f"{which}, lowest {measure} first{' (before → after)' * bool(before)}."
    changes = [" → ".join(ends) for ends in figures(listed, before)]
    # Instructions often differ by one word, so a long one is wrapped before it is cut.
    rows = ([shortened(x.instruction, 3 * width), str(x.episodes), c] for x, c in zip(listed, changes, strict=True))
    yield [["Instruction", "episodes", measure], *rows]
