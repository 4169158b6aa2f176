"""`TaskApp`: a task generator and some tools, served under the task-app contract."""

import asyncio
import inspect
import math
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, Self, TypeVar

from fastapi import FastAPI
from pydantic import BaseModel, Field
from starlette.datastructures import Headers
from starlette.types import ASGIApp

from sapwood.chat.tools import Handler, Tool, call, run_tool_loop, tool
from sapwood.core.errors import InputError, suggest
from sapwood.net.addresses import is_loopback, listen, parse_url, url_of
from sapwood.net.client import ConnectionPool, HttpClient, UnreachableError
from sapwood.net.keys import APP_KEY_VARIABLE, load_env_file, same_key, setting
from sapwood.net.server import MAX_BODY_BYTES, ApiError, new_app, serve_until_signalled, serving

Json = dict[str, Any]
DEFAULT_PORT = 8114
ENDLESS = 2**24
"""A generator that still has a task at this index is taken to have no end."""
Generator = TypeVar("Generator", bound=Callable[..., Any])


class _RolloutEnv(BaseModel):
    seed: int = Field(0, ge=0)
    config: Json = {}


class _RolloutPolicy(BaseModel):
    config: Json


class _Rollout(BaseModel):
    run_id: str = ""
    env: _RolloutEnv = _RolloutEnv()
    policy: _RolloutPolicy


class TaskApp:
    """`splits` gives each split's size, and the generator then takes `split` as a keyword.

    Without it, there is one split, which ends where the generator first returns None.
    """

    def __init__(
        self, task_app_id: str, description: str = "", *, splits: Mapping[str, int] | None = None, max_turns: int = 8
    ) -> None:
        self.task_app_id, self.description = task_app_id, description
        self._splits, self._max_turns = dict(splits or {}), max_turns
        self._tools: dict[str, Tool] = {}
        self._generator: Callable[..., Any] | None = None

    def task_generator(self, generator: Generator) -> Generator:
        """A decorator for a function from an index to `{messages, tools, context}`, or to None past the end."""
        self._generator = generator
        return generator

    def tool(
        self, name: str | None = None, *, description: str | None = None, parameters: Mapping[str, Any] | None = None
    ) -> Callable[[Handler], Tool]:
        """`sapwood.tool` and `add_tool` in one."""
        wrap = tool(name, description=description, parameters=parameters)
        return lambda handler: self.add_tool(wrap(handler))

    def add_tool(self, added: Tool | Handler) -> Tool:
        added = Tool.of(added)
        self._tools[added.name] = added
        return added

    def get_tool_spec(self, name: str) -> Json:
        """The tool's definition, in OpenAI's function-calling format."""
        if name not in self._tools:
            raise InputError(f"{self.task_app_id} has no tool {name!r}. {suggest(name, self._tools)}")
        return self._tools[name].spec

    def run(self, host: str = "127.0.0.1", port: int = DEFAULT_PORT) -> None:
        """Serves until Ctrl-C or SIGTERM."""
        app = self.asgi_app(host)
        with listen(host, port) as listener:
            checks = "checks" if setting(APP_KEY_VARIABLE) else "takes any caller, since there is no"
            print(f"{self.task_app_id} is at {url_of(listener)}. It {checks} {APP_KEY_VARIABLE}.", flush=True)
            asyncio.run(serve_until_signalled(app, listener))

    def asgi_app(self, host: str) -> FastAPI:
        if self._generator is None or not self._tools:
            raise InputError(f"{self.task_app_id} needs a task_generator, and a tool that returns a reward")
        if len(self._splits) > 1 and "split" not in inspect.signature(self._generator).parameters:
            raise InputError(f"{self.task_app_id} declares splits, so its task_generator must take `split`")
        load_env_file()
        key = setting(APP_KEY_VARIABLE)
        if key is None and not is_loopback(host):
            raise InputError(f"other machines can reach an app on {host}, so it needs a key. Set {APP_KEY_VARIABLE}.")

        def guard(path: str, headers: Headers) -> int:
            given = headers.get("x-api-key")
            if key and not same_key(given or "", key) and (given or path != "/health"):
                raise ApiError(401, "X-API-Key is missing or wrong", "invalid_api_key")
            return 0 if path == "/health" else MAX_BODY_BYTES

        pool, sizes = ConnectionPool(idle_seconds=5), dict[str, int]()

        @asynccontextmanager
        async def lifespan(app: FastAPI) -> AsyncIterator[None]:
            async with aclosing(pool):
                yield

        async def known_sizes() -> dict[str, int]:
            if not sizes:
                sizes.update(self._splits or {"train": await self._count()})
            return sizes

        app = new_app(self.task_app_id, guard, lifespan=lifespan)

        @app.get("/health")
        async def health() -> Json:
            return {"healthy": True}

        @app.get("/task_info")
        async def task_info() -> Json:
            finite = {split: size for split, size in (await known_sizes()).items() if size < ENDLESS or self._splits}
            return {"id": self.task_app_id, "description": self.description, "taskset": {"sizes": finite}}

        @app.post("/rollout")
        async def rollout(body: _Rollout) -> Json:
            parse_url(url := str(body.policy.config.get("inference_url")))
            model, known = HttpClient("the model at inference_url", url, pool=pool), await known_sizes()
            split = str(body.env.config.get("split", "train")) if self._splits else "train"
            if split not in known:
                raise InputError(f"there is no split {split!r}. {suggest(split, known)}")
            task = await self._task(body.env.seed % known[split], split)
            if not isinstance(task, Mapping) or "messages" not in task:
                raise ApiError(500, f"the task_generator must return a dict with `messages`, not {task!r:.80}")
            tools = list(self._tools.values())
            specs = task.get("tools") or [each.spec for each in tools]
            offer = {"tools": specs, "tool_choice": task.get("tool_choice", "required")}
            outcome = await run_tool_loop(
                task["messages"],
                tools,
                lambda chat: _call_model(model, body.policy.config, offer | {"messages": chat}),
                context=task.get("context", {}),
                max_turns=self._max_turns,
                may_answer=False,
            )
            return _rollout_response(body.run_id, outcome.result or {"reward": 0.0}, outcome.turns)

        return app

    async def _task(self, index: int, split: str) -> Any:
        assert self._generator is not None
        takes_split = "split" in inspect.signature(self._generator).parameters
        return await call(self._generator, index, **{"split": split} if takes_split else {})

    async def _count(self) -> int:
        """Counts the tasks by exponential and then binary search, so that a large data set is never read through."""

        async def exists(index: int) -> bool:
            with suppress(IndexError):
                return await self._task(index, "train") is not None
            return False

        if not await exists(0):
            raise ApiError(500, "the task_generator has no task at index 0")
        low, high = 0, 1
        while high < ENDLESS and await exists(high):
            low, high = high, 2 * high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if await exists(middle) else (low, middle)
        return high


