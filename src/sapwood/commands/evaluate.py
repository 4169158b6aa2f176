"""`OfflineEvaluator`: scores a run's checkpoints after the fact."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sapwood.commands.launch import extra_scores, resumed_config, setup_of
from sapwood.commands.lineage import ignoring_state, provenance_from, resumed_conditions
from sapwood.commands.other_data import config_for_data, setup_for_data
from sapwood.commands.pinned_choices import pin_choices
from sapwood.commands.starting_point import unused_teacher
from sapwood.config.loading import Overrides, as_list
from sapwood.core.errors import InputError
from sapwood.core.figures import listed
from sapwood.core.protocols import Setup
from sapwood.core.records import Group
from sapwood.runs.checkpoints import Checkpoint, PruneGuard, all_checkpoints, examine
from sapwood.runs.held_out import OfflineScore, OfflineScores, add_offline_scores, data_scores_path
from sapwood.runs.intervals import paired_gain
from sapwood.runs.metrics import RewardsByTask, summarise
from sapwood.runs.run_folder import Run
from sapwood.system.files import require_writable, write_table
from sapwood.system.signals import run_until_signalled
from sapwood.training.health import Health

log = logging.getLogger(__name__)

Row = dict[str, Any]
_IN_THIS_PROCESS = ("cluster=null", "engine=null", "loop.max_staleness=0")


class OfflineEvaluator:
    """The overrides apply to this evaluation alone. It changes nothing that training wrote, so the run may be going.

    `data` is a file, or rows, to score in place of the held-out tasks. Its scores are kept apart from the run's own.
    """

    def __init__(self, run: str | Path, overrides: Overrides = (), *, data: Any = None) -> None:
        self._run, overrides = Run(run), [*_IN_THIS_PROCESS, *as_list(overrides)]
        stand_in = unused_teacher(self._run, overrides, data is not None)
        overrides += [stand_in] if stand_in else []
        changes = {"teacher": None} if stand_in else {}
        self.data_name: str | None = None
        if data is None:
            self._config = config = pin_choices(resumed_config(run, overrides)).model_copy(update=changes)
            self._setup: Setup = setup_of(config)
        else:
            self._config = config = pin_choices(config_for_data(self._run, overrides, data)).model_copy(update=changes)
            self._setup = setup = setup_for_data(self._run, config)
            self.data_name = setup.builder.test_file_name
        if not self._setup.held_out_tasks and not config.eval.inspect:
            advice = ". Give it a file with --data." * ("test_path" in config.env.options)
            raise InputError(f"{run} held out no task, so there is nothing to score it on{advice}")
        conditions = resumed_conditions(self._run, config, tasks := self._setup.fingerprint())
        step = len(self._run.metrics())
        self.provenance = provenance_from(max(step, 1), self._run, config, self._setup, tasks, conditions)
        changed = self._run.provenance().latest.conditions.differences(conditions)
        if changed and not self.data_name:
            log.warning("These scores can't be compared with those of %s's training: %s changed.", run, listed(changed))
        if self.provenance.leak:
            log.warning("%s", self.provenance.leak)
        self.csv_path = self._run.folder / "eval" / "offline_eval.csv"
        if self.data_name:
            self.csv_path = data_scores_path(self._run, self.data_name, conditions)
        self.plot_path = self.csv_path.with_suffix(".png")
        is_apart = changed or self._run.saved_config()["eval"].get("gifs")
        self.gifs_folder = self._run.offline_folder / "gifs" if is_apart else self._run.gifs_folder
        self.damaged: list[Checkpoint] = []
        self.scored: dict[int, RewardsByTask] = {}
        """By step, after `evaluate`."""
        self.start_groups: list[Group] = []
        self.last_groups: list[Group] = []

    def evaluate(self, on_row: Callable[[Row], None] | None = None) -> list[Row]:
        """A row for the starting model, as step 0, and for each intact checkpoint. The rest go in `damaged`."""
        from sapwood.runs.plot import plot_held_out

        require_writable(self.csv_path.parent)
        rows: list[Row] = []
        with ignoring_state(self._config):
            run_until_signalled(self._evaluate(rows, on_row or (lambda _: None)))
        write_table(self.csv_path, rows)
        name = self._run.folder.resolve().name
        plot_held_out({f"{name} on {self.data_name}" if self.data_name else name: rows}, self.plot_path)
        return rows

    async def _evaluate(self, rows: list[Row], on_row: Callable[[Row], None]) -> None:
        setup, health = self._setup, Health()
        self.damaged, self.scored = [], {}
        try:
            collector, further = await setup.open(), extra_scores(self._config, self._run)
            constant, learner = await setup.best_constant_reward(), setup.new_learner()
            for step, path in self._weights_to_score():
                if path:
                    learner.load(path)
                policy = learner.snapshot()
                groups = health.check(await collector.evaluate(policy), step, training=False)
                self._run.record_gifs(step, groups, self.gifs_folder)
                scores = summarise(step, groups, await further(policy) if further else {}, setup.reward_bounds)
                self.scored[step] = by_task = RewardsByTask.of(groups)
                self.start_groups, self.last_groups = self.start_groups if step else groups, groups
                if not self.data_name:
                    scored = {step: OfflineScore(dict(scores), by_task)}
                    add_offline_scores(self._run, OfflineScores(self.provenance.latest.conditions, scored))
                row = {"checkpoint": path.name if path else "base", **scores}
                if start := self.scored.get(0):
                    gain = paired_gain(start.rewards, by_task.rewards, setup.reward_bounds)
                    row |= {"gain": gain and gain.mean, "gain_low": gain and gain.low, "gain_high": gain and gain.high}
                rows.append(row if constant is None else row | {"constant_reward": constant})
                on_row(rows[-1])
        finally:
            await setup.close()

    def _weights_to_score(self) -> Iterator[tuple[int, Path | None]]:
        """(step, checkpoint) pairs. The base model, None, comes first. A run with `init_from` has its own step 0."""
        guards = {path: PruneGuard(path) for path in all_checkpoints(self._run.checkpoints_folder)}
        if not self._config.model.init_from:
            yield 0, None
        for path, guard in guards.items():
            if (checkpoint := examine(path)).damage is None:
                yield checkpoint.step or 0, path
            elif path.exists():  # or else the trainer pruned it as it was listed
                self.damaged.append(checkpoint)
                log.warning("%s is damaged, and is not scored: %s.", path, checkpoint.damage)
            guard.release()
