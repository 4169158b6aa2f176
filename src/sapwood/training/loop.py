"""The training loop: collect, compute advantages, update, evaluate, checkpoint."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from sapwood.algorithms.credit import assign_advantages
from sapwood.config.sections import LoopConfig
from sapwood.core.protocols import Collector, Learner
from sapwood.core.records import Group
from sapwood.runs.checkpoints import CheckpointManager
from sapwood.runs.diagnosis import History
from sapwood.runs.metrics import step_metrics
from sapwood.runs.reports import StepMetrics
from sapwood.runs.run_folder import Run
from sapwood.training.evaluation import InlineEvaluator
from sapwood.training.health import Health
from sapwood.training.step import collect_batch, kl_coefficient, learning_rate

Snapshot = TypeVar("Snapshot")


async def run_loop(
    config: LoopConfig,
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
        last = step == config.iterations
        if evaluator.is_due(step, last):
            with checkpoints.saving_on_failure(learner, step):
                policy = learner.snapshot()
                groups = health.check(await collector.evaluate(policy), step, training=False)
                await evaluator.record(step, groups, policy)
            history.evaluations[:] = run.comparable_evaluations()
        if checkpoints.is_due(step, last):
            checkpoints.save(learner, step)

    await close_step(start)
    for step in range(start + 1, config.iterations + 1):
        began = time.perf_counter()
        rate, beta_kl = learning_rate(config, step), kl_coefficient(config, metrics)
        with checkpoints.saving_on_failure(learner, step - 1):
            await asyncio.sleep(0)  # a collector may never await, and a signal is handled only at an await
            groups = await collect_batch(config, collector, learner.snapshot(for_update=True), step)
            groups = health.check(groups, step, training=True)
        groups = assign_advantages(learner.add_reference_and_values(groups), config, beta_kl)
        update = learner.update(groups, step, rate, beta_kl) | {"learning_rate": rate, "beta_kl": beta_kl}

        metrics = step_metrics(step, groups, update, time.perf_counter() - began)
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