async def _call_model(model: HttpClient, config: Json, request: Json) -> Json:
    """Requests one chat completion. Failures are 503s, so that the trainer doesn't blame them on the model's reply."""
    settings = {key: config[key] for key in ("model", "temperature", "max_completion_tokens") if key in config}
    try:
        reply = await model.request("POST", "/chat/completions", settings | request)
    except UnreachableError as error:
        raise ApiError(503, str(error)) from None
    if not reply.is_ok:
        raise ApiError(503, f"the model answered {reply.summary}")
    return reply.json["choices"][0]["message"]


def _rollout_response(run_id: str, given: Mapping[str, Any], turns: int) -> Json:
    result = {
        name: float(x) if hasattr(x, "__float__") and not getattr(x, "ndim", 0) else x for name, x in given.items()
    }
    details = {name: x for name, x in result.items() if isinstance(x, float) and math.isfinite(x)}
    if not isinstance(result["reward"], float | None):
        raise ApiError(503, f"a tool's reward must be a number, not {result['reward']!r:.80}")
    reward = details.pop("reward", None)
    steps = [{"reward": reward if turn == turns else None, "done": turn == turns} for turn in range(1, turns + 1)]
    metrics = {"mean_return": reward, "episode_returns": [reward], "num_steps": turns, "details": details}
    return {"run_id": run_id, "trajectories": [{"steps": steps, "length": turns}], "metrics": metrics}


class InProcessTaskApp:
    """Serves a `TaskApp` or any ASGI app on a thread, within `with` or `async with`. Port 0 picks a free port."""

    url: str

    def __init__(self, app: TaskApp | ASGIApp, port: int = 0, *, host: str = "127.0.0.1") -> None:
        self._app, self._address = app, (host, port)

    def __enter__(self) -> Self:
        app = self._app.asgi_app(self._address[0]) if isinstance(self._app, TaskApp) else self._app
        listener = listen(*self._address)  # connections queue from here on, so there is nothing to wait for
        self.url, self._stop = url_of(listener), threading.Event()

        async def serve() -> None:
            with listener:
                async with serving(app, listener):
                    while not self._stop.is_set():
                        await asyncio.sleep(0.1)

        self._thread = threading.Thread(target=lambda: asyncio.run(serve()), name="task app", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        await asyncio.to_thread(self.__exit__)
