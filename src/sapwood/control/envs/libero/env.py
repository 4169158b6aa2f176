"""`LiberoEnv`: the options of the `libero` environment, and the tasks that they choose."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from sapwood.control.envs.gym_env import GymCopies
from sapwood.control.envs.libero.package import STARTS, find_assets, read_tasks
from sapwood.control.envs.libero.simulator import LiberoDriver, LiberoSimulator, Settings
from sapwood.control.envs.task_suite import TaskSuite
from sapwood.core.errors import InputError

SUITES = {"spatial": (10, 220), "object": (10, 280), "goal": (10, 300), "10": (10, 520), "90": (90, 400)}
"""Each suite's number of tasks, and the step limit that openpi and OpenVLA evaluate it with."""


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _suite_names(value: Any) -> list[str]:
    """YAML reads 10 as a number, and other tools write `libero_10`."""
    return [str(name).removeprefix("libero_") for name in _as_list(value)]


Suites = Annotated[tuple[Literal["spatial", "object", "goal", "10", "90"], ...], BeforeValidator(_suite_names)]
TaskNumbers = Annotated[tuple[Annotated[int, Field(ge=0, lt=90)], ...], BeforeValidator(_as_list)]
Cameras = Annotated[tuple[Literal["image", "wrist_image"], ...], BeforeValidator(_as_list)]


class LiberoEnv(GymCopies):
    needs_extra = ("libero", "libero")
    driver_class = LiberoDriver

    def __init__(
        self,
        *,
        suite: Suites,
        tasks: TaskNumbers | None = None,
        workers: NonNegativeInt = 0,
        image_size: PositiveInt = 256,
        cameras: Cameras = ("image", "wrist_image"),
        idle_steps: NonNegativeInt = 10,
        max_steps: PositiveInt | None = None,
        train_starts: Literal["random", "fixed"] = "random",
        assets: Path | None = None,
    ) -> None:
        for key, given in (("suite", suite), ("tasks", tasks), ("cameras", cameras)):
            if given and len(set(given)) < len(given):
                raise InputError(f"env.{key} names one twice: {list(given)}")
        if not suite or (tasks is not None and not tasks):
            raise InputError(f"env.{'tasks' if suite else 'suite'} is empty, so there is no task")
        self._chosen = []
        for name in suite:
            size, limit = SUITES[name]
            if tasks and max(tasks) >= size:
                raise InputError(f"env.tasks has {max(tasks)}, and the tasks of the suite {name} are 0 to {size - 1}")
            self._chosen += [(name, number, max_steps or limit) for number in tasks or range(size)]
        self.seeded_suite, self._assets = TaskSuite(len(self._chosen), STARTS), assets
        settings = Settings(tuple(cameras), image_size, idle_steps, trains_on_fixed_starts=train_starts == "fixed")
        self._simulator = partial(LiberoSimulator, settings)
        super().__init__(self._simulator, workers, pixels=None, instruction_key="instruction")

    def open(self, count: int, renders: bool) -> None:
        """The files are read here, so that the workers share one download and need not import torch."""
        self._make = partial(self._simulator, read_tasks(self._chosen), find_assets(self._assets))
        super().open(count, renders)
