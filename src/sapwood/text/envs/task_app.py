"""The `task_app` environment: a web service runs each episode, and calls the policy over HTTP."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from random import Random
from typing import Annotated, Any

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from sapwood.config.base import Text
from sapwood.config.permissions import ListenHost, Url
from sapwood.config.sections import ScoringConfig
from sapwood.core.errors import InputError, suggest
from sapwood.core.records import Score
from sapwood.core.traits import Traits
from sapwood.net.addresses import below, is_loopback, listen, parse_url, url_of
from sapwood.net.client import HttpReply, UnreachableError
from sapwood.net.keys import APP_KEY_VARIABLE, load_env_file, setting
from sapwood.system.deadline import own_timeout
from sapwood.text.envs.app_client import AppClient, refuses_key, score_of
from sapwood.text.envs.env import Env, Holdout, Task
from sapwood.text.rollout.policy import Policy
from sapwood.text.rollout.unanswered import GAVE_UP, failure_of

log = logging.getLogger(__name__)

BACKOFF_SECONDS = 0.5
MAX_TASKS = 100_000
"""Only this many tasks of a larger split are used, unless `size` asks for more."""
_HOLDOUT = 0.2
_EVAL_SPLITS = ("validation", "val", "dev", "eval", "test")
_MODEL_FAULT_STATUSES = (400, 422, 500, 502)
"""The statuses that apps return when the model's output breaks them."""


class _TransportFault(Exception):
    """A failure that the model didn't cause, so the episode may be retried."""


