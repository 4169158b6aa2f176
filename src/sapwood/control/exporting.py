"""Writes a trained policy as a `torch.export` program, or a pretrained one in the format that it came in."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.config.choice import PolicyChoice
from sapwood.control import policy_files
from sapwood.control.envs.spaces import Spaces, dtype_of
from sapwood.control.policies.base_policy import BasePolicy, new_policy
from sapwood.control.policies.pretrained_policy import Exported, PretrainedPolicy
from sapwood.core.errors import InputError


class _Deployed(nn.Module):
    """Wraps a policy to return its likeliest actions, clipped and in the shape that the environment takes."""

    low: Tensor
    high: Tensor

    def __init__(self, policy: BasePolicy) -> None:
        super().__init__()
        self.policy = policy
        self.register_buffer("low", torch.tensor(policy.spaces.low))
        self.register_buffer("high", torch.tensor(policy.spaces.high))

    def forward(self, *parts: Tensor) -> Tensor:
        spaces = self.policy.spaces
        observations = dict(zip(_inputs(spaces), parts, strict=True))
        actions = self.policy.predict_action_batch(observations, temperature=0)[0]
        actions = actions[..., : spaces.action_size].clamp(self.low, self.high)
        actions = actions.long() if spaces.is_discrete else actions
        actions = actions[..., 0] if spaces.is_scalar else actions
        return actions[:, 0] if self.policy.chunk == 1 else actions


def _inputs(spaces: Spaces) -> list[str]:
    """The order of an exported program's arguments."""
    return [name for name in ("state", *sorted(spaces.cameras), "instruction") if name in spaces.observations]


def export_policy(choice: PolicyChoice, checkpoint: Path, folder: Path) -> Exported | None:
    """Returns None if it wrote a `torch.export` program."""
    spaces = policy_files.read_spaces(checkpoint)
    if isinstance(policy := new_policy(choice, spaces), PretrainedPolicy):
        policy.load_for_export()
    policy_files.load_policy(policy, checkpoint)
    policy_files.write_spaces(spaces, folder)
    if isinstance(policy, PretrainedPolicy):
        with torch.no_grad():
            return policy.export(folder)
    policy.requires_grad_(False)
    examples = tuple(
        torch.from_numpy(np.zeros((2, *spaces.observations[name]), dtype_of(name))) for name in _inputs(spaces)
    )
    any_batch = tuple({0: torch.export.Dim.DYNAMIC} for _ in examples)
    try:
        program = torch.export.export(_Deployed(policy), examples, dynamic_shapes=(any_batch,))
    except Exception as error:  # the policy's own code may fail in any way
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"torch.export can't trace {choice.name}: {reason}. Its weights are in {checkpoint}."
        ) from error
    torch.export.save(program, folder / "policy.pt2")
    return None
