"""Rolls out an environment's episodes with a sampler."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any

from sapwood.chat.template import ChatTemplate
from sapwood.config.schema import Config
from sapwood.core.errors import InputError, PromptTooLongError, SapwoodError, WorkerLostError
from sapwood.core.protocols import Sampler
from sapwood.core.records import WHOLE, Call, Episode, Group, Sample, SamplingParams, Score, Share, Watcher
from sapwood.rewards.pending import PendingScore, settle
from sapwood.rewards.rollout import TrainerState
from sapwood.system.async_tasks import cancel_and_wait
from sapwood.system.deadline import Deadline, HungError
from sapwood.system.exits import report_of
from sapwood.system.progress import note_progress
from sapwood.system.secrets import hide_secrets
from sapwood.system.watchdog import BlockedError
from sapwood.text.data.row import Template
from sapwood.text.demonstrations import answers_of, columns_of, hint_of
from sapwood.text.groups import EnvGroup, EnvGroupBuilder
from sapwood.text.rollout.lockstep import Complete, run_freely, run_in_lockstep
from sapwood.text.rollout.policy import Policy
from sapwood.text.rollout.untimed_sampler import UntimedSampler

if TYPE_CHECKING:
    from sapwood.text.teacher import Teacher

MAX_CALLS = 10_000
"""An episode that calls the model more often is taken to be in an endless loop, such as a retry of a greedy reply."""


class TextCollector:
    def __init__(
        self,
        builder: EnvGroupBuilder,
        template: ChatTemplate,
        config: Config,
        share: Share = WHOLE,
        context: int = sys.maxsize,
        teacher: "Teacher | None" = None,
    ) -> None:
        """`context` is the most tokens that the model can read."""
        self._config, self._context, self._teacher = config, context, teacher
        self._hint = hint_of(config)
        self._builder, self._share, self._timeout = builder, share, config.rollouts.timeout_seconds
        self._template, self._evaluation, sampling = template, config.eval, config.sampling
        self._loop = config.loop
        self._params = SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            stop=[*sampling.stop, *sampling.stop_token_ids],
        )

    async def collect(self, policy: Sampler | None, step: int, draw: int) -> list[Group]:
        phase = self._config.phase_at(step)
        builder = self._builder
        if phase.source:
            builder = builder.for_warm_start(phase.loop.batch_size, phase.loop.group_size)
        groups = builder.training_groups(step - phase.offset, draw)
        state = self._state_after(0 if phase.source else step - phase.offset - 1)
        if answers := phase.source and answers_of(self._config, builder.env):
            return [(answers.episode(group, self._template, self._context),) for group in self._share.of(groups)]
        if self._teacher and phase.source == "teacher":
            return await self._roll_out(
                self._teacher.sampler(), groups, self._params, state, self._hint, is_teacher=True
            )
        assert policy is not None
        if self._teacher and self._config.teacher_coef and not phase.source:
            return self._teacher.score(await self._roll_out(policy, groups, self._params, state, self._hint))
        return await self._roll_out(policy, groups, self._params, state)

    async def evaluate(self, policy: Sampler) -> list[Group]:
        groups = self._builder.evaluation_groups(self._evaluation.max_tasks, self._evaluation.samples)
        params = replace(self._params, temperature=self._evaluation.temperature)

        async def play(params: SamplingParams, hint: Template | None = None) -> list[Group]:
            results = await self._roll_out(policy, groups, params, self._state_after(self._loop.iterations), hint)
            return [group for group in results if group[0].role is None]

        played = await play(params)
        if not (self._teacher and self._config.teacher_coef):
            return played
        # Greedy replies would not estimate a KL, and a hint that overflows the context must not cost a task its score.
        is_reusable = params == self._params and not self._hint
        scored = self._teacher.score(played if is_reusable else await play(self._params, self._hint))
        return [tuple(map(_with_teacher_kl, *pair)) for pair in zip(played, scored, strict=True)]

    def _state_after(self, steps: int) -> TrainerState:
        return TrainerState(steps, self._loop.iterations, steps * self._loop.batch_size / len(self._builder.training))

    async def _roll_out(
        self,
        sampler: Sampler,
        groups: Sequence[EnvGroup],
        params: SamplingParams,
        state: TrainerState,
        hint: Template | None = None,
        is_teacher: bool = False,
    ) -> list[Group]:
        total = sum(len(group.sampling_seeds) for group in groups)
        groups = self._share.of(groups)  # whole groups, so that a group's episodes share their prompt's KV cache
        env, failures = self._builder.env, list[Score]()
        sampler = UntimedSampler(sampler, deadline := Deadline(self._timeout))

        def counted(score: Score) -> Score:
            note_progress()
            if score.failure:
                failures.append(score)
                limit_failures(failures, total, env.max_failure_rate)
            return score

        async def run_episode(group: EnvGroup, seed: int, complete: Complete) -> tuple[Score, Policy]:
            calls = _Calls(complete)
            policy = Policy(calls.complete, self._template, params, seed, sampler)
            policy.hint, policy.is_teacher = hint.text(columns_of(group.task)) if hint else None, is_teacher
            try:
                result = await deadline.run(env.episode(group.task, policy, Random(group.start_seed)), calls.open)
                score = result if isinstance(result, PendingScore) and result.is_open else Score.of(result)
            except (HungError, BlockedError) as error:
                score = Score(None, failure="timeout", detail=str(error))
            except PromptTooLongError as error:
                score = Score(None, failure="too_long", detail=str(error))
            except (InputError, WorkerLostError):
                raise
            except Exception as error:  # one failed episode is only counted; the loop stops if they all fail
                score = Score(None, failure="error", detail=hide_secrets(report_of(error)))
            finally:
                calls.is_over = True
            return counted(score), policy

        async def finish(group: EnvGroup, members: Sequence[tuple[Score, Policy]]) -> list[Episode]:
            """A reward that takes a group runs only now. Waiting for it inside an episode would stall lockstep."""
            episodes = []
            for (given, policy), score in zip(members, await settle([x for x, _ in members], state), strict=True):
                episodes += _episodes_by_role(group, score if score is given else counted(score), policy)
            return episodes

        episodes = [partial(run_episode, group, seed) for group in groups for seed in group.sampling_seeds]
        try:
            # Episodes that each redirect the output across an await restore each other's streams, and not ours.
            with redirect_stdout(sys.stdout), redirect_stderr(sys.stderr):
                async with deadline.enforced():
                    results = iter(await (run_in_lockstep if env.in_lockstep else run_freely)(sampler, episodes))
        finally:
            # A KV cache left by one batch would change the next one's shapes and rounding. A resumed run has none.
            sampler.clear_cache()
        tasks = [asyncio.create_task(finish(x, [next(results) for _ in x.sampling_seeds])) for x in groups]
        try:
            finished = await asyncio.gather(*tasks)
        finally:
            await cancel_and_wait(tasks)
        by_role: dict[tuple[int, str | None], list[Episode]] = {}
        for number, members in enumerate(finished):
            for episode in members:
                by_role.setdefault((number, episode.role), []).append(episode)
        return [tuple(members) for members in by_role.values()]


class _Calls:
    """One episode's calls to the sampler."""

    def __init__(self, complete: Complete) -> None:
        self._complete, self._count = complete, 0
        self.open: set[object] = set()
        """The calls that have no reply yet."""
        self.is_over = False

    async def complete(self, prompt: Sequence[int], params: SamplingParams, watcher: Watcher | None) -> Sample:
        self._count += 1
        if self.is_over or self._count > MAX_CALLS:
            await asyncio.sleep(0)  # or a loop that catches the error would block the others
            if self.is_over:  # a task that the episode left behind: its calls would change the others' batches
                raise asyncio.CancelledError
            raise HungError(f"the episode called the model over {MAX_CALLS:,} times, which is the limit")
        self.open.add(number := self._count)
        try:
            return await self._complete(prompt, params, watcher)
        finally:
            self.open.remove(number)


