"""Works out a run's `Provenance` as it starts or resumes, and keeps tasks that were trained on out of its scores."""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import replace

from sapwood.config.peft_adapter import is_foreign_adapter
from sapwood.config.python_objects import objects_in
from sapwood.config.saving import texts_of
from sapwood.config.schema import TEXT, Config
from sapwood.config.upgrade import read_saved_config
from sapwood.core.protocols import Setup
from sapwood.runs.checkpoints import step_of
from sapwood.runs.conditions import TASKS, Conditions
from sapwood.runs.provenance import Provenance
from sapwood.runs.relocation import moved_paths
from sapwood.runs.run_folder import Run
from sapwood.system.object_digest import count_as_unchanged, object_digest


def inherited_tasks(config: Config) -> tuple[set[int], bool]:
    """The hashes of what `model.init_from` was trained on, and whether that is known in full."""
    if (checkpoint := config.model.init_from) is None:
        return set(), True
    if is_foreign_adapter(checkpoint):
        return set(), False
    source = Run(checkpoint.parent.parent)
    return source.trained.until(step_of(checkpoint) or 0), source.provenance().knows_training


def resumed_conditions(run: Run, config: Config, tasks: str) -> Conditions:
    """A run of an early release has only a hash that holds its paths, so any that have moved count as they were."""
    saved = read_saved_config(run.config_path)
    written = texts_of(saved)
    return Conditions.of(config, tasks, {new: written[key] for key, new in moved_paths(saved, run.folder).items()})


@contextmanager
def ignoring_state(config: Config) -> Iterator[None]:
    """Wraps a run, so that what it does to the config's Python objects isn't taken for an edit when they go on."""
    digests = [(given, object_digest(given)) for given in objects_in(config).values()]
    try:
        yield
    finally:
        for given, digest in digests:
            count_as_unchanged(given, digest)


def has_same_tasks(run: Run, tasks: str, conditions: Conditions) -> bool:
    """A simulator's fingerprint changes when its file moves, and its part of the conditions doesn't."""
    before, now = run.provenance().latest.conditions.parts, conditions.parts
    return tasks == run.identity().tasks or bool(before and now and before[TASKS] == now[TASKS])


def provenance_from(
    step: int, run: Run, config: Config, setup: Setup, tasks: str, conditions: Conditions
) -> Provenance:
    """The provenance of `run` if it goes on from `step` with `config`. It narrows the held-out tasks of `setup`."""
    is_evaluated = any(row["global_step"] == step for row in run.evaluations())
    same_tasks = has_same_tasks(run, tasks, conditions)
    provenance = run.provenance().continued(conditions, step, is_evaluated=is_evaluated, same_tasks=same_tasks)
    until = provenance.latest.other_tasks_until
    leak = _leave_out(setup, run.trained.until(until))
    if not provenance.knows_training and (config.model.init_from or until) and config.domain is TEXT:
        earlier = "model.init_from" if config.model.init_from else f"this run, up to step {until},"
        leak = f"What {earlier} was trained on is not recorded, so it may include held-out tasks. {leak or ''}".strip()
    leak = " ".join(filter(None, [*setup.notes_on_test_file(), leak])) or None
    return replace(
        provenance,
        bounds=setup.reward_bounds,
        advantage=config.loop.advantage.traits.for_diagnosis,
        held_out=setup.held_out_fingerprint(),
        leak=leak if setup.held_out_tasks else None,
    )


def _leave_out(setup: Setup, trained: Set[int]) -> str | None:
    """Returns a sentence about the held-out tasks that are among `trained`, if any are."""
    total = setup.held_out_tasks
    if not trained or not (count := setup.leave_out(trained)):
        return None
    if count == total:
        return f"All {total} held-out tasks had been trained on, so their scores don't show how the model generalises."
    return f"{count} of the {total} held-out tasks had been trained on, and are left out of the scores."
