"""The `eval` command, which ends in a table and a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from sapwood.cli.terminal import err, number, out, plain, short_path
from sapwood.commands.evaluate import OfflineEvaluator
from sapwood.core.errors import InputError

_SHOWN_ALREADY = ("checkpoint", "global_step", "episodes", "constant_reward", "reward_mean", "reward_std", "reward_low")


def evaluate_runs(arguments: Sequence[str], plot: Path | None) -> None:
    """An argument with `=` is an override, unless it is a folder, as a sweep's runs are."""
    folders = [argument for argument in arguments if "=" not in argument or Path(argument).is_dir()]
    overrides = [argument for argument in arguments if argument not in folders]
    if not folders:
        raise InputError("name at least one run folder")
    evaluators = {folder: OfflineEvaluator(folder, overrides) for folder in folders}
    curves = {}
    for folder, evaluator in evaluators.items():
        rows = evaluator.evaluate(lambda row: err.print(f"scored {plain(row['checkpoint'])}"))
        name = Path(folder).resolve().name
        curves[folder if name in curves else name] = rows
        out.print("", _checkpoints(rows), sep="")
        if rows and "constant_reward" in rows[0]:
            out.print(f"The best constant answer earns {number(rows[0]['constant_reward'])}.")
        out.print(f"Wrote {short_path(evaluator.csv_path)} and {short_path(evaluator.plot_path)}", soft_wrap=True)
    if plot or len(curves) > 1:
        from sapwood.runs.plot import plot_held_out

        plot = plot or evaluators[folders[0]].plot_path.with_name("comparison.png")
        plot_held_out(curves, plot)
        out.print(f"The runs are overlaid in {short_path(plot)}", soft_wrap=True)


def _checkpoints(rows: Sequence[Mapping[str, Any]]) -> Table:
    hidden = {*_SHOWN_ALREADY, "reward_high", "gain", "gain_low", "gain_high"}
    others = [name for name in dict.fromkeys(name for row in rows for name in row) if name not in hidden]
    table = Table("step", "reward (95%)", "gain over step 0 (95%)", box=None, pad_edge=False)
    for name in others:
        table.add_column(plain(name), overflow="fold")
    for row in rows:
        reward = number(row["reward_mean"], row["reward_low"], row["reward_high"])
        gain = number(row.get("gain"), row.get("gain_low"), row.get("gain_high")) if row["global_step"] else ""
        table.add_row(str(row["global_step"]), reward, gain, *(number(row.get(name)) for name in others))
    return table
