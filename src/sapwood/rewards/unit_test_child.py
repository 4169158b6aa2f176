"""The two sandboxed halves of `unit_tests`: one holds the model's code, and the other the tests that call it.

Only plain data passes between them. So the code never sees an expected value, and can't return an object that equals
everything. This file is run as text, and imports only the standard library.
"""

import builtins
import io
import os
import pickle
import resource
import signal
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, BinaryIO, NoReturn

MAX_BYTES = 1_000_000
"""The size limit for one message, and for one file that the code writes."""


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{name} is not plain data")


class _SolutionCrashed(BaseException):
    """The code has died or has sent junk. A test that expects an `Exception` doesn't catch this."""


def _plain(value: Any) -> Any:
    """Converts containers to built-in types: a `Counter` to a dict, and a named tuple to a tuple."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    kind = next((kind for kind in (list, tuple, set, frozenset) if isinstance(value, kind)), None)
    return kind(map(_plain, value)) if kind else value


def _send(link: BinaryIO, value: Any) -> None:
    content = pickle.dumps(_plain(value), protocol=5)
    link.write(len(content).to_bytes(8, "big") + content)
    link.flush()


def _receive(link: BinaryIO) -> Any:
    size = int.from_bytes(link.read(8), "big")
    return _PlainData(io.BytesIO(link.read(min(size, MAX_BYTES)))).load()


def serve(code: str, incoming: BinaryIO, outgoing: BinaryIO) -> None:
    names: dict[str, Any] = {"__name__": "solution"}
    exec(code, names)
    _send(outgoing, [name for name, value in names.items() if callable(value)])
    while True:
        name, arguments, keywords = _receive(incoming)
        try:
            reply = None, names[name](*arguments, **keywords)
        except Exception as error:
            reply = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"), str(error)  # type: ignore[assignment]
        _send(outgoing, reply)


def check(tests: list[str], incoming: BinaryIO, outgoing: BinaryIO, verdicts: int) -> None:
    """Writes `+` once it is up, `1` or `0` for each test, and `!` with a reason if the tests are at fault."""
    called: set[str] = set()

    def proxy(name: str) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            called.add(name)
            try:
                _send(outgoing, (name, arguments, keywords))
                raised, value = _receive(incoming)
                error = raised and getattr(builtins, raised)
            except Exception:
                raise _SolutionCrashed from None
            if error is StopIteration:  # it would quietly end the loop of `all(map(...))`
                raise RuntimeError(value)
            if error:
                raise error(value) if isinstance(error, type) and issubclass(error, Exception) else _SolutionCrashed
            return value

        return call

    os.write(verdicts, b"+")
    # The code may not replace what the tests rely on, such as `abs` or `__builtins__`.
    offered = (name for name in _receive(incoming) if not hasattr(builtins, name) and not name.startswith("__"))
    names = {name: proxy(name) for name in offered} | {"__name__": "__main__", "exit": sys.exit, "quit": sys.exit}
    failed = False
    for test in tests:
        try:
            _run(test, names)
            os.write(verdicts, b"1")
        except Exception as error:
            is_own_import = isinstance(error, ModuleNotFoundError) and error.name  # one from the code has no name
            os.write(verdicts, f"!have only the standard library ({error})".encode() if is_own_import else b"0")
            failed = True
    if not (failed or called):
        os.write(verdicts, b"!pass without calling the code")


def _run(test: str, names: dict[str, Any]) -> None:
    """Runs the test program, and then each `test_` function that it defined and that needs no arguments."""
    before = dict(names)
    try:
        exec(test, names)
    except SystemExit as stop:
        assert not stop.code
    for name, value in list(names.items()):
        is_new_test = name.startswith("test_") and isinstance(value, FunctionType) and before.get(name) is not value
        if is_new_test and value.__code__.co_argcount == len(value.__defaults__ or ()):
            assert not hasattr(value(), "send"), "the body of a coroutine or a generator has not run"


def main() -> None:
    role, link, seconds, memory = sys.argv[1], *map(int, sys.argv[2:])
    given, verdicts = pickle.load(sys.stdin.buffer), os.dup(1)
    os.dup2(2, 1)  # stdout joins stderr, which is /dev/null
    limits = {"CPU": seconds, "AS": memory, "FSIZE": MAX_BYTES, "NPROC": 0, "CORE": 0}
    for name, limit in limits.items():
        if name != "AS" or sys.platform != "darwin":  # macOS refuses RLIMIT_AS
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    signal.alarm(seconds)  # in case the parent has died
    incoming, outgoing = os.fdopen(link, "rb"), os.fdopen(os.dup(link), "wb")
    if role == "code":
        os.close(verdicts)
        serve(given, incoming, outgoing)
    else:
        check(given, incoming, outgoing, verdicts)


if __name__ == "__main__":
    main()
