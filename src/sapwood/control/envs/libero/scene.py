"""`Scene`: one LIBERO task's MuJoCo model. It takes seconds to build, so it is restarted in place."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.control.envs.libero.package import Task, renderer_advice
from sapwood.core.errors import InputError, SapwoodError

PLACEMENT_ATTEMPTS = 100


class Scene:
    def __init__(self, control_env: Any, task: Task, renders: bool) -> None:
        """`control_env` is the package's class. Its own cameras are off, since they would draw at every step."""
        self.task = task
        try:
            with _numpy_seeded(0):
                self._env = control_env(
                    str(task.scene_file),
                    use_camera_obs=False,
                    has_offscreen_renderer=renders,
                    hard_reset=False,
                    ignore_done=True,
                )
        except Exception as error:  # MuJoCo, PyOpenGL and robosuite each have their own kinds
            is_file = isinstance(error, FileNotFoundError) or "Error opening file" in str(error)
            advice = "Is env.assets a whole copy?" if is_file else renderer_advice() if renders else ""
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"can't build LIBERO's scene {task.scene_file.stem}: {cause}. {advice}") from error
        self._site_colours = self._env.sim.model.site_rgba.copy()

    def restart(self, seed: int, state: NDArray[np.float64] | None) -> Mapping[str, Any]:
        """The seed places the furniture, and also the objects unless there is a `state`."""
        from robosuite.utils.errors import RandomizationError

        with _numpy_seeded(seed):
            for _ in range(PLACEMENT_ATTEMPTS):
                self._undo_episode()
                with suppress(RandomizationError):
                    self._env.env.reset()  # the wrapper's `reset` retries for ever after any error, even Ctrl-C
                    return self._env.set_init_state(self._env.get_sim_state() if state is None else state)
        raise SapwoodError(f"LIBERO found no room for the objects of {self.task.scene_file.stem}, with seed {seed}")

    def _undo_episode(self) -> None:
        """Restores what the package restores only by building the model again.

        Objects are placed in drawers and on stoves on the assumption that those are still at the origin. The gripper
        remembers its last command, and a stove's glow is a colour in the model.
        """
        model, inner = self._env.sim.model, self._env.env
        for fixture in inner.fixtures_dict.values():
            body = model.body_name2id(fixture.root_body)
            model.body_pos[body], model.body_quat[body] = 0, (1, 0, 0, 0)
        model.site_rgba[:] = self._site_colours
        gripper = inner.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)

    def step(self, action: NDArray[Any]) -> tuple[Mapping[str, Any], bool]:
        """The robot's sensors, and whether the task is done."""
        sensors, _, is_done, _ = self._env.step(action.astype(float))
        return sensors, bool(is_done)

    def frame(self, camera: str, size: int) -> NDArray[np.uint8]:
        """Turned by 180 degrees, as in the data sets that published policies were trained on."""
        self._make_current()
        return np.ascontiguousarray(self._env.sim.render(width=size, height=size, camera_name=camera)[::-1, ::-1])

    def close(self) -> None:
        self._make_current()
        self._env.close()

    def _make_current(self) -> None:
        """robosuite draws and frees in whichever OpenGL context is current, which may be another scene's."""
        if context := self._env.sim._render_context_offscreen:  # noqa: SLF001 (robosuite has no public name for it)
            context.gl_ctx.make_current()


@contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    """The package draws from NumPy's global generator, which other code in this process may use."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)
