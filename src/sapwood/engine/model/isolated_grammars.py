"""`IsolatedGrammars`: constrained decoding for grammars that clients send, which no limit can prove harmless.

llguidance can overflow its stack, or take any time and memory, both as it compiles and at any later token. So all of
it runs in child processes. One tries each new grammar while the engine goes on, and the other computes the masks.
"""

import asyncio
import hashlib
import itertools
import pickle
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.records import SamplingParams
from sapwood.core.token_set import TokenSet
from sapwood.engine.model.grammars import Constraint, Grammars, grammar_of
from sapwood.engine.model.matcher_child import STEP_MEGABYTES, STEP_SECONDS, Step, serving
from sapwood.system.worker_process import WorkerProcess

REPLY_SECONDS = 60.0
"""A child ends itself after `STEP_SECONDS` of CPU time. This is for one that gets none."""
REMEMBERED_SECONDS = 60.0
"""How long a grammar that ended a child is refused untried. Not for ever: something else may have killed the child."""
MAX_REMEMBERED = 64
_TOO_COMPLEX = (
    f"the constraint is too complex: compiling it, or finding the tokens that it allows next, took over "
    f"{STEP_SECONDS:g} s or {STEP_MEGABYTES} MB, or overflowed the stack"
)


class IsolatedGrammars(Grammars):
    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: tuple[int, ...]) -> None:
        super().__init__(tokenizer, vocab_size, eos_ids)
        vocabulary, self._fatal = cache(self._vocabulary), dict[bytes, float]()
        self._trials, self._masks = _Child(vocabulary, 0, self._fatal), _Child(vocabulary, MAX_REMEMBERED, self._fatal)
        self._passed: dict[bytes, float] = {}
        self._thread = ThreadPoolExecutor(1, "grammar")  # waiting trials must not fill the loop's own pool

    def start(self, params: SamplingParams) -> Constraint | None:
        grammar = grammar_of(params)
        return None if grammar is None else _ChildConstraint(self._masks, grammar, self._eos(params))

    async def prepare(self, params: SamplingParams) -> None:
        if (grammar := grammar_of(params)) is None:
            return
        if _digest(grammar, eos := self._eos(params)) not in self._passed:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._try, grammar, eos)

    def _try(self, grammar: str, eos: int) -> None:
        if (digest := _digest(grammar, eos)) not in self._passed:
            for child in (self._trials, self._masks):
                _ChildConstraint(child, grammar, eos).allowed()
            _remember(self._passed, digest)


class _Child:
    """A process that holds matchers. It starts at its first use, and again after a grammar has ended it."""

    def __init__(
        self, vocabulary: Callable[[], tuple[str, int, int]], cache_size: int, fatal: dict[bytes, float]
    ) -> None:
        self._vocabulary, self._cache_size, self._fatal = vocabulary, cache_size, fatal
        self._worker: WorkerProcess | None = None
        self._held = set[int]()
        """The numbers of the matchers that the running process has."""
        self.finished: list[int] = []
        self._lock = threading.Lock()

    def allowed(self, constraint: "_ChildConstraint", fresh: list[int]) -> TokenSet:
        """`fresh` are the tokens since the last call. A new process is given the grammar and all the tokens."""
        with self._lock:
            if time.monotonic() < self._fatal.get(constraint.digest, -REMEMBERED_SECONDS) + REMEMBERED_SECONDS:
                raise InputError(_TOO_COMPLEX)
            finished = [self.finished.pop() for _ in range(len(self.finished))]
            self._held.difference_update(finished)
            if constraint.number in self._held:
                step = Step(constraint.number, None, constraint.eos, fresh, finished)
            else:
                self._ensure_running()
                step = Step(constraint.number, constraint.grammar, constraint.eos, constraint.tokens, finished)
                self._held.add(constraint.number)
            try:
                return self._call((step,))
            except InputError:
                raise
            except (SapwoodError, TimeoutError):
                self._stop()
                _remember(self._fatal, constraint.digest)
                raise InputError(_TOO_COMPLEX) from None

    def _ensure_running(self) -> None:
        """A process that was killed while idle is replaced here, so that the next grammar isn't blamed."""
        if self._worker:
            with suppress(SapwoodError, TimeoutError):
                return self._call(None)
            self._stop()
        recipe = pickle.dumps(partial(serving, *self._vocabulary(), self._cache_size))
        self._worker = WorkerProcess("the grammar matcher", recipe, {"OMP_NUM_THREADS": "1", "RUST_BACKTRACE": "0"})
        self._close = weakref.finalize(self, self._worker.close)
        return self._call(None)

    def _call(self, arguments: tuple[Step] | None) -> Any:
        assert self._worker
        self._worker.send(arguments, REPLY_SECONDS)
        return self._worker.recv()

    def _stop(self) -> None:
        self._close()
        self._worker = None
        self._held.clear()


class _ChildConstraint:
    _numbers = itertools.count()

    def __init__(self, child: _Child, grammar: str, eos: int) -> None:
        self.number, self.grammar, self.eos, self.digest = next(self._numbers), grammar, eos, _digest(grammar, eos)
        self.tokens: list[int] = []
        self._child, self._sent = child, 0
        weakref.finalize(self, child.finished.append, self.number)

    def allowed(self) -> TokenSet:
        fresh, self._sent = self.tokens[self._sent :], len(self.tokens)
        return self._child.allowed(self, fresh)

    def consume(self, token: int) -> None:
        self.tokens.append(token)


def _digest(grammar: str, eos: int) -> bytes:
    return hashlib.sha256(f"{eos} {grammar}".encode()).digest()


def _remember(times: dict[bytes, float], digest: bytes) -> None:
    times[digest] = time.monotonic()
    for oldest in list(times)[:-MAX_REMEMBERED]:
        times.pop(oldest, None)
