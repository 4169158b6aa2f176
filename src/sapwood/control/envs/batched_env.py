"""`BatchedEnv`: several simulators or robots, stepped together in chunks of actions. A collector sees only this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sapwood.control.envs.spaces import Spaces
from sapwood.control.envs.task_suite import TaskSuite
from sapwood.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

Observations = dict[str, "Tensor"]
"""`state` is float32 [rows, numbers], a camera uint8 [rows, height, width, channels], and `instruction` uint8 [rows,
bytes]. `Spaces` has their names."""


@dataclass(frozen=True)
class Steps:
    """The result of one action chunk. Each tensor is [rows]. Values for a row that took no step are meaningless."""

    observations: Observations
    """After each row's last step. Where an episode ended, this is its final observation, never the next one's first."""
    rewards: Tensor
    """Summed over the steps taken."""
    steps: Tensor
    terminated: Tensor
    """The episode reached a terminal state, so no further reward is possible."""
    truncated: Tensor
    """The episode hit a time limit. The critic bootstraps its remaining return."""
    success: Tensor | None = None
    """Success at any step of the chunk. None if the environment doesn't report success."""
    success_now: Tensor | None = None
    """Success at the chunk's last step."""


class BatchedEnv(ABC):
    """The parameters of a subclass's constructor are its options in a config. It starts nothing until `open`."""

    is_control = True
    is_repeatable = True
    """The same seed and actions give the same episode, so an unfinished one can be restored by replaying it."""
    has_own_timeout = False
    """Its calls time out by themselves, so they are never interrupted."""
    needs_camera = False
    """The policy can't do without a camera. This is set before `open`."""
    seeded_suite: TaskSuite | None = None
    """A benchmark's tasks and fixed start states. Evaluation then runs those in order."""

    spaces: Spaces
    count: int
    """The number of rows (parallel environments). `open` sets this and `spaces`."""

    @abstractmethod
    def open(self, count: int, renders: bool) -> None:
        """Starts at most `count` rows. If it starts fewer, episodes wait for a free row."""

    @abstractmethod
    def reset(self, seeds: Mapping[int, int]) -> Observations:
        """Starts an episode in each of these rows, leaves the others as they are, and returns every row's observation.

        A seed is below 2**31, and must determine the start state: that is how a group's episodes share one.
        """

    @abstractmethod
    def step(self, actions: Tensor, lengths: list[int]) -> Steps:
        """Each row executes its `actions` [rows, chunk, action size] in order, until `lengths[row]` or episode end.

        Actions may be out of bounds. A row of length 0 has no episode.
        """

    def render(self, row: int, size: int) -> NDArray[np.uint8]:
        """A frame [height, width, 3], with neither side over `size`."""
        raise InputError(f"{type(self).__name__} can't draw frames, so eval.gifs must be 0")

    def expert_actions(self) -> Tensor:
        """What a scripted expert would do now in each row, [rows, action size]. It may use privileged state."""
        raise InputError(f"{type(self).__name__} has no scripted expert. Give control.demonstrations a file.")

    def pause(self) -> None:  # noqa: B027 (optional)
        """Called after a batch has been collected. No step will come for a while."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Called when the run ends, however it ends, and even if `open` failed."""


class TensorEnv(BatchedEnv):
    """A simulator that steps all rows at once. It can't pause a row, so steps after an episode's end are ignored."""

    is_repeatable = False

    @abstractmethod
    def advance(self, actions: Tensor) -> Steps:
        """One step of every row, with `actions` [rows, action size] within their bounds. `steps` is all ones.

        A simulator that resets a row by itself must give the final observation here, and restart the row in `reset`.
        """

    def step(self, actions: Tensor, lengths: list[int]) -> Steps:
        import torch

        actions = actions.clamp(actions.new_tensor(self.spaces.low), actions.new_tensor(self.spaces.high))
        first = self.advance(actions[:, 0])
        seen = {name: part.clone() for name, part in first.observations.items()}  # it may reuse its buffers
        rewards, steps = first.rewards.clone(), first.steps.clone()
        terminated, truncated = first.terminated.bool().clone(), first.truncated.bool().clone()
        success = now = None if first.success is None else first.success.bool().clone()
        limits = torch.tensor(lengths, device=rewards.device)
        for index in range(1, max(lengths)):
            live = (limits > index) & ~terminated & ~truncated
            later = self.advance(actions[:, index])
            for name, part in seen.items():
                seen[name] = later.observations[name].where(live.view(-1, *[1] * (part.ndim - 1)), part)
            rewards, steps = rewards + later.rewards.where(live, 0), steps + live
            terminated = terminated | live & later.terminated.bool()
            truncated = truncated | live & later.truncated.bool()
            if later.success is not None and success is not None and now is not None:
                now = later.success.bool().where(live, now)
                success = success | now
        return Steps(seen, rewards, steps, terminated, truncated, success, now)
