"""Fills in `${...}`. OmegaConf's grammar reads each expression, and the values are looked up here, within limits.

OmegaConf's own resolution repeats a key's work at each use and builds text of any length, so it can't be bounded.
It is used only for a resolver that the user's program has registered, which may read the whole config.
"""

import os
import re
from collections.abc import Callable, Mapping
from functools import cached_property, reduce
from operator import getitem
from typing import Any

from sapwood.config.budget import MAX_CONFIG_SIZE, MAX_DIGITS, VALUE_SIZE, Budget
from sapwood.config.permissions import permit_interpolations
from sapwood.config.yaml_reader import YamlReader
from sapwood.core.errors import InputError
from sapwood.core.limits import MAX_DEPTH

MAX_EXPRESSION = 10_000
MAX_NESTED = 16
"""The most `${` in one expression. The parser's time grows with the square of their depth."""
MAX_EXPRESSIONS = 20_000
"""The characters of a config's distinct expressions. One counts again for every 4 brackets, as nesting is slow."""
MAX_USES = 20_000
"""How many expressions a config may have, counting repeats. A long one counts again for every 50 characters."""
_FLAT = re.compile(r"""\$\{[^{}'"\\]*+\}""")
"""An expression whose end can be found without parsing it."""
_OPENING = re.compile(r"(?<!\\)(\\*+)\$\{")
_ABSENT: Any = object()

Keys = tuple[Any, ...]


class FillError(InputError):
    """The message continues a sentence that begins with the key's name."""

    def __init__(self, keys: Keys, problem: str) -> None:
        self.key = ".".join(map(str, keys))
        super().__init__(problem)


class _UserResolverError(Exception):
    """An expression calls a resolver that only OmegaConf can run."""


def interpolate(data: Mapping[str, Any]) -> Any:
    """A copy of nested data, with every expression filled in."""
    return _Interpolator(data).filled(data, ())


