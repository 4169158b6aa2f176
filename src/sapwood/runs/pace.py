"""`Pace`: what a progress bar says after each step."""

import time
from collections import deque
from datetime import timedelta

from sapwood.config.schema import Config
from sapwood.core.figures import number
from sapwood.runs.reports import StepMetrics


class Pace:
    def __init__(self, config: Config) -> None:
        self._config, self._score = config, "no episode has ended yet"
        self._recent: deque[float] = deque(maxlen=20)
        self.step = 0
        """The last step that this process took."""
        self.status = "loading the model and starting"

    def record(self, metrics: StepMetrics) -> None:
        control, recent, self.step = self._config.control, self._recent, metrics["step"]
        if control.is_cloning:
            self._score = f"loss {number(metrics['loss'])}"
        elif metrics["reward"] is not None or not control.horizon:  # otherwise no episode has just ended
            self._score = f"reward {number(metrics['reward'])}"
        recent.append(time.monotonic())  # wall-clock time, so that evaluations and checkpoints count
        seconds = (recent[-1] - recent[0]) / (len(recent) - 1) if len(recent) > 1 else metrics["step_seconds"]
        left = timedelta(seconds=round(seconds * (self._config.loop.iterations - self.step)))
        self.status = f"{self._score}  {left} left"
