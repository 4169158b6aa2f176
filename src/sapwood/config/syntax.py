"""Reads and writes YAML and TOML. YAML follows version 1.2 for plain values: `yes` is text and `1e-5` is a number."""

import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from sapwood.core.errors import InputError
from sapwood.core.limits import too_deep
from sapwood.system.files import read_text

_PLAIN_VALUES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9][0-9]*)",  # 007 stays text, and +1 is a float, which keeps its sign as text
    "float": r"[-+]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?)",
    "merge": r"<<",
}
_UNREADABLE = (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, RecursionError)
"""PyYAML lets Python's own errors through, as for `!!int x`."""


class _Float(float):
    """Remembers how it was typed, for a key that turns out to be text: an answer of 3.10 is not 3.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (PyYAML's own attribute)

    def construct_scalar(self, node: Any) -> Any:
        """Joins surrogate pairs: JSON writes an emoji as two escapes, which YAML leaves separate."""
        try:
            return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise yaml.MarkedYAMLError(problem="this is half of a character", problem_mark=node.start_mark) from None

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"the key {key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
            else:
                problem = "a key must be plain text. If this is a template, put it in quotes"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either version of YAML would read as something else."""


_Loader.add_constructor("tag:yaml.org,2002:float", lambda loader, node: _Float(node.value))
for _tag, _pattern in _PLAIN_VALUES.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)


def read_config_file(path: Path) -> dict[str, Any]:
    text = read_text(path)
    hint = ". It has a no-break space, as text from a web page may: use plain ones." if "\xa0" in text else ""
    try:
        data = tomllib.loads(text, parse_float=_Float) if path.suffix.lower() == ".toml" else yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        advice = ". Indent with spaces, not tabs." if r"'\t'" in str(error.problem) else hint
        raise InputError(f"{path}, line {line}: {error.problem}{advice}") from None
    except RecursionError:
        raise InputError(too_deep(str(path))) from None
    except _UNREADABLE as error:
        raise InputError(f"{path}: {error}{hint}") from None
    if data is not None and not isinstance(data, dict):
        raise InputError(f"{path}: a config is a set of keys and values, such as `env: arithmetic`")
    return data or {}


def read_value(text: str) -> Any:
    """A value from the command line. It is text unless it is a number, a YAML keyword, quoted or in brackets."""
    try:
        value = yaml.load(text, _Loader)
    except _UNREADABLE:
        return text
    if isinstance(value, dict):  # `{question}` is a template, and `Q: why` a sentence
        return value if text.startswith("{") and (not value or any(x is not None for x in value.values())) else text
    if text.startswith(("[", "'", '"')) or any(re.fullmatch(pattern, text) for pattern in _PLAIN_VALUES.values()):
        return value
    return text


def to_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
