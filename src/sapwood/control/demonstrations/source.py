"""`Demonstrations`: a run's episodes to clone, which become trajectories only when a step asks for them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import torch

from sapwood.config.control import ControlConfig
from sapwood.control.demonstrations.columns import ACTION
from sapwood.control.demonstrations.npz import read_npz
from sapwood.control.envs.batched_env import Observations
from sapwood.control.envs.driver import Arrays
from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.base_policy import Prediction
from sapwood.control.policies.distributions import ActionScaler
from sapwood.control.rollout.rollout_runner import RolloutRunner, start_seed
from sapwood.core.errors import InputError
from sapwood.core.records import Episode, Score, Trajectory, derive_seed
from sapwood.system.extras import require_extra
from sapwood.system.progress import note_progress

MAX_KEPT_BYTES = 2**30
"""A data set that decodes to less stays in memory. A larger one is read again by each step."""


class StoredEpisodes(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, place: int, /) -> Arrays:
        """Each part of the observation, and `action`, with a row for each step."""


class Demonstrations:
    """The stored episodes, and after them the scripted expert's."""

    def __init__(
        self, stored: StoredEpisodes, scripted: Sequence[Arrays], spaces: Spaces, chunk: int, device: torch.device
    ) -> None:
        self._stored, self._scripted, self._spaces, self._chunk, self._device = stored, scripted, spaces, chunk, device

    def __len__(self) -> int:
        return len(self._stored) + len(self._scripted)

    def episodes(self, numbers: Sequence[int]) -> list[Episode]:
        count = len(self._stored)
        stored = iter(_read(self._stored, [number for number in numbers if number < count]))
        return [self._episode(n, next(stored) if n < count else self._scripted[n - count]) for n in numbers]

    def _episode(self, number: int, arrays: Arrays) -> Episode:
        """Every step begins a chunk, so the policy learns to take over at any point. Actions are clipped."""
        spaces, device = self._spaces, self._device
        seen = {name: torch.from_numpy(arrays[name]).to(device) for name in spaces.observations}
        actions = torch.from_numpy(arrays[ACTION])
        actions = actions.clamp(actions.new_tensor(spaces.low), actions.new_tensor(spaces.high)).to(device)
        steps = len(actions)
        places = torch.arange(steps, device=device)[:, None] + torch.arange(self._chunk, device=device)
        chunks, taken = actions[places.clamp(max=steps - 1)], places < steps
        trajectory = Trajectory(seen, chunks, taken, actions.new_zeros(steps), (0.0,) * steps)
        return Episode(number, Score(0.0), is_reported=False, trajectory=trajectory)


def _read(stored: StoredEpisodes, places: Sequence[int]) -> list[Arrays]:
    if isinstance(stored, list):
        return [stored[place] for place in places]
    episodes = []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Arrow, Pillow and FFmpeg release the GIL
        for episode in pool.map(stored.__getitem__, places):
            episodes.append(episode)
            note_progress()
    return episodes


def stored_episodes(config: ControlConfig, spaces: Spaces) -> StoredEpisodes:
    if not (path := config.demonstrations):
        return []
    if not path.is_dir():
        return read_npz(path, spaces, config.demonstration_columns)
    require_extra("pyarrow", "demonstrations")
    from sapwood.control.demonstrations.lerobot import LeRobotEpisodes

    episodes = LeRobotEpisodes(path, spaces, config.demonstration_columns)
    return _read(episodes, range(len(episodes))) if episodes.decoded_bytes < MAX_KEPT_BYTES else episodes


async def scripted_episodes(runner: RolloutRunner, config: ControlConfig, seed: int) -> list[Arrays]:
    """Noise on executed actions, and not on the labels, teaches the policy to recover (Laskey et al. 2017, "DART")."""
    env = runner.env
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
    shown = ({**t.observations, ACTION: t.actions[:, 0, env.spaces.action_size :]} for t in trajectories if t)
    return [{name: part.cpu().numpy() for name, part in episode.items()} for episode in shown]
