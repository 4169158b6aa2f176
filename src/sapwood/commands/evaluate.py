"""`OfflineEvaluator`: scores a run's checkpoints after the fact."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sapwood.commands.launch import extra_scores, resumed_config, setup_of
from sapwood.core.errors import InputError
from sapwood.core.records import Group
from sapwood.runs.checkpoints import Checkpoint, examine_all
from sapwood.runs.metrics import paired_gain, summarise
from sapwood.runs.run_folder import Run
from sapwood.system.files import require_writable, write_table
from sapwood.system.signals import run_until_signalled
from sapwood.training.health import Health

log = logging.getLogger(__name__)

Row = dict[str, Any]
_IN_THIS_PROCESS = ("cluster=null", "engine=null", "loop.max_staleness=0")


class OfflineEvaluator:
    """The overrides apply to this evaluation alone. It writes only under `eval/`, so the run may be training."""

    def __init__(self, run: str | Path, overrides: Sequence[str] = ()) -> None:
        self._run = Run(run)
        self._config = resumed_config(run, [*_IN_THIS_PROCESS, *overrides])
        self._setup = setup_of(self._config)
        if not self._setup.held_out_tasks and not self._config.eval.inspect:
            raise InputError(f"{run} held out no task, so there is nothing to score it on")
        if self._setup.fingerprint() != self._run.identity().tasks:
            log.warning("The tasks are not those that %s was trained with, so some may have been trained on.", run)
        self.csv_path = self._run.folder / "eval" / "offline_eval.csv"
        self.plot_path = self.csv_path.with_suffix(".png")
        self.damaged: list[Checkpoint] = []

    def evaluate(self, on_row: Callable[[Row], None] | None = None) -> list[Row]:
        """A row for the starting model, as step 0, and for each intact checkpoint. The rest go in `damaged`."""
        from sapwood.runs.plot import plot_held_out

        require_writable(self.csv_path.parent)
        rows: list[Row] = []
        run_until_signalled(self._evaluate(rows, on_row or (lambda _: None)))
        write_table(self.csv_path, rows)
        plot_held_out({self._run.folder.resolve().name: rows}, self.plot_path)
        return rows

    async def _evaluate(self, rows: list[Row], on_row: Callable[[Row], None]) -> None:
        setup, health = self._setup, Health()
        self.damaged = []
        try:
            collector, further = await setup.open(), extra_scores(self._config, self._run)
            constant = await setup.best_constant_reward()
            start: list[Group] | None = None
            for step, path in self._weights_to_score():
                learner = setup.new_learner()
                try:
                    if path:
                        learner.load(path)
                except (InputError, FileNotFoundError):
                    if path is None or path.exists():
                        raise
                    continue  # the run is still training, and has pruned it
                policy = learner.snapshot()
                groups = health.check(await collector.evaluate(policy), step, training=False)
                self._run.record_gifs(step, groups)
                start = groups if step == 0 else start
                row = {"checkpoint": path.name if path else "base", **summarise(step, groups)}
                row |= await further(policy) if further else {}
                row |= {} if start is None else paired_gain(start, groups)
                rows.append(row if constant is None else row | {"constant_reward": constant})
                on_row(rows[-1])
        finally:
            await setup.close()

    def _weights_to_score(self) -> list[tuple[int, Path | None]]:
        """(step, checkpoint) pairs, where None is the base model. A run with `init_from` has its own step 0."""
        whole: list[tuple[int, Path | None]] = [] if self._config.model.init_from else [(0, None)]
        for checkpoint in examine_all(self._run.checkpoints_folder):
            if checkpoint.damage is None:
                whole.append((checkpoint.step or 0, checkpoint.path))
            else:
                self.damaged.append(checkpoint)
                log.warning("%s is damaged, and is not scored: %s.", checkpoint.path, checkpoint.damage)
        return whole
