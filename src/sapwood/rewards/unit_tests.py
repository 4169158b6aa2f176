"""A reward for Python code that passes the row's tests."""

import ast
import json
import math
import pickle
import re
import socket
import subprocess
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from sapwood.core.completion import answer_of
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.traits import Traits
from sapwood.rewards.sandbox import bubblewrap, sandboxed

_CHILD = Path(__file__).with_name("unit_test_child.py").read_text()


@Traits(timeout_option="timeout_seconds", bounds=(0, 1))
def unit_tests(
    completion: str,
    row: Mapping[str, Any],
    *,
    column: str = "tests",
    timeout_seconds: Annotated[float, Field(gt=0, le=3600)] = 5.0,
    memory_mb: Annotated[int, Field(ge=64)] = 512,
    require_isolation: bool = False,
) -> dict[str, float]:
    """1 if every test passes. Code that crashes, exits or runs out of time has failed them, and is not left out."""
    tests = _tests(row, column)
    if require_isolation and not bubblewrap():
        raise InputError("require_isolation is set, and bubblewrap (bwrap) is absent or can't run on this machine")

    def start(role: str, given: object, link: socket.socket) -> Any:
        arguments = [role, link.fileno(), math.ceil(timeout_seconds) + 1, memory_mb * 2**20]
        return sandboxed(["-c", _CHILD, *map(str, arguments)], pickle.dumps(given), link.fileno())

    one, other = socket.socketpair()
    with one, other, start("tests", tests, one) as checker:
        if checker.stdout.raw.read(1) != b"+":
            raise SapwoodError("the process that runs the tests didn't start. Is memory_mb too low?")
        with start("code", _code(completion), other):
            one.close()  # so that each child sees EOF when the other exits
            other.close()
            try:
                verdicts, timed_out = checker.communicate(timeout=timeout_seconds)[0], False
            except subprocess.TimeoutExpired as expired:
                verdicts, timed_out = expired.stdout or b"", True
    if b"!" in verdicts:
        raise InputError(f"the tests in the column {column} {verdicts.split(b'!')[1].decode().rstrip('01')}")
    passed = float(verdicts == b"1" * len(tests))
    share = verdicts.count(b"1") / len(tests)
    return {"reward": passed, "passed": passed, "tests_passed": share, "timed_out": float(timed_out)}


unit_tests.runs_code = True  # type: ignore[attr-defined]


def _code(completion: str) -> str:
    """The first fenced block after any thinking, or else all the text."""
    text = answer_of(completion).rpartition("</think>")[2].replace("\r\n", "\n")
    if not (opening := re.search(r"^([^`\n]*)```[\w ]*\n", text, re.MULTILINE)):
        return text.strip()
    closing = rf"^ {{0,{len(opening[1])}}}```|(?<=\S)```$"  # a fence indented further is in a docstring
    return textwrap.dedent(re.split(closing, text[opening.end() :], maxsplit=1, flags=re.MULTILINE)[0])


def _tests(row: Mapping[str, Any], column: str) -> list[str]:
    """The row's tests: one program or a list of them. In a table's cell, a list is a JSON or Python literal."""
    given = row.get(column)
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            given = parse(given) if isinstance(given, str) else given
    tests = [given] if isinstance(given, str) else given
    if not (isinstance(tests, list) and tests and all(isinstance(test, str) and test.strip() for test in tests)):
        raise InputError(f"unit_tests needs the column {column} to hold Python assertions, as text or a list of texts")
    nodes: list[ast.AST] = []
    for test in tests:
        try:
            compile(tree := ast.parse(test), column, "exec")  # parsing alone lets a stray `return` through
            nodes += ast.walk(tree)
        except SyntaxError as error:
            raise InputError(f"a test in the column {column} is not Python: {error.msg}: {test!r:.80}") from None
    if not any(isinstance(node, ast.Assert | ast.Raise) for node in nodes):
        raise InputError(f"the tests in the column {column} have no `assert` or `raise`, so any code would pass")
    return tests
