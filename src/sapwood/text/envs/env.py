"""`Env`: a list of tasks, and how one episode of a task is run."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field

from sapwood.chat.turn import Turn
from sapwood.config.choice import RewardChoice
from sapwood.config.sections import ScoringConfig
from sapwood.core.protocols import Scoring
from sapwood.core.records import Message, Score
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
        self.configured_scorer = self.configured_scorer or Scorer(self.reward_choice, scoring)

    async def episode(self, task: Task, policy: Policy, rng: Random) -> Score:
        reply = await policy.chat(task.messages, choices=self._choices, regex=self._regex)
        return await self._score(reply.text, task, policy)

    @cached_property
    def _reward_kinds(self) -> set[str]:
        return {leaf.form.kind for leaf in leaves_of(self.reward_choice)}

    def with_constraints(self, turn: Turn) -> Turn:
        """`turn` as an episode asks for it. A constraint can change the prompt, by switching thinking off."""
        return replace(turn, choices=self._choices, pattern=self._regex)

    async def best_constant_reward(self, tasks: Sequence[Task]) -> float | None:
        means = []
        for choice in self._choices or ():
            scores = await asyncio.gather(*(self._score(choice, task) for task in tasks))
            if rewards := [score.reward for score in scores if score.reward is not None]:
                means.append(fmean(rewards))
        return max(means, default=None)

    async def score_reply(self, completion: str, task: Task, policy: Policy | None = None) -> Score:
        """What `episode` returns for its final reply. The reward may read the transcript of `policy`'s calls.

        In a run, a reward that takes a group gives a `PendingScore`, which is settled once the group has ended.
        """
        return await self._score(completion, task, policy, is_agent=True)

    async def _score(self, completion: str, task: Task, policy: Policy | None = None, is_agent: bool = False) -> Score:
        row = Row(task.row)
        if not is_agent and self._reward_kinds == {"positional"}:  # they read the row, and an answer may not pickle
            task = replace(task, answer=None)
        rollout = row.rollout = _rollout(completion, task, policy, is_agent)
        row.messages = [*rollout.prompt, *rollout.turns[:-1]]
        assert self.configured_scorer is not None
        if "group" in self._reward_kinds and policy and not isinstance(policy, ScriptedPolicy):
            return PendingScore(scorer=self.configured_scorer, episode=(completion, row))
        return await self.configured_scorer.score(completion, row)

    async def close(self) -> None:
        if self.configured_scorer:
            await self.configured_scorer.close()
        self.configured_scorer = None


def _rollout(completion: str, task: Task, policy: Policy | None, is_agent: bool) -> Rollout:
    rollout = Rollout(task.messages, [{"role": "assistant", "content": completion}], answer=task.answer)
    if policy and policy.calls:
        calls = policy.calls if is_agent else policy.calls[-1:]  # a subclass may have made others
        turns = turns_of(calls, policy.template, completion, may_call_tools=is_agent)
        rollout = Rollout(calls[0].messages, turns, token_ids=token_ids_of(calls), answer=task.answer)
    if isinstance(task.prompt, str) and task.system is None and not (is_agent and policy):
        return replace(rollout, plain_prompt=task.prompt)
    return rollout
