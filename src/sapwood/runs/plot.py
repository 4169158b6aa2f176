"""Reward curves, of one run or of several overlaid."""

import io
import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sapwood.runs.account import Account
from sapwood.runs.run_folder import Run
from sapwood.system.files import write_atomically

Rows = Sequence[Mapping[str, Any]]
_SUPERVISED = "#3d6fa8"


def plot_rewards(run: Run) -> None:
    write_atomically(run.plot_path, reward_png(run, Account.of(run)))


def reward_png(run: Run, account: Account) -> bytes:
    figure, axes = _new_figure(run.folder.resolve().name)
    period_of = account.provenance.period_of
    rewarded = (line for line in account.history.lines if line["reward"] is not None)
    for _, lines in groupby(rewarded, lambda line: period_of(line["step"], evaluation=False)):
        steps, rewards = _columns(list(lines), "step", "reward")
        axes.plot(steps, rewards, ".-", color="#b08d57", linewidth=1.2, markersize=3, label="training batch")
    for _, rows in groupby(run.evaluations(), lambda row: period_of(row["global_step"], evaluation=True)):
        _draw_held_out(axes, list(rows), "held out, with 95% interval", "#23654a")
    if supervised := [line for line in account.history.imitation_lines if line["reward"] is None]:
        _draw_loss(axes, supervised)
    if 0 < (warm := account.history.warm_steps) < account.step:
        axes.axvspan(0, warm, color=_SUPERVISED, alpha=0.08, linewidth=0, label="warm start, before RL")
    for change in account.breaks:
        axes.axvline(change.after_step + 0.5, color="grey", linestyle=":", label="the tasks or their scoring changed")
    return _png(figure)


def plot_held_out(curves: Mapping[str, Rows], path: Path) -> None:
    """One curve for each name, and a line for the best constant answer where the rows give it."""
    figure, axes = _new_figure("Held-out reward, with 95% intervals")
    span = max((row["global_step"] for rows in curves.values() for row in rows), default=1)
    for index, (name, rows) in enumerate(curves.items()):
        spacing = span * min(0.008, 0.05 / len(curves))  # or the bars would hide each other
        nudge = spacing * (index - (len(curves) - 1) / 2)
        _draw_held_out(axes, rows, name, None, nudge)
    for level in {row["constant_reward"] for rows in curves.values() for row in rows if "constant_reward" in row}:
        axes.axhline(level, color="grey", linestyle="--", linewidth=1, label=f"best constant answer ({level:.2f})")
    write_atomically(path, _png(figure))


def _new_figure(title: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="step", ylabel="mean reward")
    axes.set_title(title, loc="left", parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    return figure, axes


def _draw_held_out(axes: Any, rows: Rows, label: str, colour: str | None, nudge: float = 0.0) -> None:
    steps, means, low, high = _columns(rows, "global_step", "reward_mean", "reward_low", "reward_high")
    axes.errorbar(steps + nudge, means, [means - low, high - means], fmt="o-", color=colour, capsize=3, label=label)


def _draw_loss(axes: Any, lines: Rows) -> None:
    """On an axis of its own, behind the rewards."""
    right = axes.twinx()
    right.plot(
        *_columns(lines, "step", "loss"), color=_SUPERVISED, linewidth=1, alpha=0.7, label="training loss (right)"
    )
    right.set_ylabel("loss", color=_SUPERVISED)
    right.set_ylim(bottom=min(0, *(line["loss"] or 0 for line in lines)))
    right.tick_params(axis="y", colors=_SUPERVISED)
    right.spines["top"].set_visible(False)
    axes.set_zorder(right.get_zorder() + 1)
    axes.patch.set_visible(False)


def _png(figure: Figure) -> bytes:
    drawn = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    labels = {label: handle for pairs in drawn for handle, label in pairs}
    columns = max(1, 72 // (max(map(len, labels), default=1) + 8))
    figure.set_figheight(4 + 0.22 * math.ceil(len(labels) / columns))
    if labels:
        legend = figure.legend(labels.values(), labels, loc="outside lower center", ncols=columns, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def _columns(rows: Rows, *names: str) -> list[np.ndarray]:
    """A missing value becomes NaN, which leaves a gap."""
    return [np.array([row[name] for row in rows], float) for name in names]
