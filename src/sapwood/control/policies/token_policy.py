"""`TokenPolicy`: a vision-language model that writes actions as tokens, as in Kim et al. 2024, "OpenVLA".

The prompt is the instruction, the images and any state. The reply has a token for each dimension of each action.
"""

import json
import string
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Generator, Tensor

from sapwood.chat.template import ChatTemplate
from sapwood.control.envs.batched_env import Observations
from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.action_tokens import ActionTokenPolicy
from sapwood.control.policies.base_policy import Evaluation, Prediction
from sapwood.control.policies.distributions import ActionScaler
from sapwood.control.policies.features import RunningMoments
from sapwood.control.policies.pretrained_policy import Exported, Footprint
from sapwood.core.errors import InputError
from sapwood.core.images import PLACE, Image
from sapwood.core.records import derive_seed
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.vision.image_tokenizer import ImageTokenizer
from sapwood.engine.model.vision.processor import load_image_processor
from sapwood.engine.model.vocabulary import Vocabulary, load_vocabulary
from sapwood.engine.model.weights import write_weights
from sapwood.system.format_version import with_version

STATE_DEVIATIONS = 2.5
"""The bins of each state dimension cover this many standard deviations either side of its mean."""
TEXT_TOKENS = 48
"""An allowance for the instruction and the chat template, when memory is planned."""


class TokenPolicy(ActionTokenPolicy):
    lora_scale = 2.0
    mismatch = "policy.model, image_size or bins"

    def __init__(
        self,
        spaces: Spaces,
        name: str,
        instruction: str | None,
        image_size: int | None,
        chunk: int,
        bins: int,
        rank: int,
    ) -> None:
        super().__init__(spaces, name, instruction, chunk, rank)
        self._vocabulary = load_vocabulary(name, None)
        self._given_size, self.tokens = image_size, _bin_tokens(self._vocabulary, bins)
        self.units, state = ActionScaler(spaces), spaces.observations.get("state")
        self.moments = RunningMoments(state) if state else None

    def _new_model(self, device: str, dtype: str, target_device: torch.device | None = None) -> Model:
        return Model(self.name, device=device, dtype=dtype, target_device=target_device)

    def _size_for(self, images: ImageTokenizer) -> int | None:
        side = max(max(self.spaces.observations[camera][:2]) for camera in self.spaces.cameras)
        return self._given_size or images.size_for(side)

    def _prepare(self, device: torch.device) -> None:
        self._image_size = self._size_for(self.model.image_tokenizer())
        images = self.model.image_tokenizer(self._image_size)
        self._template = ChatTemplate(self.model.tokenizer, self.model.eos_ids, lambda: images)

    def _meaning(self) -> int:
        return derive_seed(self.model.fingerprint, str(self._image_size), len(self.tokens))

    def footprint(self) -> Footprint:
        shapes, config = self.spaces.observations, self._vocabulary.config
        images = ImageTokenizer(load_image_processor(self.name, config), config)
        images = ImageTokenizer(images.processor, config, self._size_for(images))
        seen = sum(len(images.tokens(Image(np.zeros(shapes[camera], np.uint8)))) for camera in self.spaces.cameras)
        return self._footprint(TEXT_TOKENS + seen + sum(shapes.get("state", ())))

    def observe(self, observations: Observations) -> None:
        if self.moments is not None:
            self.moments.add(observations["state"])

    def _bins(self, numbers: Tensor) -> Tensor:
        """Each number's nearest bin. Those are spaced evenly from -1 to 1."""
        return ((numbers.clamp(-1, 1) + 1) / 2 * (len(self.tokens) - 1)).round().long()

    def _prompts(self, observations: Observations) -> list[list[int]]:
        """The instruction comes first, so that rows share it. State tokens start the assistant turn."""
        cameras, prompts = [observations[camera].cpu().numpy() for camera in self.spaces.cameras], []
        for instruction, *frames in zip(self._instructions(observations), *cameras, strict=True):
            turn = {"role": "user", "content": instruction + PLACE * len(frames), "images": list(map(Image, frames))}
            prompts.append(list(self._template.encode([turn])))
        if self.moments is not None:
            states = self._bins(self.moments.standardised(observations["state"]) / STATE_DEVIATIONS)
            for prompt, state in zip(prompts, states.tolist(), strict=True):
                prompt += (self.tokens[place] for place in state)
        return prompts

    def predict_action_batch(
        self, observations: Observations, temperature: float = 1.0, generator: Generator | None = None
    ) -> Prediction:
        bins, logprobs, _ = self._sample(self._prompts(observations), temperature, generator)
        return Prediction(self.units.actions(2 * bins / (len(self.tokens) - 1) - 1), logprobs)

    def default_forward(self, observations: Observations, actions: Tensor) -> Evaluation:
        return self._score(self._prompts(observations), self._bins(self.units.of(actions)))

    def export(self, folder: Path) -> Exported:
        """A PEFT adapter, and what is needed to prompt it and to read its replies."""
        write_weights(self._weights(), folder, self.name)
        prompt = with_version({"instruction": self.instruction, "image_size": self._image_size})
        if self.moments is not None:
            prompt |= {f"state_{key}": getattr(self.moments, key).tolist() for key in ("mean", "variance")}
        (folder / "actions.json").write_text(json.dumps(prompt | {"chunk": self.chunk, "bins": self.tokens}) + "\n")
        return Exported("", "", adapter_of=self.name)


def _bin_tokens(model: Vocabulary, bins: int) -> list[int]:
    """One token per bin: digits and letters, whose order the model knows, then its last ordinary tokens (OpenVLA)."""
    vocabulary, special = model.tokenizer.get_vocab(), {*model.tokenizer.get_added_vocab().values(), *model.eos_ids}
    known = (vocabulary[character] for character in string.digits + string.ascii_letters if character in vocabulary)
    ordered = dict.fromkeys(chain(known, sorted(vocabulary.values(), reverse=True)))
    found = list(islice((token for token in ordered if token not in special and token < model.vocab_size), bins))
    if len(found) < bins:
        raise InputError(f"{model.name} has only {len(found)} ordinary tokens, and policy.bins is {bins}")
    return found
