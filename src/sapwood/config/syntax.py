"""Reads and writes YAML and TOML. YAML follows version 1.2 for plain values: `yes` is text and `1e-5` is a number."""

import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from sapwood.config.budget import MAX_SAVED_SIZE, VALUE_SIZE, Budget, LimitError
from sapwood.config.yaml_reader import PLAIN_VALUE, PLAIN_VALUES, TAG_PREFIX, TypedFloat, YamlReader
from sapwood.core.errors import InputError
from sapwood.core.limits import MAX_DEPTH, too_deep
from sapwood.system.files import read_text

_DEEP_TOML_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")
"""The parser's time and memory grow with the square of a dotted key's length."""
_UNREADABLE = (yaml.YAMLError, ValueError, OverflowError)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either version of YAML would read as something else."""


for _tag, _pattern in PLAIN_VALUES.items():
    _Dumper.add_implicit_resolver(f"{TAG_PREFIX}{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)


def read_config_file(path: Path, budget: Budget | None = None) -> dict[str, Any]:
    """`budget` is shared by the files of one config. With none, as for a run's saved config, it may be larger."""
    budget = budget or Budget(max_size=MAX_SAVED_SIZE)
    text = read_text(path)
    budget.add_file(str(path), len(text))
    hint = ". It has a no-break space, as text from a web page may: use plain ones." if "\xa0" in text else ""
    try:
        is_toml = path.suffix.lower() == ".toml"
        data = _read_toml(text, str(path), budget) if is_toml else YamlReader(text, str(path), budget).read()
    except LimitError:
        raise
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{path}, {_yaml_fault(error, text)}{hint}") from None
    except RecursionError:
        raise InputError(too_deep(str(path))) from None
    except _UNREADABLE as error:
        raise InputError(f"{path}: {error!s:.300}{hint}") from None
    if data is not None and not isinstance(data, dict):
        raise InputError(f"{path}: a config is a set of keys and values, such as `env: arithmetic`")
    return data or {}


def _yaml_fault(error: yaml.MarkedYAMLError, text: str) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    problem = f"{error.problem!s:.300}"
    if error.context and error.context_mark and error.context_mark.line != line:
        problem += f", {error.context} that starts on line {error.context_mark.line + 1}"
    if re.match(r" *\t", "".join(text.split("\n", line + 1)[line : line + 1])):
        problem += ". Indent with spaces, not tabs."
    elif "cannot start any token" in problem:
        problem += ". Put text that starts with @, % or ` in quotes."
    return f"line {line + 1}: {problem}"


def _read_toml(text: str, name: str, budget: Budget) -> dict[str, Any]:
    """The parser can't be stopped part of the way, so each mark that may start a key or a value is charged first."""
    budget.add_size(name, len(text) + VALUE_SIZE * sum(map(text.count, ",=[{.")))
    if _DEEP_TOML_KEY.search(text):
        raise LimitError(too_deep(name))
    return tomllib.loads(text, parse_float=TypedFloat)


def read_value(text: str, budget: Budget | None = None) -> Any:
    """A value from the command line. It is text unless all of it is a number, a YAML keyword, quoted or in brackets."""
    if "\0" in text or not (text.startswith(("{", "[", "'", '"')) or PLAIN_VALUE.fullmatch(text)):
        return text
    try:
        value = (reader := YamlReader(text, "command line", budget or Budget())).read()
    except LimitError:
        raise
    except _UNREADABLE:
        return text
    if reader.rest:  # `[Q] # 1` has no comment
        return text
    if isinstance(value, dict) and value:  # `{question}` is a template, and `"Q": why` a sentence
        is_mapping = any(item is not None for item in value.values()) or re.search(r":\s*(null|~)", text, re.I)
        return value if text.startswith("{") and is_mapping else text
    return value


def to_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
