"""`TaskSuite`: what the seeds of a benchmark with several tasks and fixed start states stand for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskSuite:
    """Held-out episodes take the tasks in turn, so any number of them is balanced over the tasks."""

    tasks: int
    starts: int
    """How many fixed start states each task has."""

    @property
    def episodes(self) -> int:
        return self.tasks * self.starts

    def held_out_seed(self, episode: int) -> int:
        """It is odd, as every held-out seed is."""
        return 2 * episode + 1

    def task_of(self, seed: int) -> int:
        return seed // 2 % self.tasks

    def start_of(self, seed: int) -> int:
        return seed // 2 // self.tasks % self.starts
