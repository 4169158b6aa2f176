"""`Env`: a list of tasks, and how one episode of a task is run."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field

from sapwood.chat.turn import Turn
from sapwood.config.choice import RewardChoice
from sapwood.config.sections import ScoringConfig
from sapwood.core.errors import InputError, suggest
from sapwood.core.protocols import Scoring
from sapwood.core.records import Message, Score
from sapwood.core.reward_form import FORMS
from sapwood.rewards.arguments import has_value
from sapwood.rewards.pending import PendingScore
from sapwood.rewards.rollout import Rollout
from sapwood.rewards.scorer import Scorer
from sapwood.rewards.weighted import leaves_of
from sapwood.text.data.row import Row
from sapwood.text.rollout.policy import Policy
from sapwood.text.rollout.scripted_policy import ScriptedPolicy
from sapwood.text.rollout.transcript import token_ids_of, turns_of
from sapwood.text.split import chat_key

Holdout = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Task:
    """`prompt` is the user's text, or a whole chat. `row` is anything else that an episode or its reward needs."""

    prompt: str | Sequence[Message]
    answer: Any = None
    system: str | None = None
    row: Mapping[str, Any] = field(default_factory=dict)
    held_out: bool | None = None
    """Set it to declare the split yourself. It is never None in the task that `Env.episode` receives."""

    @property
    def messages(self) -> list[Message]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, *([{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt)]


class Env(ABC):
    """The parameters of a subclass's constructor are its options in a config."""

    holdout: float = 0.2
    """The share of tasks kept for evaluation, where the tasks declare no split."""
    in_lockstep: bool = True
    """Sample only when every episode waits, for a reproducible run. Turn it off if episodes queue for a resource."""
    max_failure_rate: float = 1.0
    """The run stops as soon as more than this share of a batch's episodes have failed or timed out."""

    @abstractmethod
    def tasks(self) -> Sequence[Task]:
        """The same tasks in the same order, every time."""

    @abstractmethod
    async def episode(self, task: Task, policy: Policy, rng: Random) -> float | Mapping[str, float] | Score | None:
        """Runs one episode and returns its reward. Every episode of a group gets an `rng` in the same state."""

    def split_key(self, task: Task) -> str:
        """Tasks with the same key are all held out or all trained on, so a repeated prompt can't leak."""
        return chat_key(task.messages)

    async def best_constant_reward(self, tasks: Sequence[Task]) -> float | None:
        """The best mean reward of one fixed reply on `tasks`, or None if the replies can't be enumerated."""
        return None

    async def start(self, scoring: ScoringConfig) -> None:  # noqa: B027 (optional)
        """Called before the model loads."""

    async def close(self) -> None:  # noqa: B027 (optional)
        """Called when the run ends, however it ends."""


class SingleTurnEnv(Env):
    """One reply to each prompt, scored by a reward function on the task's `row`."""

    configured_scorer: Scoring | None = None
    """On a cluster this may be set before `start`, to a scorer that calls the reward workers."""

    def __init__(
        self, reward: RewardChoice, holdout: float, choices: Sequence[str] | None = None, regex: str | None = None
    ) -> None:
        self.holdout = holdout
        self.reward_choice = reward
        self._choices, self._regex = choices, regex

    async def start(self, scoring: ScoringConfig) -> None:
        self._refuse_missing_columns()
        self.configured_scorer = self.configured_scorer or Scorer(self.reward_choice, scoring)

    def _refuse_missing_columns(self) -> None:
        """Reads tasks only until each column that the reward names has been seen, which is usually in the first."""
        leaves = [(leaf, leaf.form) for leaf in leaves_of(self.reward_choice)]
        missing = [(name, leaf, form) for leaf, form in leaves for name in form.required(leaf.options)]
        columns: set[str] = set()
        for task in self._each_task() if missing else ():
            row = Row(task.row)
            columns.update(map(str, row))
            if not (missing := [x for x in missing if not has_value(x[0], x[2], row, task.answer)]):
                return
        for name, leaf, _ in missing:
            raise InputError(
                f"the reward {leaf.name} takes `{name}`, and no row has such a column. {suggest(name, columns)} If it "
                f"is no column, give it as an option or with functools.partial. A reward takes {FORMS}"
            )

    def _each_task(self) -> Iterable[Task]:
        return self.stream_tasks() if getattr(self, "can_stream", False) else self.tasks()  # type: ignore[attr-defined]

    async def episode(self, task: Task, policy: Policy, rng: Random) -> Score:
        reply = await policy.chat(task.messages, choices=self._choices, regex=self._regex)
        return await self.score_reply(reply.text, task, policy)

    @cached_property
    def _takes_groups(self) -> bool:
        return any(leaf.form.kind == "group" for leaf in leaves_of(self.reward_choice))

    def with_constraints(self, turn: Turn) -> Turn:
        """`turn` as an episode asks for it. A constraint can change the prompt, by switching thinking off."""
        return replace(turn, choices=self._choices, pattern=self._regex)

    async def best_constant_reward(self, tasks: Sequence[Task]) -> float | None:
        means = []
        for choice in self._choices or ():
            scores = await asyncio.gather(*(self.score_reply(choice, task) for task in tasks))
            if rewards := [score.reward for score in scores if score.reward is not None]:
                means.append(fmean(rewards))
        return max(means, default=None)

    async def score_reply(self, completion: str, task: Task, policy: Policy | None = None) -> Score:
        """What `episode` returns for its final reply. The reward may read the transcript of `policy`'s calls.

        In a run, a reward that takes a group gives a `PendingScore`, which is settled once the group has ended.
        """
        row = Row(task.row)
        rollout = row.rollout = _rollout(completion, task, policy)  # type: ignore[attr-defined]
        row.messages = [*rollout.prompt, *rollout.turns[:-1]]
        assert self.configured_scorer is not None
        if self._takes_groups and policy and not isinstance(policy, ScriptedPolicy):
            return PendingScore(scorer=self.configured_scorer, episode=(completion, row))
        return await self.configured_scorer.score(completion, row)

    async def close(self) -> None:
        if self.configured_scorer:
            await self.configured_scorer.close()
        self.configured_scorer = None


def _rollout(completion: str, task: Task, policy: Policy | None) -> Rollout:
    rollout = Rollout(task.messages, [{"role": "assistant", "content": completion}], answer=task.answer)
    if policy and (calls := policy.calls):
        turns = turns_of(calls, policy.template, completion)
        rollout = Rollout(calls[0].messages, turns, token_ids=token_ids_of(calls), answer=task.answer)
    if isinstance(task.prompt, str) and task.system is None and rollout.has_one_reply:
        return replace(rollout, plain_prompt=task.prompt)
    return rollout