class WeightsCollector:
    """A collector that takes bare weights. `serving` turns them into a sampler for the duration of one batch."""

    def __init__(self, inner: TextCollector, serving: Callable[[Any], AbstractAsyncContextManager[Sampler]]) -> None:
        self._inner, self._serving = inner, serving

    async def collect(self, policy: object, step: int, draw: int) -> list[Group]:
        if policy is None:
            return await self._inner.collect(None, step, draw)
        async with self._serving(policy) as sampler:
            return await self._inner.collect(sampler, step, draw)

    async def evaluate(self, policy: object) -> list[Group]:
        async with self._serving(policy) as sampler:
            return await self._inner.evaluate(sampler)


def _with_teacher_kl(episode: Episode, scored: Episode) -> Episode:
    is_known = episode.score.reward is not None and scored.score.reward is not None
    return episode.with_metrics(teacher_kl=sum(scored.teacher_kl)) if is_known else episode


def limit_failures(scores: Sequence[Score], total: int, rate: float) -> None:
    failed = [score for score in scores if score.failure in ("error", "timeout", "floored")]
    if len(failed) > rate * total:
        raise SapwoodError(
            f"{len(failed)} of a batch's {total} episodes have failed, which is over env.max_failure_rate. The last: "
            f"{hide_secrets(failed[-1].detail)}"
        )


def _episodes_by_role(group: EnvGroup, score: Score, policy: Policy) -> list[Episode]:
    """The main policy's episode, followed by one for each extra role that took a turn."""
    task, answer = group.index, group.task.answer
    score = replace(score, detail=hide_secrets(score.detail)) if score.detail else score

    def calls(player: Policy) -> tuple[Call, ...]:
        return tuple(replace(call, widths=player.template.widths(call.sample.tokens)) for call in player.calls)

    if score.reward is None:
        return [Episode(task, score, calls(policy), answer=answer)]
    players = {name: other for name, other in policy.roles.items() if other.calls}
    others = [Episode(task, Score(sum(c.reward for c in x.calls)), calls(x), role=name) for name, x in players.items()]
    metrics = {**score.metrics, **{f"reward_{other.role}": other.score.reward or 0.0 for other in others}}
    total = score.reward + sum(call.reward for call in policy.calls)
    return [Episode(task, replace(score, reward=total, metrics=metrics), calls(policy), answer=answer), *others]
