"""Writes a trained policy as a `torch.export` program, which needs only torch, or else as a PEFT adapter."""

from pathlib import Path

import torch
from torch import Tensor, nn

from sapwood.config.choice import PolicyChoice
from sapwood.control import policy_files
from sapwood.control.policies.base_policy import BasePolicy, new_policy
from sapwood.control.policies.token_policy import TokenPolicy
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
        observations = dict(zip(sorted(spaces.observations, reverse=True), parts, strict=True))
        actions = self.policy.predict_action_batch(observations, temperature=0)[0]
        actions = actions[..., : spaces.action_size].clamp(self.low, self.high)
        actions = actions.long() if spaces.is_discrete else actions
        actions = actions[..., 0] if spaces.is_scalar else actions
        return actions[:, 0] if self.policy.chunk == 1 else actions


def export_policy(choice: PolicyChoice, checkpoint: Path, folder: Path) -> str | None:
    """Returns the name of the base model, if it wrote an adapter."""
    spaces = policy_files.read_spaces(checkpoint)
    policy = new_policy(choice, spaces).requires_grad_(False)
    policy_files.load_policy(policy, checkpoint)
    policy_files.write_spaces(spaces, folder)
    if isinstance(policy, TokenPolicy):
        policy.write(folder)
        return choice.options["model"]
    examples = tuple(
        torch.zeros(2, *shape, dtype=torch.uint8 if name == "image" else torch.float32)
        for name, shape in sorted(spaces.observations.items(), reverse=True)  # state, then image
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