@Traits(scores_itself=True, key_variable=APP_KEY_VARIABLE, single_process_option="listen_port")
class TaskAppEnv(Env):
    in_lockstep = False

    def __init__(
        self,
        *,
        url: Url = "http://localhost:8114",
        api_key: Text | None = None,
        size: PositiveInt | None = None,
        holdout: Holdout = _HOLDOUT,
        eval_split: str | None = None,
        env_config: dict[str, JsonValue] | None = None,
        policy_config: dict[str, JsonValue] | None = None,
        concurrency: Annotated[int, Field(ge=1, le=1024)] = 32,
        timeout_seconds: PositiveFloat = 300.0,
        retries: NonNegativeInt = 4,
        floor_reward: float = 0.0,
        max_failure_rate: Annotated[float, Field(ge=0, le=1)] = 0.5,
        public_url: Url | None = None,
        listen_host: ListenHost = "127.0.0.1",
        listen_port: Annotated[int, Field(ge=0, lt=2**16)] = 0,
    ) -> None:
        if public_url and not listen_port:
            raise InputError("env.public_url must lead to a fixed port of this machine. Give it as env.listen_port.")
        if "inference_url" in (policy_config or {}):
            log.warning("env.policy_config.inference_url has no effect, because each episode is given its own.")
        if api_key is None:
            load_env_file()
        self.app = AppClient(url, setting(APP_KEY_VARIABLE) if api_key is None else api_key)
        self.holdout, self.max_failure_rate = holdout, max_failure_rate
        self._size, self._eval_split = size, eval_split
        self._env_config, self._policy_config = env_config or {}, policy_config or {}
        self._limit, self._timeout, self._retries, self._floor = concurrency, timeout_seconds, retries, floor_reward
        self._public_url, self._address = public_url, (listen_host, listen_port)
        self._is_remote = not is_loopback(parse_url(url).host)
        self._has_worked = self._has_warned = False

    def tasks(self) -> list[Task]:
        return [
            Task(f"{split} seed {index}", row={"split": split, "seed": index}, held_out=held_out)
            for split, size, held_out in self.splits()
            for index in range(size)
        ]

    def splits(self) -> list[tuple[str, int, bool | None]]:
        """Checks the app. For each split in use, its name, its size, and whether it is held out."""
        sizes = self.app.check()
        training = str(self._env_config.get("split", "train"))
        if self._size and self._size > sizes.get(training, self._size):
            raise InputError(
                f"env.size is {self._size}, and {self.app.name} has {sizes[training]} tasks. It would wrap the higher "
                "seeds round, and held-out rows would be trained on."
            )
        size = self._size or min(sizes.get(training, 0), MAX_TASKS)
        if not size:
            fix = f"Set env.env_config.split to one of: {', '.join(sizes)}." if sizes else "Set env.size."
            raise InputError(f"{self.app.name} gives no size for its {training} split in /task_info. {fix}")
        others = [name for name in sizes if name != training]
        if self._eval_split and self._eval_split not in others:
            raise InputError(f"{self.app.name} has no split {self._eval_split}. {suggest(self._eval_split, others)}")
        if self._eval_split and not self.holdout:
            raise InputError("env.eval_split would be ignored, because env.holdout is 0")
        held_out = self._eval_split or next((name for name in _EVAL_SPLITS if name in others), None)
        if held_out is None or not self.holdout:  # split the indices below `size`: most apps wrap a higher seed
            return [(training, size, None)]
        if self.holdout != _HOLDOUT and not self._has_warned:
            log.warning("env.holdout has no effect, unless it is 0, because the app's %s split is held out.", held_out)
            self._has_warned = True
        return [(training, size, False), (held_out, min(sizes[held_out], MAX_TASKS), True)]

    async def start(self, scoring: ScoringConfig) -> None:
        from sapwood.net.server import serving
        from sapwood.text.rollout.episode_host import EpisodeHost  # not at the top: a config is checked without FastAPI

        if self._is_remote and not self._public_url:
            log.warning("If %s is on another machine, it can't call the trainer without env.public_url.", self.app.name)
        self._host, self._slots, self._exits = EpisodeHost(), asyncio.Semaphore(self._limit), AsyncExitStack()
        self._slots_to_retire = 0
        listener = listen(*self._address)
        self._base_url = self._public_url or url_of(listener)
        await self._exits.enter_async_context(serving(self._host, listener))
        self._exits.push_async_callback(self.app.close)

    async def close(self) -> None:
        await self._exits.aclose()

    async def episode(self, task: Task, policy: Policy, rng: Random) -> Score:
        for attempt in range(self._retries + 1):
            async with self._slot():  # held during backoff too, so that a struggling app gets no more episodes
                await asyncio.sleep(min(BACKOFF_SECONDS * 2 ** (attempt - 1), 30) if attempt else 0)
                try:
                    score = await self._attempt(task, policy)
                    break
                except _TransportFault as fault:
                    score = Score(None, failure="error", detail=f"{fault} (attempts: {attempt + 1})")
                    policy.restart()
        self._has_worked |= score.reward is not None
        return replace(score, detail=f"{self.app.name}, {task.prompt}: {score.detail}") if score.failure else score

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        await self._slots.acquire()
        try:
            yield
        finally:
            if self._slots_to_retire:
                self._slots_to_retire -= 1
            else:
                self._slots.release()

    async def _attempt(self, task: Task, policy: Policy) -> Score:
        limit = self._limit
        with self._host.session(policy) as session:
            try:
                with own_timeout():
                    async with asyncio.timeout(self._timeout):
                        answer = await self.app.rollout(self._request(task, policy, session.token), session.token)
            except TimeoutError:
                return Score(None, failure="timeout", detail=f"no reply in {self._timeout:g} s (env.timeout_seconds)")
            except UnreachableError as error:
                raise _TransportFault(f"the connection failed: {error}") from None
            unanswered = await session.last_unanswered()
        if unanswered is None:
            return self._score(answer, has_calls=bool(policy.calls))
        if failure := failure_of(unanswered):
            return failure
        if limit == self._limit > 1:
            self._limit, self._slots_to_retire = limit // 2, self._slots_to_retire + limit - limit // 2
            log.warning("The app gave up waiting for the model, so only %d episodes now run at once.", self._limit)
        raise _TransportFault(GAVE_UP)

    def _score(self, answer: HttpReply, has_calls: bool) -> Score:
        if answer.status == 200 and answer.json is None:
            return Score(None, failure="error", detail=f"its reply is not JSON: {answer.summary}")
        if answer.status == 200 and has_calls:
            return score_of(answer.json)
        if answer.status == 200:
            return Score(None, failure="error", detail="it gave a reward without calling the model at inference_url")
        said = f"it answered /rollout with {answer.summary}"
        if has_calls and answer.status in _MODEL_FAULT_STATUSES:  # a retry would hide the penalty
            return Score(self._floor, failure="floored", detail=f"after the model's reply, {said}")
        if answer.status >= 500 or answer.status in (408, 429):
            raise _TransportFault(said if has_calls else f"{said}, before any call of its had reached the model")
        if not self._has_worked and (answer.status in (405, 422) or refuses_key(answer)):
            raise self.app.refusal("/rollout", answer)
        return Score(None, failure="error", detail=f"{said}. {self.app.advice(answer)}")

    def _request(self, task: Task, policy: Policy, token: str) -> dict[str, Any]:
        name, cap = uuid.uuid4().hex, policy.params.max_tokens
        sampling = {"temperature": policy.params.temperature, "max_tokens": cap, "max_completion_tokens": cap}
        url = below(self._base_url, f"/r/{token}/v1").copy_add_param("cid", name)
        policy_config = {"model": policy.model_name, **sampling, **self._policy_config, "inference_url": str(url)}
        return {
            "run_id": name,
            "trace_correlation_id": name,
            "mode": "eval" if task.held_out else "rl",
            "ops": ["agent", "env"],
            "env": {"seed": task.row["seed"], "config": self._env_config | {"split": task.row["split"]}},
            "policy": {"config": policy_config},
        }