class _Interpolator:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._results: dict[Keys, Any] = {}
        self._pending: list[Keys] = []
        self._trees: dict[tuple[str, str], Any] = {}
        self._parsed = self._uses = 0
        self._copied = Budget(max_size=2 * MAX_CONFIG_SIZE)
        """All that expressions have looked up or given, so that no use of a value is free."""

    def filled(self, value: Any, keys: Keys) -> Any:
        if isinstance(value, str):
            if "${" in value:
                return self._result(value, keys)
            if value == "???":
                raise FillError(keys, f"has no value. Give it as {'.'.join(map(str, keys))}=VALUE.")
            return value[1:] if value.endswith("\\???") and not value[:-3].strip("\\") else value
        if isinstance(value, list | tuple):
            return [self.filled(item, (*keys, index)) for index, item in enumerate(value)]
        if isinstance(value, Mapping):
            return {key: self.filled(item, (*keys, key)) for key, item in value.items()}
        return value

    def _result(self, text: str, keys: Keys) -> Any:
        if keys not in self._results:
            permit_interpolations(text)
            if keys in self._pending:
                raise FillError(keys, "can't be filled in: it refers to itself")
            if len(self._pending) >= MAX_DEPTH:
                raise FillError(self._pending[0], f"can't be filled in: it needs a chain of over {MAX_DEPTH} keys")
            self._pending.append(keys)
            try:
                self._results[keys] = self._fill(text, keys)
            except FillError:
                raise
            except RecursionError:
                raise FillError(keys, "can't be filled in: it is nested too deeply") from None
            except InputError as error:
                raise FillError(keys, f"can't be filled in: {error}") from None
            except Exception as error:  # a resolver may raise anything
                problem = str(error).partition("\n")[0]
                raise FillError(keys, rf"can't be filled in: {problem:.200}. For a plain ${{, write \${{.") from None
            self._pending.pop()
        return self._results[keys]

    def _fill(self, text: str, keys: Keys) -> Any:
        from omegaconf import OmegaConf  # not at the top: most configs have no expression

        try:
            return self._fill_text(text, keys)
        except _UserResolverError:
            value = reduce(getitem, keys, self._as_omegaconf)
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value

    @cached_property
    def _as_omegaconf(self) -> Any:
        from omegaconf import OmegaConf

        return OmegaConf.create(self._root, flags={"allow_objects": True})

    def _fill_text(self, text: str, keys: Keys) -> Any:
        pieces, end = [], 0
        while found := _OPENING.search(text, end):
            pairs, is_escaped = divmod(len(found[1]), 2)
            pieces.append(text[end : found.start()] + "\\" * pairs)
            if is_escaped:
                value, end = "${", found.end()
            else:
                start = found.end() - 2
                value, length = self._evaluate(text[start : start + MAX_EXPRESSION], "interpolation", keys)
                if length == len(text):
                    return value
                end = start + length
            pieces.append(str(value))
        return "".join(pieces) + text[end:]

    def _evaluate(self, text: str, rule: str, keys: Keys) -> tuple[Any, int]:
        """The value and the length of the expression that `text` begins with."""
        from omegaconf.grammar_visitor import GrammarVisitor

        if rule == "interpolation" and (flat := _FLAT.match(text)):
            text = flat[0]
        if (text, rule) not in self._trees:
            self._trees[text, rule] = self._parse(text, rule)
        length = (tree := self._trees[text, rule]).stop.stop + 1
        self._uses += 1 + length // 50
        if self._uses > MAX_USES:
            raise InputError(f"the config's ${{...}} are over the limit of {MAX_USES:,} uses")

        def look_up(key: Any, memo: object) -> Any:
            if (value := self._select(key.relative_dots, key.parts, keys)) is _ABSENT:
                raise LookupError(f"there is no key {key.raw}")
            return value

        def call(name: str, args: tuple[Any, ...], args_str: object) -> Any:
            return self._charged(self._resolver(name, keys)(*args))

        return GrammarVisitor(look_up, call, None).visit(tree), length

    def _parse(self, text: str, rule: str) -> Any:
        from omegaconf.errors import GrammarParseError
        from omegaconf.grammar_parser import parse

        window = "${".join(text.split("${", MAX_NESTED + 1)[: MAX_NESTED + 1])
        try:
            tree: Any = parse(window, rule, "DEFAULT_MODE" if rule == "interpolation" else "VALUE_MODE")
        except GrammarParseError as error:
            limits = f", or is over the limit of {MAX_EXPRESSION:,} characters or {MAX_NESTED} ${{"
            raise ValueError(f"a ${{...}} is malformed{limits * (window != text[: MAX_EXPRESSION - 1])}") from error
        if rule != "interpolation" and window != text:
            raise InputError(f"what oc.decode reads is over the limit of {MAX_NESTED} ${{")
        expression = text[: tree.stop.stop + 1]
        self._parsed += (len(expression) + VALUE_SIZE) * (1 + len(re.findall(r"[\[{]", expression)) // 4)
        if self._parsed > MAX_EXPRESSIONS:
            raise InputError(f"the config's ${{...}} are together over the limit of {MAX_EXPRESSIONS:,} characters")
        return tree

    def _charged(self, value: Any) -> Any:
        stack = [value]
        while stack:
            part = stack.pop()
            parts = [*part, *part.values()] if isinstance(part, dict) else part if isinstance(part, list) else ()
            size = len(part) if isinstance(part, str | bytes) else part.bit_length() if isinstance(part, int) else 0
            self._copied.add_size("what the config's ${...} give", size + 4 * VALUE_SIZE * len(parts))
            stack += parts
        return value

    def _select(self, dots: int, parts: tuple[str, ...], origin: Keys) -> Any:
        """The value at a path, or `_ABSENT`. Each leading dot goes up one level from the key at `origin`."""
        if dots > len(origin):
            return _ABSENT
        keys: Keys = ()
        value, is_filled = self._root, False
        for part in (*(origin[:-dots] if dots else ()), *parts):
            if isinstance(value, str) and not is_filled:
                value, is_filled = self.filled(value, keys), True
            if isinstance(value, str) and part == "name":  # `env: NAME` is short for `env: {name: NAME}`
                continue
            if (key := _key_in(value, part)) is _ABSENT:
                return _ABSENT
            value, keys = value[key], (*keys, key)
        return self._charged(value if is_filled else self.filled(value, keys))

    def _resolver(self, name: str, keys: Keys) -> Callable[..., Any]:
        """OmegaConf's standard resolvers, on plain data and within the limits."""
        from omegaconf import OmegaConf
        from omegaconf.resolvers import oc

        def select(path: str, default: Any = None) -> Any:
            parts = re.findall(r"[^.\[\]]+", _short(path))
            value = self._select(len(path) - len(path.lstrip(".")), tuple(parts), keys)
            return default if value is _ABSENT else value

        def required(path: str, message: str = "") -> Any:
            if (value := select(path, _ABSENT)) is _ABSENT:
                raise LookupError(f"there is no key {path}")
            return value

        def create(value: Any) -> Any:
            if not isinstance(value, str):
                return value
            return YamlReader(value, "what oc.create reads", self._copied).read()

        bounded: dict[str, Callable[..., Any]] = {
            "oc.env": _variable,
            "oc.select": select,
            "oc.deprecated": required,
            "oc.dict.keys": lambda path: list(required(path).keys()),
            "oc.dict.values": lambda path: list(required(path).values()),
            "oc.decode": lambda text: text and self._evaluate(_short(text), "singleElement", keys)[0],
            "oc.create": create,
            "oc.coerce": oc.coerce,
        }
        if name not in bounded:
            raise _UserResolverError if OmegaConf.has_resolver(name) else LookupError(f"there is no resolver {name}")
        return bounded[name]


def _variable(name: str, default: Any = _ABSENT) -> str | None:
    if name not in os.environ and default is _ABSENT:
        raise InputError(f"the environment variable {name} is not set")
    return os.environ.get(name, None if default is None else str(default))


def escaped(text: str) -> str:
    """Escapes `${`, so that interpolation leaves the text as it is."""
    return _OPENING.sub(r"\1\1\\${", text)


def _short(text: str) -> str:
    if len(text) > MAX_EXPRESSION:
        raise InputError(f"a resolver's arguments are over the limit of {MAX_EXPRESSION:,} characters")
    return text


def _key_in(container: Any, part: Any) -> Any:
    number = int(part) if re.fullmatch(rf"-?[0-9]{{1,{MAX_DIGITS}}}", str(part)) else None
    if isinstance(container, Mapping):
        return part if part in container else number if number is not None and number in container else _ABSENT
    if isinstance(container, list | tuple) and number is not None and -len(container) <= number < len(container):
        return number % len(container)
    return _ABSENT
