"""The `agent` environment: the user's own agent runs each row's episode, and calls the policy over HTTP."""

import asyncio
from contextlib import AsyncExitStack
from random import Random
from typing import Annotated

from pydantic import BeforeValidator, Field

from sapwood.config.base import Text
from sapwood.config.choice import RewardChoice, locate_file
from sapwood.config.sections import ScoringConfig
from sapwood.core.errors import InputError
from sapwood.core.records import Score
from sapwood.net.addresses import listen, url_of
from sapwood.system.secrets import HIDDEN
from sapwood.text.agents.command import Command, CommandAgent
from sapwood.text.agents.function import FunctionAgent
from sapwood.text.agents.inputs import Agent, AgentError, AgentInputs
from sapwood.text.collector import MAX_CALLS
from sapwood.text.data.row import Row
from sapwood.text.data.sources import Source
from sapwood.text.envs.dataset import EXACT_MATCH, HOLDOUT, DatasetEnv
from sapwood.text.envs.env import Holdout, Task
from sapwood.text.rollout.policy import Policy
from sapwood.text.rollout.unanswered import GAVE_UP, failure_of

_FILES_PER_EPISODE, _SPARE_FILES = 16, 1024
"""A command holds five open files, and each call that a function has under way holds two."""
Reference = Annotated[str, BeforeValidator(lambda given: locate_file(given) if isinstance(given, str) else given)]
"""`file.py:NAME` or `package.module:NAME`."""


class AgentEnv(DatasetEnv):
    runs_code = True
    in_lockstep = False

    def __init__(
        self,
        *,
        path: Source,
        function: Reference | None = None,
        command: Command | None = None,
        system: str | None = None,
        prompt: str | None = None,
        answer: Text | None = None,
        reward: RewardChoice = EXACT_MATCH,
        holdout: Holdout = HOLDOUT,
        encoding: str = "utf-8",
        split: str = "train",
        test_path: Source | None = None,
        test_split: Text | None = None,
        test_encoding: str | None = None,
        concurrency: Annotated[int, Field(ge=1, le=1024)] | None = None,
        max_calls: Annotated[int, Field(ge=1, lt=MAX_CALLS)] = 100,
        floor_reward: float = 0.0,
        max_failure_rate: Annotated[float, Field(ge=0, le=1)] = 0.9,
    ) -> None:
        if function is not None and command is None:
            self._agent: Agent = FunctionAgent(function)
        elif command is not None and function is None:
            self._agent = CommandAgent(Command.model_validate(command))
        else:
            raise InputError("an agent is either env.function, as file.py:NAME, or env.command. Give one of them.")
        super().__init__(
            path=path,
            system=system,
            prompt=prompt,
            answer=answer,
            reward=reward,
            holdout=holdout,
            encoding=encoding,
            split=split,
            test_path=test_path,
            test_split=test_split,
            test_encoding=test_encoding,
        )
        self._concurrency, self._max_calls, self._floor = concurrency, max_calls, floor_reward
        self.max_failure_rate = max_failure_rate

    def _task(self, place: str, row: Row) -> Task:
        task = super()._task(place, row)
        self._agent.check(task)
        return task

    async def start(self, scoring: ScoringConfig) -> None:
        from sapwood.net.server import allow_open_files, serving
        from sapwood.text.rollout.episode_host import EpisodeHost  # not at the top: a config is checked without FastAPI

        concurrency = self._concurrency or self._agent.concurrency
        allow_open_files(_SPARE_FILES + _FILES_PER_EPISODE * concurrency)
        await super().start(scoring)
        self._host, self._exits, listener = EpisodeHost(), AsyncExitStack(), listen("127.0.0.1", 0)
        self._url, self._slots = url_of(listener), asyncio.Semaphore(concurrency)
        self._exits.push_async_callback(super().close)
        # Agents make a client for each episode and seldom close it. Its idle connections would use up the open files.
        await self._exits.enter_async_context(serving(self._host, listener, keep_alive=False))

    async def close(self) -> None:
        await self._exits.aclose()

    async def episode(self, task: Task, policy: Policy, rng: Random) -> Score:
        policy.max_calls, result, crash = self._max_calls, None, None
        async with self._slots:
            with self._host.session(policy) as session:
                url = f"{self._url}/r/{session.token}"
                inputs = AgentInputs.of(task, rng.getrandbits(31), url, session.token)
                try:
                    result = await self._agent.run(inputs)
                except AgentError as error:
                    crash = f"the agent failed: {error}".replace(session.token, HIDDEN)
                unanswered = await session.last_unanswered()
        if unanswered and len(policy.calls) >= self._max_calls:
            return Score(self._floor, failure="floored", detail=f"it made over {self._max_calls} calls (env.max_calls)")
        if unanswered:
            return failure_of(unanswered) or Score(None, failure="error", detail=f"{GAVE_UP} or env.concurrency.")
        if not policy.calls:
            return Score(None, failure="error", detail=crash or "the agent ended without calling the model at its URL")
        if crash:  # as when the model names no real tool. Leaving it out would hide the penalty.
            return Score(self._floor, failure="floored", detail=f"after the model's reply, {crash}")
        return await self.score_reply(policy.last_reply if result is None else result, task, policy)
