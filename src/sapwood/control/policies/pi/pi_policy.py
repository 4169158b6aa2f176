"""`PiPolicy`: π0 or π0.5, with a critic. RL makes one denoising step noisy, and cloning uses flow matching."""

import logging
import math
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Generator, Tensor, nn

from sapwood.control.envs.batched_env import Observations
from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.base_policy import Evaluation, Prediction
from sapwood.control.policies.distributions import HALF_LOG_TAU
from sapwood.control.policies.pi.action_units import ActionUnits
from sapwood.control.policies.pi.adapters import adapt
from sapwood.control.policies.pi.cameras import match_cameras
from sapwood.control.policies.pi.flow_sde import FlowSde, gaussian_logprobs
from sapwood.control.policies.pi.lerobot_config import WEIGHTS, Kind, find_folder, read_config
from sapwood.control.policies.pi.lerobot_export import write_config, write_processors, write_weights
from sapwood.control.policies.pi.network import PiNetwork, Prefix
from sapwood.control.policies.pi.processors import read_processors
from sapwood.control.policies.pi.prompts import PromptEncoder, padding_of_state
from sapwood.control.policies.pi.row_memory import row_bytes
from sapwood.control.policies.pi.weight_file import EMBEDDING, WeightFile, empty_model
from sapwood.control.policies.pretrained_policy import Exported, Footprint, PretrainedPolicy
from sapwood.control.sharding import shard_layers
from sapwood.core.errors import InputError
from sapwood.core.records import derive_seed
from sapwood.engine.model.device import choose_dtype
from sapwood.engine.parallel.process_group import ProcessGroup

log = logging.getLogger(__name__)

Training = Literal["frozen", "lora", "full"]
LORA_RANK = 32
MAX_CRITIC_STATE = 10.0
"""A number that never varied in the data set is divided by almost zero."""
_PADDED = "It was trained with policy.pad_state. Today's LeRobot doesn't pad π0.5's state, so its actions will differ."


@dataclass(frozen=True)
class PiOptions:
    """See docs/guides/pi0.md."""

    model: str
    tokenizer: str | None
    statistics: Path | None
    instruction: str | None
    cameras: dict[str, str | None] | None
    chunk: int | None
    horizon: int | None
    steps: int | None
    noise_level: float
    vlm: Training
    expert: Training
    lora_rank: int | None
    dtype: str
    pad_state: bool | None


