"""`Conditions`: all that a held-out score depends on besides the weights. Scores compare only where these agree."""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_jsonable_python

from sapwood.config.choice import Choice
from sapwood.config.loading import map_text
from sapwood.config.python_objects import objects_in
from sapwood.config.row_file import is_row_file
from sapwood.config.saving import saved_form
from sapwood.config.schema import TEXT, Config
from sapwood.control.demonstrations.fingerprint import demonstrations_digest
from sapwood.core.objects import is_reference
from sapwood.core.registry import ENVS
from sapwood.system.object_digest import object_digest
from sapwood.system.source_digest import file_digest, source_digest
from sapwood.text.agents.command import Command
from sapwood.text.envs.agent import AgentEnv

TASKS, UNKNOWN = "the tasks", "the tasks or their scoring"
_EVAL_KEYS = ("eval.max_tasks", "eval.temperature", "eval.samples")
_TEXT_KEYS = ("env", "sampling", "chat", "model.max_seq_length", "model.image_size", *_EVAL_KEYS)
_CONTROL_KEYS = ("env", "control.reward", "control.max_episode_steps", *_EVAL_KEYS)
_SIMULATOR_ACCESS = ("workers", "address", "timeout_seconds")
_APP_ACCESS = ("url", "public_url", "listen_host", "listen_port", "concurrency", "timeout_seconds", "retries")
"""The options that say how a simulator or a task app is reached, which changes no score."""
_SECRET = r"(?<!\\)\$\{oc\.env:\w+\}|^\?\?\?$"
"""What a saved config has in place of a secret."""


@dataclass(frozen=True)
class Conditions:
    digest: str
    """One hash of the tasks and the settings, which is all that a run of an early release has."""
    parts: dict[str, str] | None = None
    """A hash for each thing that can change, under its name in a message. Moving the files changes none."""

    @classmethod
    def of(cls, config: Config, tasks: str, former_paths: Mapping[str, str] | None = None) -> Self:
        """`tasks` is the setup's fingerprint. `former_paths` gives the old place of each file that has moved."""
        parts, code = {}, {}
        for key, value in _settings(config):
            parts[key] = _hashed(_without_location(value, by_content=key.startswith("env.reward.")))
            if reference := re.fullmatch(r"(/.+\.py):\w+", str(value)):  # such as a simulator's id, or a tool
                code[key.removesuffix(".name")] = file_digest(Path(reference[1]))
        in_files = ((key, choice) for key, choice in _choices("env", config.env) if not is_reference(choice.name))
        code |= {key: found for key, choice in in_files if (found := source_digest(choice.entry))}
        code |= {key: object_digest(x) for key, x in objects_in(config).items() if _is_under(key, ["env"])}
        if isinstance(command := config.env.options.get("command"), Command):
            code["env.command"] = _hashed(list(map(_script_digest, command.scripts)))
        portable = tasks
        if config.domain is not TEXT:  # a simulator's fingerprint holds its paths
            path = config.control.demonstrations
            demonstrations = demonstrations_digest(path).hex() if path and path.exists() else str(path)
            portable = _hashed([sorted(x for x in parts.items() if x[0].startswith("env.")), demonstrations])
        parts = {TASKS: portable} | parts | {f"the code of {key}": found for key, found in code.items()}
        return cls(settings_digest(config, tasks, former_paths), parts)

    def differences(self, other: "Conditions") -> list[str]:
        """The names of what differs. Empty if scores under both can be compared."""
        if self.parts is None or other.parts is None:
            return [] if self.digest == other.digest else [UNKNOWN]
        return [name for name in self.parts | other.parts if self.parts.get(name) != other.parts.get(name)]


def settings_digest(config: Config, tasks: str, former_paths: Mapping[str, str] | None = None) -> str:
    """`evaluation` in run.json. Stored runs hold it, so what goes into it must never change."""
    saved, options = saved_form(config, defaults=False), config.chat.template_options
    scoring: list[object] = [config.control.reward, config.control.max_episode_steps]
    if config.domain is TEXT:
        scoring = [saved["env"], saved.get("sampling"), *([options] if options else [])]
    evaluation = config.eval.max_tasks, config.eval.temperature, config.eval.samples
    scoring = map_text(scoring, lambda _, text: (former_paths or {}).get(text, text))
    return hashlib.sha256((tasks + json.dumps([scoring, evaluation], sort_keys=True)).encode()).hexdigest()


