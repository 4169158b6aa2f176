"""The child process that runs a user's reward function, one call at a time."""

import asyncio
import inspect
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Awaitable
from typing import Any, BinaryIO

from sapwood.core.records import Score
from sapwood.core.registry import import_reference

HEADER_BYTES = 8
GRACE_SECONDS = 2.0


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(HEADER_BYTES, "big") + payload


def _receive(stream: BinaryIO) -> Any:
    header = stream.read(HEADER_BYTES)
    if not header:
        sys.exit()
    return pickle.loads(stream.read(int.from_bytes(header, "big")))


async def _awaited(result: Awaitable[object]) -> object:
    return await result


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the reward prints must not land in the replies

    def send(score: Score | None, seconds: float = 0.0) -> None:
        replies.write(frame(pickle.dumps((score, seconds))))
        replies.flush()

    sys.path[:] = _receive(requests)
    try:
        function, options = _receive(requests)
        reward = import_reference(function) if isinstance(function, str) else function
    except Exception:
        return send(Score(None, failure="error", detail=traceback.format_exc()))
    send(None)

    with asyncio.Runner() as runner:
        while True:
            completion, row, timeout = _receive(requests)
            # The parent kills us at the timeout. If it has died, this unhandled alarm does, even inside C code.
            signal.setitimer(signal.ITIMER_REAL, timeout + GRACE_SECONDS)
            began = time.perf_counter()
            try:
                result = reward(completion, row, **options)
                score = Score.of(runner.run(_awaited(result)) if inspect.isawaitable(result) else result)
            except Exception:
                score = Score(None, failure="error", detail=traceback.format_exc())
            signal.setitimer(signal.ITIMER_REAL, 0)
            send(score, time.perf_counter() - began)


if __name__ == "__main__":
    main()
