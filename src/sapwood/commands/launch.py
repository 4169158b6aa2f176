"""`train` and `resume`: check all that can be checked quickly, then hand a collector and a learner to the loop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from sapwood.cluster.setup import ClusterSetup
from sapwood.commands.lineage import (
    has_same_tasks,
    ignoring_state,
    inherited_tasks,
    provenance_from,
    resumed_conditions,
)
from sapwood.commands.pinned_choices import pin_choices
from sapwood.commands.starting_point import pin_start, pin_teacher, refuse_past_warm_start, with_own_start_as_teacher
from sapwood.config.idle_keys import warn_of_idle_keys
from sapwood.config.loading import (
    Overrides,
    as_list,
    load_config,
    load_continued_config,
    override_keys,
    unused_run_folder,
)
from sapwood.config.model import ADAPTER_KEYS
from sapwood.config.peft_adapter import is_foreign_adapter
from sapwood.config.schema import TEXT, Config
from sapwood.config.upgrade import read_saved_config
from sapwood.control.setup import ControlSetup
from sapwood.core.errors import InputError, LearnerLostError
from sapwood.core.figures import listed
from sapwood.core.protocols import Setup
from sapwood.core.records import Metrics
from sapwood.runs.checkpoints import CheckpointManager, PruneGuard
from sapwood.runs.conditions import Conditions
from sapwood.runs.kept_rows import keep_rows, with_kept_rows
from sapwood.runs.notebook import showing_progress
from sapwood.runs.provenance import Period, Provenance
from sapwood.runs.relocation import moved_paths
from sapwood.runs.reports import OnStep
from sapwood.runs.run_folder import Run
from sapwood.runs.saved_model import find_checkpoint
from sapwood.runs.sinks import copying_to_sinks
from sapwood.runs.status import recording_status
from sapwood.system.exits import user_code
from sapwood.system.signals import run_until_signalled
from sapwood.text.data.readers import name_of
from sapwood.text.setup import TextSetup
from sapwood.training.evaluation import InlineEvaluator
from sapwood.training.loop import run_loop

log = logging.getLogger(__name__)


def setup_of(config: Config, keeps_rows: bool = False) -> Setup:
    """With `keeps_rows`, a cluster's workers read the run folder's copy of `env.rows`, which they can all reach."""
    config = with_own_start_as_teacher(config)
    with user_code("the environment"):
        local: Setup = (TextSetup if config.domain is TEXT else ControlSetup)(config)
    return ClusterSetup(with_kept_rows(config) if keeps_rows else config, local) if config.cluster else local


def train(config: Config | str | Path | Mapping[str, Any], *, on_step: OnStep | None = None) -> Run:
    """Trains into a new run folder. On Ctrl-C, SIGTERM or a hang-up it saves, and then raises `KeyboardInterrupt`."""
    if not isinstance(config, Config):
        config = load_config(config)
    config = pin_choices(pin_start(config))
    folder = config.output_dir or unused_run_folder("run").resolve()
    config = config.model_copy(update={"output_dir": folder})
    guard = PruneGuard(config.model.init_from)  # until this run has its own copy
    setup, run = setup_of(config, keeps_rows=True), Run(folder, config.rollouts.max_mb)
    tasks, (inherited, is_known) = setup.fingerprint(), inherited_tasks(config)
    conditions = Conditions.of(config, tasks)
    provenance = Provenance((Period(conditions),), knows_training=is_known)
    with run.created(config, tasks, provenance, inherited), recording_status(run):
        kept = with_kept_rows(config)
        with ignoring_state(config), showing_progress(kept, run, on_step) as on_step:
            run_until_signalled(_train(kept, setup, run, tasks, conditions, on_step, guard.release))
    return run


def resume(
    folder: str | Path,
    overrides: Overrides = (),
    *,
    allow_changed_tasks: bool = False,
    on_step: OnStep | None = None,
) -> Run:
    """Continues a run from its newest intact checkpoint. The overrides become part of its config.

    They also give any Python objects again, as in `{"env.reward": reward}`.
    """
    return continue_run(resumed_config(folder, overrides), allow_changed_tasks, on_step)


def continue_run(config: Config, allow_changed_tasks: bool, on_step: OnStep | None) -> Run:
    config = pin_choices(config)
    assert config.output_dir is not None
    setup = setup_of(config, keeps_rows=True)
    run = Run(config.output_dir, config.rollouts.max_mb)
    conditions = resumed_conditions(run, config, tasks := setup.fingerprint())
    if not allow_changed_tasks and not has_same_tasks(run, tasks, conditions):
        source = name_of(config.env.options.get("path", f"the environment {config.env.name}"))
        source += " or env.test_path" if config.env.options.get("test_path") else ""
        raise InputError(
            f"the tasks from {source} have changed since this run began, so it can't continue exactly and its held-out "
            "scores would not be comparable. Put them back, or pass --allow-changed-tasks."
        )
    with run.locked(), recording_status(run):
        kept = keep_rows(config)
        with ignoring_state(config), showing_progress(kept, run, on_step) as on_step:
            run_until_signalled(_train(kept, setup, run, tasks, conditions, on_step))
    return run


def resumed_config(folder: str | Path, overrides: Overrides) -> Config:
    run, overrides = Run(folder), as_list(overrides)
    run.identity()
    keys = override_keys(overrides)
    if "output_dir" in keys:
        raise InputError("a run resumes in its own folder. To branch it, copy the folder and resume the copy.")
    moved = moved_paths(read_saved_config(run.config_path), run.folder)
    config, saved = load_continued_config(run.config_path, [moved, *overrides], run.config_path), run.saved_config()
    is_renamed = config.teacher and config.teacher.name != (saved.get("teacher") or {}).get("name")
    if "teacher.name" in keys or ("teacher" in keys and is_renamed):
        unpinned = {"teacher.init_from": None, "teacher.quantization": None}  # they were the old teacher's
        config = load_continued_config(run.config_path, [moved, unpinned, *overrides], run.config_path)
    given = config.model_dump(mode="json")
    for key in sorted(ADAPTER_KEYS | {"image_size", "init_from", "quantization"}):
        if given["model"].get(key) != saved["model"].get(key):
            raise InputError(f"model.{key} can't change within a run, and this one has {saved['model'].get(key)}")
    if any(key.startswith("policy") for key in keys) and given.get("policy") != saved.get("policy"):
        raise InputError("the policy can't change within a run. Start another from this one, with model.init_from.")
    is_adapted = config.loop.kl_target and saved["loop"]["beta_kl"]
    if is_adapted and config.loop.beta_kl != saved["loop"]["beta_kl"] and run.checkpoint_steps():
        raise InputError("loop.beta_kl would be ignored, because kl_target adapts it. Change that, or set it to null.")
    if any(key.startswith("warm_start") for key in keys):
        refuse_past_warm_start(saved.get("warm_start"), given.get("warm_start"), run.saved_step())
    config = pin_teacher(config) if any(key.startswith("teacher") for key in keys) else config
    return config.model_copy(update={"output_dir": run.folder.resolve()})  # the folder may have been moved


def extra_scores(config: Config, run: Run) -> Callable[[Any], Awaitable[Metrics]] | None:
    if not config.eval.inspect:
        return None
    from sapwood.commands.inspect_provider import inspect_scores

    return partial(inspect_scores, config, run.folder / "eval" / "inspect")


def _has_warm_reference(config: Config, start: int) -> bool:
    return 0 < config.warm_steps < start and bool(config.loop.beta_kl)


async def _train(
    config: Config,
    setup: Setup,
    run: Run,
    tasks: str,
    conditions: Conditions,
    on_step: OnStep | None,
    on_start_copied: Callable[[], object] = lambda: None,
) -> None:
    warn_of_idle_keys(config)
    checkpoints = CheckpointManager(config.checkpoint, run, config.warm_steps)
    start = checkpoints.newest_whole_step()
    if start > config.total_steps:
        after = f" after {config.warm_steps} warm-start steps" * bool(config.warm_steps)
        raise InputError(f"loop.iterations is {config.loop.iterations}{after}, and the run is already at step {start}")
    if _has_warm_reference(config, start) and not checkpoints.is_whole(config.warm_steps):
        raise InputError(
            f"the KL reference is the warm start's last checkpoint, {checkpoints.path(config.warm_steps)}, which is "
            "missing or damaged. Put it back, or set loop.beta_kl=0."
        )
    provenance = provenance_from(start, run, config, setup, tasks, conditions)
    if start and provenance.latest.trained_from > start:
        changed = listed(provenance.latest.changed)
        log.warning("Since step %d, %s changed. Later scores are not compared with earlier ones.", start, changed)
    if provenance.leak:
        log.warning("%s", provenance.leak)
    if config.eval.every_steps and not setup.held_out_tasks and not config.eval.inspect:
        log.warning("No task is held out, so there is no evaluation. That takes env.holdout and two distinct prompts.")
    if config.checkpoint.keep_best and not setup.held_out_tasks:
        raise InputError("checkpoint.keep_best needs held-out tasks, and there are none")

    async def train_from(start: int) -> None:
        learner = setup.new_learner()
        if config.model.init_from:  # the run keeps its own copy, because its KL reference must outlast the other run
            has_copy = checkpoints.is_whole(0)
            source = checkpoints.path(0) if has_copy else config.model.init_from
            learner.start_from(source if has_copy or is_foreign_adapter(source) else find_checkpoint(source))
            if not has_copy:
                checkpoints.publish(learner, 0)
            on_start_copied()
        if _has_warm_reference(config, start):
            learner.start_from(checkpoints.path(config.warm_steps))
        if start:
            learner.load(checkpoints.path(start))
        run.forget_after(start or -1)  # with no checkpoint, the first evaluation is redone too
        with run.reconfigured(config, tasks, provenance), copying_to_sinks(config, run, start):
            evaluator = InlineEvaluator(config.eval, run, extra_scores(config, run))
            hashes = setup.task_hashes
            await run_loop(config, collector, learner, evaluator, checkpoints, run, hashes, start, on_step)

    try:
        collector = await setup.open()
        while True:
            try:
                await train_from(start)
                break
            except LearnerLostError as error:
                if (task := asyncio.current_task()) and task.cancelling():  # lost while saving to stop
                    raise asyncio.CancelledError from None
                start = checkpoints.newest_whole_step()
                log.warning("%s. Training goes on from step %d.", error, start)
    finally:
        await setup.close()

    from sapwood.runs.plot import plot_rewards

    plot_rewards(run)
