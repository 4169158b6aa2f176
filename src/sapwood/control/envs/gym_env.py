"""The `gymnasium` environment: copies of any gymnasium environment, in this process or in workers."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt

from sapwood.config.choice import locate_file
from sapwood.config.permissions import permit_code
from sapwood.control.envs.driver import Arrays, Driver
from sapwood.control.envs.vector_env import RowsInfo, RowsStep, VectorEnv, blank_observations, common_spaces
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.registry import import_reference
from sapwood.system.osmesa import prepare_for_osmesa
from sapwood.system.pickling import pickle_code
from sapwood.system.worker_process import WorkerProcess

TIMEOUT_SECONDS = 600.0
"""The timeout for each reply from a worker. A simulator may take minutes to start."""


class InProcessLink:
    def __init__(self, make: Callable[[], Driver], size: int) -> None:
        self._drivers = [make() for _ in range(size)]
        self._spaces = common_spaces([driver.spaces for driver in self._drivers])
        self._observations = blank_observations(self._spaces, size)

    def send(self, method: str, *arguments: Any) -> None:
        self._result = getattr(self, method)(*arguments)

    def recv(self) -> Any:
        return self._result

    def describe(self) -> RowsInfo:
        return RowsInfo(self._spaces, len(self._drivers), is_repeatable=True)

    def reset(self, seeds: Mapping[int, int]) -> Arrays:
        for row, seed in seeds.items():
            self._store(row, self._drivers[row].reset(seed))
        return self._observations

    def step(self, actions: NDArray[Any], lengths: list[int]) -> RowsStep:
        outcomes = {row: self._drivers[row].step(actions[row, :n]) for row, n in enumerate(lengths) if n}
        table = np.zeros((len(lengths), 6))
        for row, outcome in outcomes.items():
            self._store(row, outcome.observation)
            table[row] = [value or 0 for value in outcome[1:]]
        return RowsStep(self._observations, table, any(outcome.success is not None for outcome in outcomes.values()))

    def _store(self, row: int, observation: Arrays) -> None:
        for name, seen in self._observations.items():
            seen[row] = observation[name]

    def render(self, row: int, size: int) -> NDArray[np.uint8]:
        return self._drivers[row].render(size)

    def expert_actions(self) -> NDArray[np.float32]:
        return np.stack([driver.expert_action() for driver in self._drivers])

    def close(self) -> None:
        for driver in self._drivers:
            driver.close()


class WorkerLink:
    def __init__(self, make: Callable[[], Driver], size: int) -> None:
        recipe = pickle_code(partial(_serving, make, size))
        self._process = WorkerProcess("the simulator's worker", recipe, {"OMP_NUM_THREADS": "1"})

    def send(self, method: str, *arguments: Any) -> None:
        self._process.send((method, *arguments), TIMEOUT_SECONDS)

    def recv(self) -> Any:
        try:
            return self._process.recv()
        except TimeoutError as error:
            raise SapwoodError(str(error)) from None

    def close(self) -> None:
        self._process.close(grace_seconds=5)


@contextmanager
def _serving(make: Callable[[], Driver], size: int) -> Iterator[Callable[..., Any]]:
    for number in (signal.SIGINT, signal.SIGTERM):  # a job scheduler signals every process, and the trainer must save
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError, AttributeError):  # or waking a worker can pre-empt the trainer before it has sent to all
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with closing(InProcessLink(make, size)) as link:
        yield lambda method, *arguments: getattr(link, method)(*arguments)


def _checked_id(id: Any) -> Any:
    if isinstance(id, str) and ":" in id:
        permit_code(id)
        return locate_file(id)
    return id


def _checked_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    if kwargs:
        permit_code("env.kwargs, which reach a simulator unchecked")
    return kwargs


GymId = Annotated[str, BeforeValidator(_checked_id)]
Kwargs = Annotated[dict[str, Any], AfterValidator(_checked_kwargs)]


class GymCopies(VectorEnv):
    """`make` is told whether its environment must render, and is pickled for workers."""

    driver_class: type[Driver] = Driver

    def __init__(
        self,
        make: Callable[[bool], Any],
        workers: int,
        pixels: int | None,
        kept_state: int = 0,
        instruction_key: str | None = None,
        nested_frames: bool = False,
    ) -> None:
        super().__init__()
        if nested_frames and pixels:
            raise InputError("env.nested_frames would be ignored: with env.pixels the rendered frame is the one camera")
        if kept_state and not pixels:
            raise InputError("env.kept_state would be ignored: without env.pixels the whole state is observed")
        self._make, self._workers, self._pixels, self._kept_state = make, workers, pixels, kept_state
        self._instruction_key, self._nested_frames = instruction_key, nested_frames

    def open(self, count: int, renders: bool) -> None:
        driver = partial(
            self.driver_class,
            pixels=self._pixels,
            kept_state=self._kept_state,
            instruction_key=self._instruction_key,
            nested_frames=self._nested_frames or (None if self.needs_camera and not self._pixels else False),
        )
        make = partial(_new_driver, driver, self._make, renders or bool(self._pixels))
        workers = min(self._workers, count)
        for number in range(workers):
            self.links.append(WorkerLink(make, len(range(number, count, workers))))
        if not workers:
            prepare_for_osmesa()
            self.links.append(InProcessLink(make, count))
        self.connect()


def _new_driver(driver: Callable[[Any], Driver], make: Callable[[bool], Any], renders: bool) -> Driver:
    return driver(make(renders))


class GymnasiumEnv(GymCopies):
    needs_extra = ("gymnasium", "control")

    def __init__(
        self,
        *,
        id: GymId,
        kwargs: Kwargs | None = None,
        workers: NonNegativeInt = 0,
        pixels: PositiveInt | None = None,
        kept_state: NonNegativeInt = 0,
        instruction_key: str | None = None,
        nested_frames: bool = False,
    ) -> None:
        make = partial(make_gymnasium, id, kwargs or {})
        super().__init__(make, workers, pixels, kept_state, instruction_key, nested_frames)


def make_gymnasium(id: str, kwargs: dict[str, Any], renders: bool) -> Any:
    """`id` is gymnasium's own, which may be `module:Id`, or else `file.py:name` of a class or a function."""
    import gymnasium

    kwargs = ({"render_mode": "rgb_array"} if renders else {}) | kwargs
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if kwargs.get("render_mode") == "rgb_array" and not has_display:
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")  # or pygame tries Wayland first, which prints an error
    try:
        return import_reference(id)(**kwargs) if ".py:" in id else gymnasium.make(id, **kwargs)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise InputError(f"can't make the environment {id}: {error}") from error
