"""`CommandAgent`: any program, started once for each episode, with the episode's URL and key in its environment."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator, Tag, model_validator

from sapwood.config.base import FilePath, Section, Text, Written
from sapwood.core.errors import InputError
from sapwood.core.values import as_text_or_json
from sapwood.system.program import run_program
from sapwood.system.secrets import is_distinctive, is_secret_option, variables_named_like_secrets
from sapwood.text.agents.inputs import NAMES, AgentError, AgentInputs, require_columns, require_whole_chat
from sapwood.text.data.row import Row
from sapwood.text.envs.env import Task

MAX_OUTPUT_BYTES = 4_000_000
_FIELD = re.compile(r"(?P<flag>[\w.-]+=)?\{(?P<name>[^\W\d][\w -]*)\}")
"""A field is a whole argument, or a flag's whole value. Inside `sh -c "..."`, a row's text would run as code."""
_SHELL_OPERATOR = re.compile(r"\|\|?|&&?|[;<]|[\d&]?>>?(&\d|/\S+)?")
_SCRIPT_SUFFIXES = (".py", ".sh", ".js", ".mjs", ".ts")
_OTHER_ROUTES = ("ANTHROPIC_AUTH_TOKEN", "OPENAI_WEBSOCKET_BASE_URL")
"""Variables with which a client would send the user's real key, or bypass the episode's URL."""


class Command(Section):
    """Written as one line, as a list of arguments, or as `{run: ..., cwd: FOLDER}`."""

    run: Annotated[  # so that an error is about the form that was given, and not about both
        Annotated[Text, Tag("[line]")] | Annotated[list[Text], Tag("[list]")],
        Discriminator(lambda given: "[list]" if isinstance(given, list | tuple) else "[line]"),
    ]
    cwd: FilePath

    @classmethod
    def spelt_out(cls, data: Any) -> Any:
        """An override may set the arguments of a list by number."""
        if isinstance(data, Mapping):
            return {"run": data} if data and all(str(key).isdecimal() for key in data) else data
        return data if data is None or isinstance(data, cls) else {"run": data}

    @model_validator(mode="before")
    @classmethod
    def _default_to_the_configs_folder(cls, data: Any) -> Any:
        data = dict(cls.spelt_out(data) or {})
        first = run[0] if isinstance(run := data.get("run"), list) and run else run
        return {"cwd": Written.at(".", getattr(first, "folder", Path()))} | data

    @property
    def arguments(self) -> list[str]:
        try:
            return shlex.split(self.run) if isinstance(self.run, str) else list(self.run)
        except ValueError as error:
            raise InputError(f"env.command can't be split into arguments: {error}") from None

    @property
    def scripts(self) -> list[Path]:
        """The files of code that it names. Any other file may be one that it writes."""
        paths = (self.cwd / argument for argument in self.arguments if argument.endswith(_SCRIPT_SUFFIXES))
        return list(filter(os.path.isfile, paths))


class CommandAgent:
    concurrency = 32

    def __init__(self, given: Command) -> None:
        command, folder, self._arguments = given.run, given.cwd, given.arguments
        _refuse_secrets(self._arguments)
        if not self._arguments:
            raise InputError("env.command is empty")
        if not folder.is_dir():
            raise InputError(f"env.command.cwd: there is no folder {folder}")
        program = self._arguments[0]
        if not shutil.which(folder / program if os.sep in program else program):
            place = f"in {folder}" if os.sep in program else "on the PATH"
            raise InputError(f"env.command: there is no program {program} {place}")
        if isinstance(command, str) and (operators := [*filter(_SHELL_OPERATOR.fullmatch, self._arguments)]):
            raise InputError(f"env.command runs without a shell, so {operators[0]} won't work. Put it in a script.")
        self._folder = folder
        self._names = {field["name"] for field in map(_FIELD.fullmatch, self._arguments) if field}
        self._plain_arguments = [text for text in self._arguments if not _FIELD.fullmatch(text)]

    def check(self, task: Task) -> None:
        require_columns(task, self._names, "env.command has the field")
        for name in (name for text in self._plain_arguments for name in re.findall(r"(?<!\$)\{(\w+)\}", text)):
            if name in NAMES or name in Row(task.row):
                raise InputError(
                    f"env.command has {{{name}}} inside an argument, where a shell or a program could run its text. "
                    f"Make it an argument of its own, or write --flag={{{name}}}."
                )
        require_whole_chat(task, self._names, "Give env.command an argument {{{}}}.")

    async def run(self, inputs: AgentInputs) -> str | None:
        arguments = [_filled(argument, inputs) for argument in self._arguments]
        stdin = inputs.prompt if self._names.isdisjoint(("prompt", "messages")) else ""
        try:
            ended = await run_program(arguments, stdin, self._folder, _environment(inputs), MAX_OUTPUT_BYTES)
        except (OSError, ValueError) as error:  # such as an argument that is too long, or that holds a NUL
            raise AgentError(f"it could not be started: {error}") from None
        if ended.status:
            said = (ended.stderr.strip() or ended.stdout.strip())[-2000:]
            raise AgentError(f"it exited with status {ended.status}, in {self._folder}:\n{said}")
        if ended.is_cut:
            raise AgentError(f"it printed over {MAX_OUTPUT_BYTES / 1e6:g} MB, which is the limit")
        return ended.stdout.strip() or None


def _refuse_secrets(arguments: list[str]) -> None:
    """A secret that is also in the environment is saved as its variable's name."""
    spaced = [(flag, value) for flag, value in pairwise(arguments) if flag.startswith("-") and value[:1] != "-"]
    for name, value in (*spaced, *(argument.partition("=")[::2] for argument in arguments)):
        is_safe = _FIELD.fullmatch(value) or value in variables_named_like_secrets()
        if (
            re.fullmatch(r"[\w-]+", name)
            and is_secret_option(name.lstrip("-"))
            and is_distinctive(value)
            and not is_safe
        ):
            raise InputError(
                f"env.command gives {name} a secret, which would be saved with the run. Write ${{oc.env:MY_API_KEY}}, "
                "or {api_key} for the episode's own key."
            )


def _filled(argument: str, inputs: AgentInputs) -> str:
    if not (field := _FIELD.fullmatch(argument)):
        return argument
    return (field["flag"] or "") + as_text_or_json(inputs[field["name"]])


def _environment(inputs: AgentInputs) -> dict[str, str]:
    unproxied = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
    return {name: value for name, value in os.environ.items() if name not in _OTHER_ROUTES} | {
        "OPENAI_BASE_URL": inputs.base_url,
        "OPENAI_API_BASE": inputs.base_url,  # LiteLLM's and LangChain's name for it
        "OPENAI_API_KEY": inputs.api_key,
        "ANTHROPIC_BASE_URL": inputs.anthropic_base_url,
        "ANTHROPIC_API_KEY": inputs.api_key,
        "OPENAI_DEFAULT_MODEL": inputs.model,  # with its own default, openai-agents turns thinking off
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # or openai-agents uploads every episode
        "NO_PROXY": unproxied,
        "no_proxy": unproxied,
    }
