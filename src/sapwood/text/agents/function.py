"""`FunctionAgent`: a Python function, called with the inputs that its parameters name."""

import asyncio
import inspect
import os
import sysconfig
import traceback
from collections.abc import Awaitable, Mapping
from functools import cache
from numbers import Number
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sapwood.chat.tools import in_thread
from sapwood.core.errors import InputError
from sapwood.core.objects import is_reference
from sapwood.core.registry import import_reference
from sapwood.core.values import as_text, is_chat
from sapwood.system.exits import UserThread, user_code
from sapwood.text.agents.inputs import NAMES, AgentError, AgentInputs, require_columns, require_whole_chat
from sapwood.text.data.row import Row
from sapwood.text.envs.env import Task

_URLS = ("base_url", "anthropic_base_url")
_TASK_INPUTS = ("prompt", "messages", "row")


class FunctionAgent:
    """It never runs on the trainer's event loop. That loop answers its calls, so a blocking client would deadlock."""

    concurrency = 256

    def __init__(self, reference: str) -> None:
        if ":" not in reference and not is_reference(reference):
            raise InputError(f"env.function must be file.py:NAME or package.module:NAME, not {reference}")
        self._function = import_reference(reference)
        parameters = inspect.signature(self._function).parameters.values()
        self._named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._inputs = [name for name in NAMES if takes_any or any(p.name == name for p in self._named)]
        if any(p.kind is p.POSITIONAL_ONLY for p in self._named):
            raise InputError("env.function is given its inputs by name, so it can't have a / among its parameters")
        if not any(name in self._inputs for name in _URLS):
            raise InputError(
                "env.function must take base_url (or anthropic_base_url) and make its client with it, or its calls "
                "would not reach the model in training. An agent that reads OPENAI_BASE_URL runs as env.command."
            )

    def _sources(self, row: Row) -> dict[str, str]:
        """The input or column for each keyword. A first parameter that names neither is the prompt."""
        own = [p for p in self._named if p.name not in NAMES and (p.default is p.empty or p.name in row)]
        sources = {name: name for name in (*self._inputs, *(p.name for p in own))}
        if own and own[0] is self._named[0] and own[0].name not in row:
            sources[own[0].name] = "prompt"
        return sources

    def check(self, task: Task) -> None:
        names = set(self._sources(Row(task.row)).values())
        require_columns(task, names, "env.function takes")
        if names <= set(NAMES) - set(_TASK_INPUTS):
            raise InputError("env.function would not get the task. Give it a parameter prompt, messages or row.")
        require_whole_chat(task, names, "Give env.function a parameter `{}`.")

    async def run(self, inputs: AgentInputs) -> str | None:
        keywords = {keyword: inputs[source] for keyword, source in self._sources(inputs.row).items()}
        try:
            result = await in_thread("the agent", self._function, **keywords)
            if inspect.isawaitable(result):
                result = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_guarded(result), _agent_loop()))
        except Exception as error:
            raise AgentError(_summary(error)) from None
        return _text_of(result)


@cache
def _agent_loop() -> asyncio.AbstractEventLoop:
    """It lasts as long as the process: episodes and later runs may share a client or a lock that is tied to it."""
    loop = asyncio.new_event_loop()
    loop.set_task_factory(_guarded_task)
    UserThread(target=loop.run_forever, name="agents", daemon=True).start()
    return loop


async def _guarded(work: Awaitable[Any]) -> Any:
    """A `SystemExit` would otherwise end the loop, and every episode on it."""
    with user_code("the agent", passes=(asyncio.CancelledError, GeneratorExit)):
        return await work


def _guarded_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(_guarded(coroutine), loop=loop, **options)
    task.add_done_callback(lambda _: coroutine.close())  # one that was cancelled before it began would warn
    return task


def _summary(error: Exception) -> str:
    """The error, and the lines of the user's own code that led to it. A framework's would fill a screen."""
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[2]) + os.sep)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    return "".join([*traceback.format_exception_only(error), *traceback.format_list(frames[-5:])])


def _text_of(result: Any) -> str | None:
    if result is None or isinstance(result, str):
        return result
    if isinstance(result, BaseModel):
        return result.model_dump_json()
    if isinstance(result, Number | Mapping | list | tuple) and not is_chat(result):
        return as_text(result)
    returned = "a list of messages" if is_chat(result) else f"a value of the type {type(result).__name__}"
    raise InputError(
        f"env.function returned {returned}. Return its answer as text, a number or JSON data, or None to have the "
        "model's last reply scored."
    )
