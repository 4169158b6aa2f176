"""The training loop: collect, compute advantages, update, evaluate, checkpoint."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from sapwood.algorithms.credit import add_teacher_advantages, assign_advantages
from sapwood.config.schema import Config
from sapwood.core.protocols import Collector, Learner
from sapwood.core.records import Group
from sapwood.runs.checkpoints import CheckpointManager
from sapwood.runs.diagnosis import History
from sapwood.runs.metrics import step_metrics
from sapwood.runs.reports import StepMetrics
from sapwood.runs.run_folder import Run
from sapwood.training.evaluation import InlineEvaluator
from sapwood.training.health import Health
from sapwood.training.step import collect_batch, kl_coefficient, learning_rate, of_warm_start

Snapshot = TypeVar("Snapshot")


async def run_loop(
    config: Config,
    collector: Collector[Snapshot],
    learner: Learner[Snapshot],
    evaluator: InlineEvaluator,
    checkpoints: CheckpointManager,
    run: Run,
    task_hashes: Callable[[Sequence[Group]], Iterable[int]],
    start: int,
    on_step: Callable[[StepMetrics], None] | None,
) -> None:
    """Trains from the weights of step `start`. It awaits only between updates, so cancelling saves a whole step."""
    history = History.of(run)
    health, metrics = Health(history.lines, run.evaluations()), history.lines[-1] if history.lines else None

    async def close_step(step: int) -> None:
        last = step == config.phase_at(step).last_step > 0
        if evaluator.is_due(step, last):
            with checkpoints.saving_on_failure(learner, step):
                policy = learner.snapshot()
                groups = health.check(await collector.evaluate(policy), step, training=False)
                await evaluator.record(step, groups, policy)
            history.evaluations[:] = run.comparable_evaluations()
        if checkpoints.is_due(step, last):
            checkpoints.save(learner, step)

    await close_step(start)
    for step in range(start + 1, config.total_steps + 1):
        began, phase = time.perf_counter(), config.phase_at(step)
        if step - 1 == phase.offset > 0:  # RL begins, with a fresh optimizer and the warm start as its KL reference
            learner.start_from(checkpoints.path(phase.offset))
        rate, beta_kl = learning_rate(phase.loop, step - phase.offset), kl_coefficient(phase.loop, metrics)
        with checkpoints.saving_on_failure(learner, step - 1):
            await asyncio.sleep(0)  # a collector may never await, and a signal is handled only at an await
            policy = learner.snapshot(for_update=True) if phase.samples_policy else None
            groups = health.check(await collect_batch(phase.loop, collector, policy, step), step, training=True)
        groups = assign_advantages(learner.add_reference_and_values(groups, step), phase.loop, beta_kl)
        groups = add_teacher_advantages(groups, 0 if phase.source else config.teacher_coef)
        update = learner.update(groups, step, rate, beta_kl) | {"learning_rate": rate, "beta_kl": beta_kl}

        metrics = step_metrics(step, groups, update, time.perf_counter() - began)
        metrics = of_warm_start(metrics, groups, phase) if phase.source else metrics
        run.trained.add(step, task_hashes(groups))
        run.record_step(step, metrics, groups)
        history.lines.append(metrics)
        with checkpoints.saving_on_failure(learner, step, prune=False):  # the weights may have diverged before this
            if on_step:
                on_step(metrics)
            health.check_gradient(metrics)
        health.check_signal(metrics)
        await close_step(step)
        health.review(history)
