"""`PromptEncoder`: turns observations into the distinct inputs of the vision-language model."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from sapwood.control.envs.batched_env import Observations
from sapwood.control.envs.spaces import decode_instructions
from sapwood.control.notices import say_once
from sapwood.control.policies.pi.cameras import pixel_values
from sapwood.control.policies.pi.lerobot_config import LeRobotConfig
from sapwood.control.policies.pi.processors import Processors
from sapwood.core.errors import InputError
from sapwood.system.hub import loading

log = logging.getLogger(__name__)

_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]
_BIN_OF_ZERO = 128
_CACHED_PROMPTS = 4096


class Prompts(NamedTuple):
    """Each distinct prompt of a batch, once."""

    pixels: Tensor | None
    """[prompts, cameras, 3, side, side]. A masked camera has no tokens at all, which gives the same attention."""
    tokens: Tensor
    """[prompts, longest], padded on the right."""
    lengths: Tensor
    """[prompts]"""
    of_rows: Tensor | None
    """[rows]: each row's prompt. None if they all differ."""


class PromptEncoder:
    def __init__(
        self,
        config: LeRobotConfig,
        processors: Processors,
        tokenizer: str | None,
        vocabulary: int,
        cameras: Sequence[str],
        instruction: str | None,
        state_padding: int,
    ) -> None:
        """`state_padding` zeros follow the state in π0.5's prompt."""
        self.state_padding = state_padding
        self._has_state, self._side = config.type == "pi05", config.image_resolution[0]
        self._cameras, self._instruction, self._vocabulary = cameras, instruction, vocabulary
        self._limit, self._truncates, self._has_warned = processors.max_tokens, processors.truncates, False
        self._name = tokenizer or processors.tokenizer
        self._known: dict[str, list[int]] = {}
        try:
            with loading(self._name, "the tokenizer") as source:
                self.tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except InputError as error:
            raise InputError(
                f"{str(error).rstrip('.')}. It is the checkpoint's tokenizer: policy.tokenizer can name another copy."
            ) from error
        self._tokenize([self._text(instruction or "", [0])])

    def _text(self, task: str, bins: Sequence[int]) -> str:
        if not self._has_state:
            return task if task.endswith("\n") else f"{task}\n"
        task = task.strip().replace("_", " ").replace("\n", " ")
        bins = [*bins, *[_BIN_OF_ZERO] * self.state_padding]
        return f"Task: {task}, State: {' '.join(map(str, bins))};\nAction: "

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if len(self._known) > _CACHED_PROMPTS:
            self._known.clear()
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            rows = self.tokenizer(new, split_special_tokens=True, verbose=False)["input_ids"]
            if (longest := max(map(len, rows))) > self._limit and self._truncates:
                if not self._has_warned:
                    log.warning("A prompt of %d tokens is cut to %d, as LeRobot cuts it.", longest, self._limit)
                self._has_warned = True
                cut = self.tokenizer(new, split_special_tokens=True, truncation=True, max_length=self._limit)
                rows = cut["input_ids"]
            if not all(rows) or max(map(max, rows)) >= self._vocabulary:
                raise InputError(f"{self._name} is not the tokenizer of this model, with {self._vocabulary} tokens")
            self._known.update(zip(new, rows, strict=True))
        return [self._known[text] for text in texts]

    def __call__(self, observations: Observations, state: Tensor) -> Prompts:
        """`state` [rows, numbers] is normalised."""
        rows, device = len(state), state.device
        tasks = [self._instruction] * rows if self._instruction else decode_instructions(observations["instruction"])
        bins = (np.digitize(state.cpu().numpy(), _BIN_EDGES) - 1).tolist() if self._has_state else [()] * rows
        texts = list(map(self._text, tasks, bins))
        frames = [observations[camera] for camera in self._cameras]
        firsts = _first_equal_rows(texts, frames)
        places = {row: place for place, row in enumerate(dict.fromkeys(firsts))}
        index = None
        if len(places) < rows:
            index = torch.tensor([places[row] for row in firsts], device=device)
            frames = [camera[list(places)] for camera in frames]
        tokens = self._tokenize([texts[row] for row in places])
        lengths = list(map(len, tokens))
        longest = max(lengths)
        return Prompts(
            torch.stack([pixel_values(camera, self._side) for camera in frames], dim=1) if frames else None,
            torch.tensor([row + [0] * (longest - len(row)) for row in tokens], device=device),
            torch.tensor(lengths, device=device),
            index,
        )


def padding_of_state(config: LeRobotConfig, state_size: int, pad_state: bool | None) -> int:
    """lerobot 0.4 padded the state in π0.5's prompt to `max_state_dim` numbers. Later versions don't."""
    padding = max(config.max_state_dim - state_size, 0)
    if pad_state is None and padding and config.may_pad_state:
        say_once(
            logging.WARNING,
            "The checkpoint is older than lerobot 0.5.1. If 0.4 trained it, its prompts had a padded state: set "
            "policy.pad_state=true for those, or false for today's LeRobot's, which this run uses.",
        )
    return padding if pad_state else 0


def _first_equal_rows(texts: list[str], frames: list[Tensor]) -> list[int]:
    """For each row, the first with its text and frames. Frames are compared in full only where their sums agree."""
    rows = list(range(len(texts)))
    if len(set(texts)) == len(texts):
        return rows
    sums = [camera.flatten(1).sum(1, dtype=torch.int32).tolist() for camera in frames]
    seen: dict[tuple[object, ...], int] = {}
    firsts = [seen.setdefault(key, row) for row, key in enumerate(zip(texts, *sums, strict=True))]
    if frames and (later := [row for row in rows if firsts[row] != row]):
        earlier = [firsts[row] for row in later]
        differs = torch.stack([(camera[later] != camera[earlier]).flatten(1).any(1) for camera in frames]).any(0)
        for row, is_different in zip(later, differs.tolist(), strict=True):
            if is_different:
                firsts[row] = row
    return firsts