def _settings(config: Config) -> Iterator[tuple[str, Any]]:
    """The keys that scores depend on and that are not at their defaults, in a form that every process agrees on."""
    counted, ignored = _TEXT_KEYS if config.domain is TEXT else _CONTROL_KEYS, _ignored_keys(config)
    sets = {key for key, value in _flattened(config.model_dump()) if isinstance(value, Set)}
    for key, value in _flattened(saved_form(config, defaults=False)):
        if _is_under(key, counted) and not _is_under(key, ignored):
            public = map_text(value, lambda _, text: re.sub(_SECRET, "", text))
            if public or public == value:  # a secret counts neither by its value nor by how it was given
                yield key, sorted(public, key=json.dumps) if key in sets else public


def _ignored_keys(config: Config) -> list[str]:
    keys = ["sampling.temperature"]  # evaluation has its own
    if not config.eval.temperature:
        keys += ["sampling.top_k", "sampling.top_p"]
    if config.env.name in ENVS.builtins:
        keys += ["env.path"]  # the tasks stand for the file, whatever it is called
    if is_row_file(config.env.options.get("path")):
        keys += ["env.path", "env.image_folder"]
    if config.env.name in ENVS.builtins or is_row_file(config.env.options.get("test_path")):
        keys += ["env.test_path", "env.test_split", "env.test_encoding", "env.test_image_folder"]
    if config.env.name in ENVS.builtins and any(map(config.env.options.get, ("test_path", "test_split"))):
        keys += ["env.holdout", "env.split", "env.encoding", "env.image_folder"]  # the held-out tasks stand for these
    if config.domain is not TEXT or config.env.traits.key_variable:
        keys += [f"env.{name}" for name in (_APP_ACCESS if config.domain is TEXT else _SIMULATOR_ACCESS)]
    if isinstance(config.env.entry, type) and issubclass(config.env.entry, AgentEnv):
        keys += ["env.command.cwd", "env.concurrency", "env.max_failure_rate"]
    for key, choice in _choices("env", config.env):
        defaults = {name: each.default for name, each in inspect.signature(choice.entry).parameters.items()}
        keys += [f"{key}.{name}" for name, x in choice.options.items() if _is_saved_form(x, defaults.get(name))]
    return keys


def _is_saved_form(value: Any, default: Any) -> bool:
    """An option with no annotation comes back from a saved config as JSON: a default tuple, for one, as a list."""
    saved = to_jsonable_python(default, serialize_unknown=True)
    if isinstance(default, Set) and isinstance(value, list):
        return sorted(value, key=repr) == sorted(saved, key=repr)
    return isinstance(default, tuple | Path | Mapping | list) and bool(value == saved)


def _is_under(key: str, sections: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) or (isinstance(value, list | tuple) and any(isinstance(x, Mapping) for x in value)):
        for name, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def _choices(key: str, value: Any) -> Iterator[tuple[str, Choice]]:
    if isinstance(value, Choice):
        yield key, value
        value = value.options
    if isinstance(value, Mapping | list | tuple):
        for name, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _choices(f"{key}.{name}", inner)


def _without_location(value: Any, by_content: bool) -> Any:
    """A path becomes its last part. With `by_content` a file, such as a reward's answer key, becomes its hash."""
    if isinstance(value, list):
        return [_without_location(item, by_content) for item in value]
    if not isinstance(value, str) or not os.path.isabs(value):
        return value
    if by_content and os.path.isfile(value):
        with open(value, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    is_path = os.path.exists(value) or os.path.exists(value.rpartition(":")[0])
    return os.path.basename(value) if is_path else value


def _script_digest(path: Path) -> str:
    return file_digest(path) if path.suffix == ".py" else _without_location(str(path), by_content=True)


def _hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
