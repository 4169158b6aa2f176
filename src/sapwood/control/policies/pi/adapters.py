"""LoRA for a network's linear layers, kept outside them so that FSDP finds one dtype in each layer."""

import math

import torch
from torch import Tensor, nn


class LoraAdapter(nn.Module):
    """Its scale is 1, as in openpi."""

    def __init__(self, target: str, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.target = f"{target}.weight"
        bound = 1 / math.sqrt(linear.in_features)
        self.down = nn.Parameter(torch.empty(rank, linear.in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(linear.out_features, rank))
        linear.register_forward_hook(self._add)

    def _add(self, linear: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        down, up, given = (tensor.to(output.dtype) for tensor in (self.down, self.up, inputs[0]))
        return output + given @ down.T @ up.T

    def delta(self) -> Tensor:
        return self.up @ self.down


def adapt(network: nn.Module, stacks: list[str], rank: int) -> nn.ModuleDict:
    """An adapter on each attention and MLP projection under the modules named in `stacks`."""
    adapters = nn.ModuleDict()
    for stack in stacks:
        for name, module in network.get_submodule(stack).named_modules(prefix=stack):
            if isinstance(module, nn.Linear) and name.endswith("_proj"):
                adapters[name.replace(".", "/")] = LoraAdapter(name, module, rank)
    return adapters
