"""Flow-SDE (Liu et al. 2025, "Flow-GRPO"; Chen et al. 2025, "πRL"): a denoising step that has a log-prob."""

import torch
from torch import Tensor, nn

from sapwood.control.policies.distributions import HALF_LOG_TAU


class FlowSde(nn.Module):
    """Time runs from noise at 1 to actions at 0. Points are [rows, horizon, size], and `steps` [rows] number them."""

    times: Tensor
    deviations: Tensor

    def __init__(self, steps: int, noise_level: float) -> None:
        super().__init__()
        self.steps = steps
        times = 1 - torch.arange(steps, dtype=torch.float64) / steps
        elapsed = (1 - times).clamp(min=1 / steps)  # at time 1 the next time stands in, or the noise would be infinite
        self.register_buffer("times", times.float(), persistent=False)
        self.register_buffer("deviations", noise_level * (times / elapsed / steps).sqrt().float(), persistent=False)

    def euler_step(self, points: Tensor, velocity: Tensor) -> Tensor:
        return points - velocity / self.steps

    def noisy_step(self, points: Tensor, velocity: Tensor, steps: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor]:
        """The next point's mean and deviation. The mean drifts along the score, which keeps the flow's marginals."""
        time, deviation = self.times[steps, None, None], scale * self.deviations[steps, None, None]
        drift = deviation**2 / (2 * time) * (points + (1 - time) * velocity)
        return self.euler_step(points, velocity) - drift, deviation


def gaussian_logprobs(points: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """[rows, actions]. It scores as many actions and numbers as `points` has."""
    errors = (points - mean[:, : points.shape[1], : points.shape[2]]) / deviation
    return (-(errors**2) / 2 - deviation.log() - HALF_LOG_TAU).sum(2)
