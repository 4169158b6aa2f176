"""`TensorEnv`: for a simulator that is batched itself and speaks torch. Its tensors stay on their device."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from sapwood.control.envs.batched_env import BatchedEnv, Steps

if TYPE_CHECKING:
    from torch import Tensor


class TensorEnv(BatchedEnv):
    """Such a simulator can't hold one row still. So a row runs on after its end, and nothing of that is counted."""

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
            terminated, truncated = (
                terminated | live & later.terminated.bool(),
                truncated | live & later.truncated.bool(),
            )
            if later.success is not None and success is not None and now is not None:
                now = later.success.bool().where(live, now)
                success = success | now
        return Steps(seen, rewards, steps, terminated, truncated, success, now)
