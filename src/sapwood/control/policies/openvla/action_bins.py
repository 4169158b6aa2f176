"""`ActionBins`: OpenVLA's bins, scaled by a data set's statistics, as a robot's actions and back."""

import logging
from itertools import product
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.control.notices import say_once
from sapwood.control.policies.openvla.checkpoint import Checkpoint
from sapwood.core.errors import InputError, suggest

Gripper = Literal["continuous", "binary", "binary_negated"]
STATISTICS = "dataset_statistics.json"


class ActionBins(nn.Module):
    """Edges are spaced evenly from -1 to 1. A token means the interval above its edge, or the last one below it."""

    table: Tensor
    """[action size, bins]: the action that each bin stands for."""

    def __init__(self, checkpoint: Checkpoint, key: str | None, gripper: Gripper) -> None:
        super().__init__()
        self.key, statistics = _choose_statistics(checkpoint, key)
        self._gripper, self._edges = gripper, np.linspace(-1, 1, len(checkpoint.action_tokens))
        try:
            action = statistics["action"]
            self._low, self._high = np.array([action["q01"], action["q99"]], float)
            self._is_scaled = np.broadcast_to(np.array(action.get("mask", True), bool), len(self._low))
            self._is_constant = np.broadcast_to(np.equal(action.get("min", 0), action.get("max", 1)), len(self._low))
            np.asarray_chkfinite([self._low, self._high])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"the statistics {self.key} of {checkpoint.name} need an `action` with a finite q01 and q99 for each "
                f"dimension: {error!r}"
            ) from None
        centres = (self._edges[:-1] + self._edges[1:]) / 2
        units = np.r_[centres, centres[-1]][:, None]
        table = np.where(self._is_scaled, (units + 1) / 2 * (self._high - self._low) + self._low, units).T
        if gripper != "continuous":  # a data set's gripper runs from 0, closed, to 1, open
            table[-1] = np.sign(2 * table[-1] - 1) * (-1 if gripper == "binary_negated" else 1)
        elif self.key.startswith("libero"):
            advice = "LIBERO's simulator needs policy.gripper=binary_negated, or the gripper closes when it should open"
            say_once(logging.WARNING, f"The gripper of {self.key} runs from 0, closed, to 1, open. {advice}.")
        self.register_buffer("table", torch.tensor(table, dtype=torch.float32), persistent=False)

    @property
    def scale(self) -> str:
        """The statistics that give the bins their meaning, as text to hash."""
        return str([x.tolist() for x in (self._low, self._high, self._is_scaled)])

    def actions(self, bins: Tensor) -> Tensor:
        """bins [..., action size]"""
        return self.table[torch.arange(len(self.table), device=bins.device), bins]

    def of(self, actions: Tensor) -> Tensor:
        """The bins that upstream's fine-tuning would give demonstrated actions [..., action size], on the CPU."""
        given = actions.cpu().numpy().astype(float)
        if self._gripper != "continuous":
            grip = given[..., -1].clip(0, 1)
            given[..., -1] = 1 - grip if self._gripper == "binary_negated" else grip
        units = np.where(self._is_scaled, 2 * (given - self._low) / (self._high - self._low + 1e-8) - 1, given)
        return torch.from_numpy(np.digitize(np.where(self._is_constant, 0, units).clip(-1, 1), self._edges) - 1)


def _choose_statistics(checkpoint: Checkpoint, key: str | None) -> tuple[str, Any]:
    """A fine-tuned model's own are in a file. Its config still has those of the data sets that it was pretrained on."""
    own = checkpoint.files.json(STATISTICS) if STATISTICS in checkpoint.files.names else checkpoint.norm_stats
    if not (known := checkpoint.norm_stats | own):
        raise InputError(f"{checkpoint.name} has no statistics to scale actions by, in {STATISTICS} or config.json")
    if key is None:
        if len(own) != 1:
            raise InputError(f"set policy.unnorm_key to one of the data sets of {checkpoint.name}: {', '.join(known)}")
        (key,) = own
    for among, name in product((own, known), (key, f"{key}_no_noops")):
        if name in among:
            return name, among[name]
    raise InputError(f"policy.unnorm_key is {key}, and {checkpoint.name} has no such statistics. {suggest(key, known)}")
