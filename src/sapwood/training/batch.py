"""Collects a step's batch, and masks the episodes that are not to be trained on."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from sapwood.algorithms.advantages import is_constant
from sapwood.config.sections import LoopConfig
from sapwood.core.protocols import Collector
from sapwood.core.records import Group

Snapshot = TypeVar("Snapshot")


async def collect_batch(config: LoopConfig, collector: Collector[Snapshot], policy: Snapshot, step: int) -> list[Group]:
    """With `max_refills`, the dynamic sampling of Yu et al. 2025, "DAPO": constant groups make way for new ones.

    Every group that was played is returned, so that the logged reward isn't that of the kept ones alone.
    """
    groups: list[Group] = []
    wanted, is_surplus = config.batch_size, False
    for draw in range(config.max_refills + 1):
        for played in await collector.collect(policy, step, draw):
            group = tuple(replace(e, masked=config.mask_cut_off and e.cut_off) for e in played)
            rewards = np.array([episode.score.reward for episode in group if episode.is_trained], float)
            is_counted = group[0].role is None  # a further player's group follows the first's, and takes no place
            is_surplus = not wanted if is_counted else is_surplus
            if config.max_refills and (is_constant(rewards) or is_surplus):
                group = tuple(replace(episode, masked=True) for episode in group)
            else:
                wanted -= is_counted
            groups.append(group)
        if not wanted:
            break
    return groups
