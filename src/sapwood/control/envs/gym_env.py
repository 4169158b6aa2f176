"""The `gymnasium` environment: copies of any gymnasium environment, in this process or in workers."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt

from sapwood.config.choice import locate_file
from sapwood.config.permissions import permit_code
from sapwood.control.envs.driver import Driver
from sapwood.control.envs.local_links import InProcessLink, WorkerLink
from sapwood.control.envs.vector_env import VectorEnv
from sapwood.core.errors import InputError
from sapwood.core.registry import import_reference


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

    def __init__(self, make: Callable[[bool], Any], workers: int, pixels: int | None, kept_state: int = 0) -> None:
        super().__init__()
        if kept_state and not pixels:
            raise InputError("env.kept_state would be ignored: without env.pixels the whole state is observed")
        self._make, self._workers, self._pixels, self._kept_state = make, workers, pixels, kept_state

    def open(self, count: int, renders: bool) -> None:
        make = partial(_new_driver, self._make, renders, self._pixels, self._kept_state)
        workers = min(self._workers, count)
        for number in range(workers):
            self.links.append(WorkerLink(make, len(range(number, count, workers))))
        if not workers:
            self.links.append(InProcessLink(make, count))
        self.connect()


def _new_driver(make: Callable[[bool], Any], renders: bool, pixels: int | None, kept_state: int) -> Driver:
    return Driver(make(renders or bool(pixels)), pixels, kept_state=kept_state)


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
    ) -> None:
        super().__init__(partial(make_gymnasium, id, kwargs or {}), workers, pixels, kept_state)


def make_gymnasium(id: str, kwargs: dict[str, Any], renders: bool) -> Any:
    """`id` is gymnasium's own, which may be `module:Id`, or else `file.py:name` of a class or a function."""
    import gymnasium

    kwargs = ({"render_mode": "rgb_array"} if renders else {}) | kwargs
    try:
        return import_reference(id)(**kwargs) if ".py:" in id else gymnasium.make(id, **kwargs)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise InputError(f"can't make the environment {id}: {error}") from error
