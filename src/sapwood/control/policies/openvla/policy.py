"""`OpenVlaPolicy`: OpenVLA (Kim et al. 2024), which decodes an action's tokens one after another."""

import hashlib
import logging
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Generator, Tensor

from sapwood.control.envs.batched_env import Observations
from sapwood.control.envs.spaces import CAMERA_PREFIX, Spaces
from sapwood.control.notices import say_once
from sapwood.control.policies.action_tokens import ActionTokenPolicy
from sapwood.control.policies.base_policy import Evaluation, Prediction
from sapwood.control.policies.openvla.action_bins import ActionBins, Gripper
from sapwood.control.policies.openvla.checkpoint import Checkpoint
from sapwood.control.policies.openvla.export import write_merged
from sapwood.control.policies.openvla.frames import FramePipeline, Resize
from sapwood.control.policies.openvla.model import GIVEN, OpenVlaModel, span
from sapwood.control.policies.pretrained_policy import Exported, Footprint
from sapwood.core.errors import InputError
from sapwood.core.records import derive_seed
from sapwood.engine.model.device import choose_dtype
from sapwood.engine.model.fingerprint import fingerprint, first_values
from sapwood.engine.model.text_class import TextClass

BOS, SPACE = 1, 29871
"""In Llama 2's vocabulary. A lone space came before the action tokens in training."""
ENCODED_AT_ONCE = 64
TEXT_TOKENS = 48
"""An allowance for the prompt's text, when memory is planned."""


@dataclass(frozen=True)
class OpenVlaOptions:
    model: str
    variant: Literal["openvla", "oft", "oft_rlinf"]
    chunk: int
    instruction: str | None
    camera: str | None
    unnorm_key: str | None
    resize: Resize
    center_crop: bool
    gripper: Gripper
    temperature: float
    lora_rank: int
    dtype: str


