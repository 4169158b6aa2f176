"""A run's curves. Each is a list of segments, one for each period whose values can be compared with each other."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np

from sapwood.core.figures import number
from sapwood.runs.account import Account
from sapwood.runs.rollouts import Kind
from sapwood.service.dashboard.episodes import Json

Row = Mapping[str, Any]
MAX_POINTS = 400
_DEFAULT_CURVES = ("reward", "kl", "entropy", "length", "reply_tokens", "grad_norm", "logprob_gap", "teacher_kl")
_NOT_CURVES = ("step", "global_step")


def training_curves(account: Account, every: bool) -> dict[str, Json]:
    """Without `every`, only those that the page shows unasked."""
    lines, warm = account.history.lines, account.history.warm_steps
    speeds = [{"step": line["step"], "speed": _speed(line)} for line in lines]
    curves = _curves(_by_period(account, lines, "train", "step"), "step", () if every else _DEFAULT_CURVES, warm)
    losses = [{"step": line["step"], "imitation_loss": line["loss"]} for line in account.history.imitation_lines]
    curves |= _curves([losses], "step")
    if last := next((line for line in reversed(lines) if line["reward"] is not None), None):
        curves["reward"]["latest"] = f"{number(last['reward'])} at step {last['step']}"
    return curves | _curves(_by_period(account, speeds, "train", "step"), "step", cut=warm)


def held_out_curves(account: Account) -> dict[str, Json]:
    """The last segment has the account's scores. It can reach back past a break, where `sapwood eval` scored again."""
    earlier = _by_period(account, account.earlier_scores, "eval", "global_step")[:-1]
    curves = _curves([*earlier, account.scores], "global_step", cut=account.history.warm_steps)
    for side in ("low", "high"):
        if edge := curves.pop(f"reward_{side}", None):
            for segment, bounds in zip(curves["reward_mean"]["segments"], edge["segments"], strict=True):
                segment[side] = bounds["y"]
    latest: Row = account.latest or {}
    for name, curve in curves.items():
        curve["latest"] = f"{number(latest.get(name))} at step {latest['global_step']}" if latest else number(None)
    return {f"eval/{name}": curve for name, curve in curves.items()}


def task_history(account: Account, kind: Kind, rewards: Mapping[int, Sequence[float]]) -> list[Json]:
    """A curve for each set of tasks that the run has had, since a task's number then names another question."""
    rows = [{"x": step, "y": sum(x) / len(x), "low": min(x), "high": max(x)} for step, x in sorted(rewards.items())]
    parts: list[Json] = []
    for start, own in zip([None, *account.breaks], _by_period(account, rows, kind, "x"), strict=True):
        if not start or start.has_new_tasks:
            parts.append({"text": start and start.text, "segments": []})
        if own:
            parts[-1]["segments"].append({name: [row[name] for row in own] for name in own[0]})
    return parts


def _by_period(account: Account, rows: Iterable[Row], kind: Kind, axis: str) -> list[Sequence[Row]]:
    def period(row: Row) -> int:
        return account.provenance.period_of(row[axis], evaluation=kind == "eval")

    found = {index: list(same) for index, same in groupby(rows, period)}
    return [found.get(index, []) for index in range(len(account.provenance.periods))]


def _speed(line: Row) -> float | None:
    amount, seconds = line.get("tokens_sampled", line.get("env_steps")), line.get("step_seconds")
    return amount / seconds if amount and seconds else None


def _curves(periods: Sequence[Sequence[Row]], axis: str, only: Sequence[str] = (), cut: int = 0) -> dict[str, Json]:
    rows = list(chain.from_iterable(periods))
    names = only or [name for name in dict.fromkeys(chain.from_iterable(rows)) if name not in _NOT_CURVES]
    size = -(-len(rows) // MAX_POINTS)
    segments: dict[str, list[Json]] = {name: [] for name in names}
    for own in filter(None, periods):
        steps, table = [row[axis] for row in own], np.array([tuple(map(row.get, names)) for row in own], float)
        for name, values in zip(names, table.T, strict=True):
            segments[name].append(downsampled(steps, values, size, cut) | {"is_earlier": own is not periods[-1]})
    return {name: {"segments": x} for name, x in segments.items() if any(y is not None for s in x for y in s["y"])}


def downsampled(steps: Sequence[int], values: np.ndarray, size: int, cut: int = 0) -> Json:
    """The mean of every `size` values, with their range and the step of the lowest, so that no spike is hidden.

    The first and the last value are left as they are, since a reader takes them for the start and the result.
    No mean spans step `cut` and the next, where a warm start ends.
    """
    starts = sorted({0, *range(1, len(steps), size), min(bisect_right(steps, cut), len(steps) - 1), len(steps) - 1})
    ends = [*starts[1:], len(steps)]
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(np.isfinite(values), starts)
    segment = {"x": [steps[end - 1] for end in ends], "y": _rounded(means)}
    if len(starts) == len(steps):
        return segment
    known = np.where(np.isnan(values), np.inf, values)
    return segment | {
        "low": _rounded(np.fmin.reduceat(values, starts)),
        "high": _rounded(np.fmax.reduceat(values, starts)),
        "worst": [steps[start + int(known[start:end].argmin())] for start, end in zip(starts, ends, strict=True)],
    }


def _rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in values.tolist()]