class PiPolicy(PretrainedPolicy):
    """After each action come extra columns: the noisy step's start, its end, its number, and the critic's value."""

    meaning: Tensor
    mismatch = "policy.model, statistics, cameras or pad_state"

    def __init__(self, spaces: Spaces, kind: Kind, options: PiOptions) -> None:
        folder = find_folder(options.model)
        config = read_config(folder, kind)
        horizon = options.horizon or config.chunk_size
        super().__init__(spaces, options.chunk or min(config.n_action_steps, horizon))
        if self.chunk > horizon:
            raise InputError(f"policy.chunk is {self.chunk}, and the model gives {horizon} actions: policy.horizon")
        self._folder, self._config, self._options, self._horizon = folder, config, options, horizon
        self._processors = processors = read_processors(folder, kind, options.statistics)
        self.units = ActionUnits(spaces, config, processors)
        self._cameras = match_cameras(spaces, config.cameras, processors.rename_map, options.cameras)
        self._weights = weights = WeightFile(folder / WEIGHTS)
        self.network = PiNetwork(empty_model(config, weights.shapes, weights.path), config, bool(self._cameras))
        vocabulary, width = weights.shapes[weights.names[EMBEDDING]]
        padding = padding_of_state(config, spaces.observations["state"][0], options.pad_state)
        self._prompts = PromptEncoder(
            config, processors, options.tokenizer, vocabulary, list(self._cameras), options.instruction, padding
        )
        self.network.requires_grad_(options.expert != "frozen")
        self.network.model.dit.requires_grad_(options.expert == "full")
        self.network.model.vlm.requires_grad_(options.vlm == "full")
        stacks = {"model.vlm.language_model": options.vlm, "model.dit": options.expert}
        adapted = [name for name, how in stacks.items() if how == "lora"]
        self.lora = adapt(self.network, adapted, options.lora_rank or LORA_RANK)
        self.value_head = _critic(width, spaces.observations["state"][0])
        self.sde = FlowSde(options.steps or config.num_inference_steps, options.noise_level)
        self.register_buffer("meaning", torch.tensor(0))

    def load(self, device: torch.device, shards: ProcessGroup | None = None) -> None:
        dtype = choose_dtype(self._options.dtype, device)
        self.float_bits = 8 * dtype.itemsize
        self._hash_base()
        self.network.load(self._weights, device, dtype)
        self.to(device)
        if shards is not None:
            shard_layers(self.network, shards, device)

    def load_for_export(self) -> None:
        """Frozen weights go from file to file, so they aren't read."""
        self._hash_base()
        self.network.read_parameters(self._weights, torch.device("cpu"), frozen_dtype=None)

    def _hash_base(self) -> None:
        scales = [buffer.tolist() for buffer in self.units.buffers()]
        padding = [self._prompts.state_padding] if self._prompts.state_padding else []
        self.meaning.fill_(derive_seed(self._weights.fingerprint(), repr(scales), repr(self._cameras), *padding))

    def footprint(self) -> Footprint:
        options, itemsize = self._options, 4 if self._options.dtype == "float32" else 2
        trained = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
        frozen = sum(parameter.numel() for parameter in self.parameters()) - trained
        frames = [self.spaces.observations[camera] for camera in self._cameras]
        lengths = self._processors.max_tokens, self._horizon + 1
        sampling, training = row_bytes(self.network.model.config, frames, *lengths, options.vlm, itemsize)
        return Footprint(frozen * itemsize, trained, sampling, training)

    def _encode(self, observations: Observations) -> tuple[Prefix, Tensor]:
        """The prefix, and the critic's input."""
        state = self.units.state(observations["state"])
        prefix = self.network.encode(self._prompts(observations, state), state, self._horizon)
        return prefix, torch.cat([prefix.summary, state.clamp(-MAX_CRITIC_STATE, MAX_CRITIC_STATE)], dim=1)

    @torch.no_grad()
    def predict_action_batch(
        self, observations: Observations, temperature: float = 1.0, generator: Generator | None = None
    ) -> Prediction:
        prefix, features = self._encode(observations)
        rows, device, sde, size = len(features), features.device, self.sde, self.spaces.action_size
        points = torch.randn(rows, self._horizon, self._config.max_action_dim, generator=generator, device=device)
        noisy = torch.randint(sde.steps, (rows,), generator=generator, device=device)
        noise = torch.randn(points.shape, generator=generator, device=device)
        start = end = noisy_mean = points
        for step in range(sde.steps):
            velocity = self.network.velocity(prefix, points, sde.times, torch.full_like(noisy, step))
            mean, deviation = sde.noisy_step(points, velocity, noisy, temperature)
            is_noisy = (noisy == step)[:, None, None]
            start, noisy_mean = points.where(is_noisy, start), mean.where(is_noisy, noisy_mean)
            points = torch.where(is_noisy, mean + deviation * noise, sde.euler_step(points, velocity))
            end = points.where(is_noisy, end)
        end = end[:, : self.chunk, :size]
        logprobs = gaussian_logprobs(end, noisy_mean, deviation) if temperature else end.new_zeros(end.shape[:2])
        actions = self.units.to_environment(points[:, : self.chunk, :size], observations["state"])
        record = torch.cat([start.flatten(1), noisy[:, None], self.value_head(features)], dim=1)
        record = nn.functional.pad(record, (-record.shape[1] % self.chunk, 0)).view(rows, self.chunk, -1)
        return Prediction(torch.cat([actions, end, record], dim=2), logprobs)

    def _record(self, actions: Tensor) -> Tensor:
        return actions[..., 2 * self.spaces.action_size :].flatten(1)

    def recorded_values(self, actions: Tensor) -> Tensor:
        return self._record(actions)[:, -1]

    def default_forward(self, observations: Observations, actions: Tensor) -> Evaluation:
        prefix, features = self._encode(observations)
        record, size, shape = self._record(actions), self.spaces.action_size, self._latent_shape
        start, noisy = record[:, -2 - math.prod(shape) : -2].reshape(-1, *shape).contiguous(), record[:, -2].long()
        velocity = self.network.velocity(prefix, start, self.sde.times, noisy)
        mean, deviation = self.sde.noisy_step(start, velocity, noisy)
        logprobs = gaussian_logprobs(actions[..., size : 2 * size], mean, deviation)
        return Evaluation(logprobs, self._entropy(deviation[:, 0]).expand_as(logprobs), self.value_head(features)[:, 0])

    @property
    def _latent_shape(self) -> tuple[int, int]:
        return self._horizon, self._config.max_action_dim

    def _entropy(self, deviation: Tensor) -> Tensor:
        return self.spaces.action_size * (deviation.log() + HALF_LOG_TAU + 0.5)

    def imitate(self, observations: Observations, actions: Tensor, generator: Generator) -> Evaluation:
        """Minus the flow-matching loss, at times drawn as the checkpoint's config says."""
        if self.chunk != self._horizon:
            raise InputError(
                f"cloning needs a demonstrated action for each of the {self._horizon} that the model denoises "
                f"together, and policy.chunk is {self.chunk}. Set policy.chunk and policy.horizon to one number."
            )
        config, device, size = self._config, actions.device, self.spaces.action_size
        target = nn.functional.pad(
            self.units.to_model(actions, observations["state"]), (0, config.max_action_dim - size)
        )
        noise = torch.randn(target.shape, generator=generator, device=device)
        seed = int(torch.randint(2**62, (), generator=generator, device=device))  # torch's Beta takes no generator
        draws = np.random.default_rng(seed).beta(
            config.time_sampling_beta_alpha, config.time_sampling_beta_beta, len(noise)
        )
        times = noise.new_tensor(draws * config.time_sampling_scale + config.time_sampling_offset)
        velocity = self.network.velocity(self._encode(observations)[0], target.lerp(noise, times[:, None, None]), times)
        losses = ((velocity - (noise - target))[..., :size] ** 2).sum(2)
        return Evaluation(-losses, self._entropy(self.sde.deviations).mean().expand_as(losses))

    def export(self, folder: Path) -> Exported:
        folder.mkdir(parents=True, exist_ok=True)
        write_weights(self._weights, self.network, self.lora, folder)
        write_config(self._folder, folder, self.spaces, self.chunk, self._horizon, self.sde.steps)
        write_processors(self._folder, folder, self._processors, self._prompts.tokenizer)
        module, name = f"lerobot.policies.{self._config.type}", f"{self._config.type.upper()}Policy"
        notes = [f"{slot!r} takes the frames of {camera!r}" for camera, slot in self._cameras.items()]
        if self._prompts.state_padding:
            log.warning(_PADDED)
            notes.append(_PADDED)
        return Exported(
            f"{module}.{name}.from_pretrained({{folder}})",
            f"from lerobot.policies import make_pre_post_processors\nfrom {module} import {name}\n\n"
            f"policy = {name}.from_pretrained({{folder}})\n"
            "preprocess, postprocess = make_pre_post_processors(policy.config, {folder})"
            + "".join(f"\n# {note}" for note in notes),
        )


def _critic(width: int, state_size: int) -> nn.Module:
    """At the published width its layers are RLinf's: 1024, 512 and 256. It starts at zero."""
    sizes = [width + state_size, *(max(width // divisor, 128) for divisor in (2, 4, 8))]
    output = nn.Linear(sizes[-1], 1)
    for parameter in output.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(*(layer for shape in pairwise(sizes) for layer in (nn.Linear(*shape), nn.ReLU())), output)
