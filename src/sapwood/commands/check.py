"""A dry run before training: one batch and a short evaluation, timed. Nothing is kept."""

import asyncio
import logging
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sapwood.algorithms.credit import add_teacher_advantages, assign_advantages
from sapwood.commands.launch import setup_of
from sapwood.commands.starting_point import pin_start
from sapwood.config.idle_keys import warn_of_idle_keys
from sapwood.config.saving import saved_form
from sapwood.config.schema import TEXT, Config
from sapwood.core.errors import SapwoodError
from sapwood.core.protocols import Collector, Learner, Setup
from sapwood.core.records import Group, Sample, SamplingParams, Watcher
from sapwood.runs.diagnosis import Finding, diagnose
from sapwood.runs.history import History
from sapwood.runs.metrics import step_metrics, summarise
from sapwood.runs.reports import HeldOutScores, SavedConfig, StepMetrics
from sapwood.system.signals import run_until_signalled
from sapwood.text.groups import EnvGroupBuilder
from sapwood.text.setup import TextSetup
from sapwood.training.health import Health
from sapwood.training.step import collect_batch

if TYPE_CHECKING:
    from sapwood.commands.job_memory import Fit
    from sapwood.commands.layout_memory import LayoutFit

log = logging.getLogger(__name__)

HELD_OUT_TASKS = 64
CONSTANT_REPLIES = 3
_CURED_BY_WARM_START = ("no_signal", "one_answer", "cut_off")
"""Rules that would judge the model before its warm start, and so not the one that RL begins with."""


@dataclass(frozen=True)
class CheckResult:
    groups: list[Group]
    metrics: StepMetrics
    held_out: HeldOutScores | None
    constant_reward: float | None
    """The best that one fixed reply earned on those held-out tasks."""
    step_seconds: float
    evaluation_seconds: float
    run_seconds: float
    peak_gb: float
    device_gb: float | None
    findings: list[Finding]
    bf16_would_pay: bool
    warm_step_seconds: float = 0.0


def check(config: Config, groups: int, on_fit: Callable[["Fit | LayoutFit"], None] | None = None) -> CheckResult:
    """On a GPU, or for a sharded model, `on_fit` is given an estimate of its memory before any weights are read."""
    done: list[CheckResult] = []

    async def main(trial: Config) -> None:
        began, setup = time.perf_counter(), setup_of(trial)
        reading_tasks = time.perf_counter() - began
        _warn_of_test_file(config, setup)
        may_use_gpu_here = not config.cluster and config.model.device != "cpu"
        if on_fit and config.domain is TEXT and (config.is_sharded or may_use_gpu_here):
            from sapwood.commands.fit import fit_here  # not at the top: the tasks are checked without torch

            if fit := fit_here(config, _builder(config, setup)):
                on_fit(fit)
        began = time.perf_counter() - reading_tasks  # a run reads its tasks too, but makes no estimate
        try:
            collector, learner = await setup.open(), setup.new_learner()
            if trial.model.init_from:
                learner.start_from(trial.model.init_from)
            done.append(await _measure(config, trial, setup, collector, learner, time.perf_counter() - began))
        finally:
            await setup.close()

    warn_of_idle_keys(config)
    shared = Path.cwd() if config.engine or config.cluster else None  # an engine or an actor must be able to read it
    shared = (not config.cluster and config.engine and config.engine.weights_dir) or shared
    if shared:
        shared.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".check-", dir=shared) as folder:
        run_until_signalled(main(_trial_config(pin_start(config), groups, Path(folder))))
    return done[0]


def _builder(config: Config, setup: Setup) -> EnvGroupBuilder:
    return setup.builder if isinstance(setup, TextSetup) else EnvGroupBuilder.from_config(config)


def _warn_of_test_file(config: Config, setup: Setup) -> None:
    """The setup's own notes would give the dry run's `eval.max_tasks`."""
    if config.domain is TEXT and any(config.env.options.get(key) for key in ("test_path", "test_split")):
        for note in _builder(config, setup).notes_on_test_file(config.eval.max_tasks):
            log.warning("%s", note)


def _trial_config(config: Config, groups: int, folder: Path) -> Config:
    """The config for the dry run. A simulator keeps its batch size, since its cost is far from linear in that."""
    size = min(groups, config.loop.batch_size) if config.domain is TEXT else config.loop.batch_size
    loop = config.loop.model_copy(update={"iterations": 1, "batch_size": size, "max_staleness": 0})
    evaluation = config.eval.model_copy(update={"max_tasks": min(config.eval.max_tasks, HELD_OUT_TASKS), "gifs": 0})
    engine = config.engine and config.engine.model_copy(update={"weights_dir": folder})
    warm = config.warm_start
    if warm and warm.source != "answers":
        warm = warm.model_copy(update={"batch_size": min(groups, warm.batch_size)})
    changed = {"loop": loop, "eval": evaluation, "engine": engine, "warm_start": warm, "output_dir": folder}
    return config.model_copy(update=changed)


