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
        if control.is_cloning or metrics.get("warm_start"):
            self._score = f"{'warm start, ' * bool(metrics.get('warm_start'))}loss {number(metrics['loss'])}"
        elif metrics["reward"] is not None or not control.horizon:  # otherwise no episode has just ended
            self._score = f"reward {number(metrics['reward'])}"
        if self._config.teacher_coef and "teacher_kl" in metrics:
            self._score += f"  KL to teacher {number(metrics.get('teacher_kl'))}"
        if self.step == self._config.warm_steps + 1:  # RL's steps take another time
            recent.clear()
        recent.append(time.monotonic())  # wall-clock time, so that evaluations and checkpoints count
        seconds = (recent[-1] - recent[0]) / (len(recent) - 1) if len(recent) > 1 else metrics["step_seconds"]
        left = timedelta(seconds=round(seconds * (self._config.total_steps - self.step)))
        self.status = f"{self._score}  {left} left"
