"""Demonstrations for behaviour cloning: from a file, or from the environment's scripted expert."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.config.control import ControlConfig
from sapwood.control.envs.batched_env import BatchedEnv, Observations
from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.base_policy import Prediction
from sapwood.control.policies.distributions import ActionScaler
from sapwood.control.rollout.rollout_runner import RolloutRunner, start_seed
from sapwood.core.errors import InputError
from sapwood.core.records import Episode, Score, Trajectory, derive_seed

Demonstration = tuple[Observations, Tensor]
"""An observation and an action [steps, action size] for every step."""


async def scripted(runner: RolloutRunner, env: BatchedEnv, config: ControlConfig, seed: int) -> list[Demonstration]:
    """Noise on executed actions, and not on the labels, teaches the policy to recover (Laskey et al. 2017, "DART")."""
    generator, units = torch.Generator().manual_seed(derive_seed(seed, "expert noise")), ActionScaler(env.spaces)
    if config.expert_noise and env.spaces.is_discrete:
        raise InputError("control.expert_noise needs continuous actions")

    def decide(observations: Observations) -> Prediction:
        executed = label = env.expert_actions().cpu()
        if config.expert_noise:
            within = label.clamp(units.centre - units.radius, units.centre + units.radius)  # else clipping drops noise
            executed = within + config.expert_noise * units.radius * torch.randn(label.shape, generator=generator)
        return Prediction(torch.cat([executed, label], dim=1)[:, None], torch.zeros(env.count, 1))

    starts = ((number, start_seed(False, seed, "demonstration", number)) for number in range(config.expert_episodes))
    trajectories = (episode.trajectory for episode in await runner.run(decide, starts, training=True))
    return [(dict(t.observations), t.actions[:, 0, env.spaces.action_size :]) for t in trajectories if t]


def read_demonstrations(path: Path, spaces: Spaces) -> list[Demonstration]:
    """An `.npz` file with a row for each step. A new value in `episode` starts a new episode."""
    arrays = _read_arrays(path)
    if "observations" in arrays and len(spaces.observations) == 1:
        arrays.setdefault(next(iter(spaces.observations)), arrays["observations"])
    shapes = {"episode": (), "actions": (spaces.action_size,), **spaces.observations}
    if missing := [name for name in shapes if name not in arrays]:
        raise InputError(f"{path} has no array {missing[0]}. It needs {list(shapes)}, and has {list(arrays)}.")
    steps = arrays["episode"].size
    if not steps:
        raise InputError(f"{path} holds no steps")
    if arrays["actions"].shape == (steps,):
        arrays["actions"] = arrays["actions"][:, None]
    for name, shape in shapes.items():
        found = arrays[name]
        if found.shape != (steps, *shape):
            raise InputError(f"{path}: {name} must have the shape {(steps, *shape)}, not {found.shape}")
        if name == "image" and found.dtype != np.uint8:
            raise InputError(f"{path}: image must be uint8, not {found.dtype}")
        if name != "episode" and (found.dtype.kind not in "biuf" or not np.isfinite(found).all()):
            raise InputError(f"{path}: {name} must hold only finite numbers")
    actions = arrays["actions"].astype(np.float32)
    if spaces.is_discrete and (actions != actions.round().clip(spaces.low, spaces.high)).any():
        raise InputError(f"{path}: actions must be whole numbers from {spaces.low} to {spaces.high}")
    seen = {name: arrays[name].astype(np.uint8 if name == "image" else np.float32) for name in spaces.observations}
    firsts = np.flatnonzero(arrays["episode"][1:] != arrays["episode"][:-1]) + 1
    return [
        ({name: torch.from_numpy(part[rows]) for name, part in seen.items()}, torch.from_numpy(actions[rows]))
        for rows in np.split(np.arange(steps), firsts)
    ]


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            return {name: np.asarray(file[name]) for name in file.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"can't read {path} as an .npz file of plain arrays: {error}") from None


def as_episode(number: int, demo: Demonstration, spaces: Spaces, chunk: int, device: torch.device) -> Episode:
    """Every step begins a chunk, so the policy learns to take over at any point. Actions are clipped."""
    observations, actions = demo
    actions = actions.clamp(actions.new_tensor(spaces.low), actions.new_tensor(spaces.high)).to(device)
    places = torch.arange(len(actions), device=device)[:, None] + torch.arange(chunk, device=device)
    seen, steps = {name: part.to(device) for name, part in observations.items()}, len(actions)
    chunks, taken = actions[places.clamp(max=steps - 1)], places < steps
    trajectory = Trajectory(seen, chunks, taken, actions.new_zeros(steps), (0.0,) * steps)
    return Episode(number, Score(0.0), is_reported=False, trajectory=trajectory)
