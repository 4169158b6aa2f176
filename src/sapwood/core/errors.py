"""The errors that Sapwood raises on purpose. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class SapwoodError(Exception):
    """A failure whose message explains it without a traceback."""


class InputError(SapwoodError, ValueError):
    """The user's config, data or arguments are wrong."""


class PromptTooLongError(InputError):
    """A prompt doesn't fit the model's context or the KV cache."""


class NotFoundError(InputError):
    """Nothing is saved under that name."""


class GradientError(SapwoodError):
    """A gradient was NaN or infinite, and was not applied."""


class WorkerLostError(SapwoodError):
    """A worker of a cluster has died."""

    def __init__(self, message: str, worker: str = "") -> None:
        super().__init__(message)
        self.worker = worker
        """The worker's id. A replacement worker gets a new one."""


class WorkerTimeoutError(WorkerLostError, TimeoutError):
    """A worker has not answered in time."""


class LearnerLostError(SapwoodError):
    """The learner's weights are lost. A new learner may continue from the last checkpoint."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that ends a message about an unknown name."""
    names = sorted(known)
    close = difflib.get_close_matches(word, names, n=1)
    if close:
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
