"""The lowest and highest value that a reward can take, from its traits."""

from sapwood.config.choice import RewardChoice
from sapwood.core.traits import Bounds
from sapwood.rewards.weighted import parts_of


def bounds_of(reward: RewardChoice) -> Bounds | None:
    """None if the reward, or any part of a weighted one, declares none."""
    if not (parts := parts_of(reward)):
        return reward.traits.bounds
    ranges = [sorted(part.weight * end for end in bounds_of(part) or ()) for part in parts]
    return (sum(low for low, _ in ranges), sum(high for _, high in ranges)) if all(ranges) else None