async def _measure(
    config: Config, trial: Config, setup: Setup, collector: Collector[Any], learner: Learner[Any], starting: float
) -> CheckResult:
    loop, health, clock, first = trial.loop, Health(), time.perf_counter, trial.warm_steps + 1
    began = clock()
    evaluated = health.check(await collector.evaluate(learner.snapshot()), 0, training=False)
    tasks = min(config.eval.max_tasks, setup.held_out_tasks)
    evaluating, began = (clock() - began) * tasks / max(1, len(evaluated)), clock()
    collected = health.check(
        await collect_batch(loop, collector, learner.snapshot(for_update=True), first), first, training=True
    )
    playing = clock() - began

    # Zero-advantage episodes are skipped, and later steps may have fewer. So average this batch and one with none.
    groups = assign_advantages(learner.add_reference_and_values(collected, first), loop, loop.beta_kl)
    groups = add_teacher_advantages(groups, config.teacher_coef)
    began = clock()
    update = learner.update(groups, first, loop.learning_rate, loop.beta_kl)
    learner.update([_with_unit_advantages(group) for group in groups], first, loop.learning_rate, loop.beta_kl)
    updating, began = (clock() - began) / 2, clock()
    learner.add_reference_and_values(collected, first)  # now with the reference pass, which a first step skips
    learning = updating + clock() - began

    metrics = step_metrics(1, groups, update, playing + learning)
    health.check_gradient(metrics)
    step = max(playing, learning) if config.loop.max_staleness else playing + learning
    step *= config.loop.batch_size / loop.batch_size
    warm_step = await _warm_step_seconds(config, trial, collector, learner) if config.warm_start else 0.0
    every, ends = config.eval.every_steps, {0, config.warm_steps, config.total_steps}
    evaluations = config.total_steps // every + 1 + sum(bool(end % every) for end in ends) if every else 0
    saved = cast(SavedConfig, saved_form(trial.model_copy(update={"warm_start": None})))
    history = History(saved, [metrics], [], declared=loop.advantage.traits.for_diagnosis, bounds=setup.reward_bounds)
    return CheckResult(
        groups,
        metrics,
        summarise(0, evaluated, bounds=setup.reward_bounds) if evaluated else None,
        await _constant_reward(trial, setup, collector, groups) if evaluated else None,
        step,
        evaluating,
        starting + config.warm_steps * warm_step + config.loop.iterations * step + evaluations * evaluating,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
        _device_gb(),
        [x for x in diagnose(history) if not (config.warm_start and x.rule in _CURED_BY_WARM_START)],
        isinstance(setup, TextSetup) and setup.bf16_would_pay,
        warm_step,
    )


async def _warm_step_seconds(config: Config, trial: Config, collector: Collector[Any], learner: Learner[Any]) -> float:
    began, phase = time.perf_counter(), trial.phase_at(1)
    policy = learner.snapshot(for_update=True) if phase.samples_policy else None
    groups = Health().check(await collect_batch(phase.loop, collector, policy, 1), 1, training=True)
    groups = assign_advantages(learner.add_reference_and_values(groups, 1), phase.loop, 0.0)
    learner.update(groups, 1, phase.loop.learning_rate, 0.0)
    return (time.perf_counter() - began) * config.phase_at(1).loop.batch_size / phase.loop.batch_size


def _with_unit_advantages(group: Group) -> Group:
    return tuple(replace(e, advantages=e.advantages and (1.0,) * len(e.advantages)) for e in group)


def _device_gb() -> float | None:
    import torch

    return torch.cuda.max_memory_reserved() / 1e9 if torch.cuda.is_initialized() else None


async def _constant_reward(
    config: Config, setup: Setup, collector: Collector[Any], groups: list[Group]
) -> float | None:
    """The best reward of a fixed reply. If replies can't be enumerated, the model's most common ones are tried."""
    if (listed := await setup.best_constant_reward()) is not None:
        return listed
    episodes = [episode for group in groups for episode in group if episode.calls]
    if config.cluster or config.engine or config.env.traits.is_supervised or any(len(e.calls) != 1 for e in episodes):
        return None
    samples, rewards = {e.calls[0].sample.text: e.calls[0].sample for e in episodes}, []
    for text, _ in Counter(e.calls[0].sample.text for e in episodes).most_common(CONSTANT_REPLIES):
        with suppress(SapwoodError):  # a reply may break every episode
            rewards.append(summarise(0, await collector.evaluate(_ConstantSampler(samples[text])))["reward_mean"])
    return max((reward for reward in rewards if reward is not None), default=None)


@dataclass(frozen=True)
class _ConstantSampler:
    """A sampler that always returns the same reply."""

    sample: Sample
    version: int = 0
    model_name: str = "constant"

    def submit(
        self, prompt: Sequence[int], params: SamplingParams, watcher: Watcher | None = None
    ) -> asyncio.Future[Sample]:
        future: asyncio.Future[Sample] = asyncio.get_running_loop().create_future()
        future.set_result(self.sample)
        return future

    async def compute_logprobs(self, prompt: Sequence[int]) -> list[float | None]:
        raise SapwoodError("a constant answer has no log-probs")

    def clear_cache(self) -> None:
        pass