class OpenVlaPolicy(ActionTokenPolicy):
    """An action's extra columns are its bins, which a binary gripper would lose, and then the critic's value."""

    lora_scale = 1.0
    mismatch = "policy.model, variant, chunk or unnorm_key, or other statistics"
    is_bidirectional = False
    model: OpenVlaModel

    def __init__(self, spaces: Spaces, options: OpenVlaOptions) -> None:
        super().__init__(spaces, options.model, options.instruction, options.chunk, options.lora_rank)
        self._options, self._camera = options, _choose_camera(spaces, options.camera)
        self._checkpoint = checkpoint = Checkpoint(options.model)
        self.tokens, self.bins = checkpoint.action_tokens, ActionBins(checkpoint, options.unnorm_key, options.gripper)
        if len(self.bins.table) != spaces.action_size:
            raise InputError(
                f"the actions of {self.bins.key} in {self.name} have {len(self.bins.table)} numbers, and the "
                f"environment takes {spaces.action_size}"
            )
        if checkpoint.has_oft_code not in (None, self.is_bidirectional):
            theirs = "OpenVLA-OFT's" if checkpoint.has_oft_code else "plain OpenVLA's"
            advice = f"policy.variant is {options.variant}. A model decoded in another way than it was trained fails."
            say_once(logging.WARNING, f"{self.name} was saved with {theirs} code, and {advice}")
        size, statistics = checkpoint.image_size, (checkpoint.means, checkpoint.stds)
        self.frames = FramePipeline(size, options.resize, options.center_crop, *statistics)

    @property
    def _model_key(self) -> Hashable:
        return super()._model_key, self._options.dtype

    def _dtype_on(self, device: torch.device) -> torch.dtype:
        """On a CPU the weights stay as they are stored: an export then needs no 30 GB copy in fp32."""
        if self._options.dtype == "auto" and device.type == "cpu" and not self._checkpoint.is_float32:
            return torch.bfloat16
        return choose_dtype(self._options.dtype, device)

    def _new_model(self, device: str, dtype: str, target_device: torch.device | None = None) -> OpenVlaModel:
        return OpenVlaModel(self._checkpoint, self.is_bidirectional, device, dtype, target_device)

    def _prepare(self, device: torch.device) -> None:
        starts = {name: first_values(x) for name, x in self.model.encoder.named_parameters()}
        self._fingerprint = self.model.fingerprint + fingerprint(starts, TextClass({}))

    def _meaning(self) -> int:
        return derive_seed(self._fingerprint, self._options.variant, self.chunk, self.bins.scale)

    def footprint(self) -> Footprint:
        encoder = self._checkpoint.empty_encoder()
        dtype = "float32" if self._options.dtype == "float32" else "bfloat16"
        return self._footprint(encoder.patches + TEXT_TOKENS, sum(x.numel() for x in encoder.parameters()), dtype)

    def _text(self, instruction: str) -> list[int]:
        prompt = f"In: What action should the robot take to {instruction.lower()}?\nOut:"
        return [*self.model.tokenizer.encode(prompt, add_special_tokens=False), SPACE]

    def _prompt(self, text: list[int], digest: bytes, patches: Tensor) -> list[int]:
        return [BOS, *span(digest, np.full(len(patches), GIVEN), patches), *text]

    @torch.no_grad()
    def _prompts(self, observations: Observations) -> list[list[int]]:
        """A repeated frame is encoded once, and the engine computes a repeated prompt once."""
        frames, instructions = observations[self._camera].cpu().numpy(), self._instructions(observations)
        digests = [hashlib.sha256(frame.tobytes()).digest() for frame in frames]
        rows = {digest: row for row, digest in enumerate(digests)}
        patches = dict(zip(rows, self._encoded(frames[list(rows.values())]), strict=True))
        texts, pairs = {x: self._text(x) for x in set(instructions)}, list(zip(instructions, digests, strict=True))
        prompts = {(words, digest): self._prompt(texts[words], digest, patches[digest]) for words, digest in {*pairs}}
        return [prompts[pair] for pair in pairs]

    def _encoded(self, frames: np.ndarray) -> Iterator[Tensor]:
        for first in range(0, len(frames), ENCODED_AT_ONCE):
            yield from self.model.encoder(
                self.frames.pixels(frames[first : first + ENCODED_AT_ONCE], self.model.device)
            )

    def predict_action_batch(
        self, observations: Observations, temperature: float = 1.0, generator: Generator | None = None
    ) -> Prediction:
        temperature *= self._options.temperature
        bins, logprobs, values = self._sample(self._prompts(observations), temperature, generator)
        columns = self.bins.actions(bins), bins.float(), values[:, None, None].expand(-1, self.chunk, 1)
        return Prediction(torch.cat(columns, 2), logprobs)

    def default_forward(self, observations: Observations, actions: Tensor) -> Evaluation:
        bins = actions[..., self.spaces.action_size : -1].long()
        return self._score(self._prompts(observations), bins, self._options.temperature)

    def imitate(self, observations: Observations, actions: Tensor, generator: Generator) -> Evaluation:
        """At temperature 1, as upstream fine-tunes."""
        return self._score(self._prompts(observations), self.bins.of(actions))

    def recorded_values(self, actions: Tensor) -> Tensor:
        return actions[:, 0, -1]

    def export(self, folder: Path) -> Exported:
        write_merged(self._checkpoint, self._weights(), folder)
        call = "AutoModelForVision2Seq.from_pretrained({folder}, trust_remote_code=True)"
        tool = "OpenVLA-OFT" if self.is_bidirectional else "OpenVLA"
        return Exported(
            f"{call}, in {tool}'s environment", f"from transformers import AutoModelForVision2Seq\n\nvla = {call}"
        )


def _choose_camera(spaces: Spaces, name: str | None) -> str:
    cameras = {camera.removeprefix(CAMERA_PREFIX): camera for camera in spaces.cameras}
    if name is not None and name.removeprefix(CAMERA_PREFIX) not in cameras:
        raise InputError(f"policy.camera is {name}, and the environment's cameras are {', '.join(cameras)}")
    camera = cameras[name.removeprefix(CAMERA_PREFIX)] if name else spaces.cameras[0]
    if spaces.observations[camera][2] != 3:
        raise InputError(f"OpenVLA needs RGB frames, and {camera} has the shape {list(spaces.observations[camera])}")
    if unused := [part for part in spaces.observations if part not in (camera, "instruction")]:
        say_once(logging.INFO, f"OpenVLA sees {camera} and the instruction. It doesn't use {' or '.join(unused)}.")
    return camera
