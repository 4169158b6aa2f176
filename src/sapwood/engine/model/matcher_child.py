"""What a child process of `IsolatedGrammars` runs: matchers, each step of which has a limit on time and memory."""

import resource
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from sapwood.core.token_set import TokenSet
from sapwood.engine.model.matcher import Compiler, Matcher

STEP_SECONDS = 1.0
"""Of CPU time, so that a busy machine refuses nothing more. A step is one mask, and for the first the compiling too."""
STEP_MEGABYTES = 128


class Step(NamedTuple):
    """Asks what matcher `number` allows after `tokens`. With a `grammar`, that matcher is a new one."""

    number: int
    grammar: str | None
    eos: int
    tokens: list[int]
    finished: list[int]
    """The numbers of the matchers that are no longer needed."""


@contextmanager
def serving(tokenizer_json: str, known: int, vocab_size: int, cache_size: int) -> Iterator[Callable[[Step], TokenSet]]:
    compiler, matchers = Compiler(tokenizer_json, known, vocab_size, cache_size), dict[int, Matcher]()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def allowed(step: Step) -> TokenSet:
        for number in step.finished:
            matchers.pop(number, None)
        compiler.vocabulary(step.eos)  # reading it is not the grammar's cost
        with _limited():
            if step.grammar is not None:
                matchers[step.number] = compiler.start(step.grammar, step.eos)
            for token in step.tokens:
                matchers[step.number].consume(token)
            return matchers[step.number].allowed()

    yield allowed


@contextmanager
def _limited() -> Iterator[None]:
    """Passing a limit ends the process, even inside native code. Only Linux enforces the one on memory."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        used = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
        limits = used + STEP_MEGABYTES * 10**6, *(limit for limit in before if limit != resource.RLIM_INFINITY)
        resource.setrlimit(resource.RLIMIT_AS, (min(limits), before[1]))
    signal.setitimer(signal.ITIMER_PROF, STEP_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)
