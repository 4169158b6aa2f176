"""`Teacher`: a frozen model that scores the student's samples, or writes samples for it to imitate."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from sapwood.config.model import ModelConfig
from sapwood.config.peft_adapter import is_adapter, read_peft_config
from sapwood.core.errors import InputError
from sapwood.core.images import FIRST_IMAGE_ID
from sapwood.core.records import Call, Episode, Group, Score
from sapwood.core.token_set import TokenSet
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.vocabulary import Vocabulary, load_vocabulary
from sapwood.engine.model.weights import BASE, Weights
from sapwood.engine.parallel.plan import ParallelPlan
from sapwood.engine.sampler.sampling_client import SamplingClient
from sapwood.engine.trainer.passes import Passes
from sapwood.engine.trainer.peft_start import fitted, read_pairs
from sapwood.engine.trainer.training_client import TrainingClient
from sapwood.text.datums import scoring_datum


class Teacher:
    """It reads the student's own tokens, in the student's chat template."""

    def __init__(self, model: Model, init_from: Path | None, student: Vocabulary) -> None:
        self._model, self._takes_images = model, model is student
        self._weights = _read_weights(model, init_from) if init_from else BASE
        self._plan = ParallelPlan()
        self._plan.apply(model, self._weights)
        if not self._takes_images:
            model.no_vision_reason = "a teacher takes them only if it shares the student's base model"
        if (known := _known_count(student)) < _known_count(model):  # or it would sample tokens that the student lacks
            model.known_tokens = TokenSet.of(np.arange(known))

    def sampler(self) -> SamplingClient:
        return SamplingClient(self._model, weights=self._weights)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """Gives each call its `teacher_logprobs`, and each episode the metric `teacher_kl`. The batch is one tree."""
        groups = [tuple(map(self._unless_too_long, group)) for group in groups]
        calls = [call for group in groups for e in group if e.score.reward is not None for call in e.calls]
        if not self._takes_images and any(max(call.prompt) >= FIRST_IMAGE_ID for call in calls):
            raise InputError(f"{self._model.name} can't be given images: {self._model.no_vision_reason}")
        data = [scoring_datum(replace(call, prompt=_prompt_of(call))) for call in calls]
        with torch.no_grad():
            logprobs = iter(Passes(self._plan, self._weights, None, False, None).run(data, []).logprobs)

        def scored(episode: Episode) -> Episode:
            if episode.score.reward is None:
                return episode
            calls = tuple(replace(call, teacher_logprobs=tuple(next(logprobs).tolist())) for call in episode.calls)
            episode = replace(episode, calls=calls)
            return episode.with_metrics(teacher_kl=sum(episode.teacher_kl))

        return [tuple(map(scored, group)) for group in groups]

    def _unless_too_long(self, episode: Episode) -> Episode:
        longest = max((len(_prompt_of(call)) + len(call.sample.tokens) for call in episode.calls), default=0)
        if episode.score.reward is None or longest <= self._model.context:
            return episode
        detail = f"the teacher would read {longest} tokens, and its context holds {self._model.context}"
        return replace(episode, score=Score(None, failure="too_long", detail=detail))


def _known_count(vocabulary: Vocabulary) -> int:
    return len(vocabulary.known_tokens) if vocabulary.known_tokens else vocabulary.vocab_size


def _prompt_of(call: Call) -> tuple[int, ...]:
    return call.hinted_prompt or call.prompt


def _read_weights(model: Model, folder: Path) -> Weights:
    if not is_adapter(folder):
        trained = model.trained_parameters
        (client := TrainingClient(model, lora_rank=0)).start_from(folder)
        model.trained_parameters = trained  # or a GPU's memory plan would keep room for this client's gradient
        return client.frozen_weights()
    config, pairs = read_peft_config(folder), read_pairs(folder, model)
    lora = model.lora_targets.lora(config.rank, config.alpha, pairs.keys())
    tensors = fitted(pairs, model.lora_targets, lora, 0, folder)
    return Weights(uuid.uuid4().hex, 0, {name: x.to(model.device) for name, x in tensors.items()}, lora).frozen(
        model.dtype
    )


def require_same_tokenizer(teacher: ModelConfig, student: ModelConfig) -> None:
    """Reads no weights. The teacher may have further tokens, as a chat model may beside its base model."""
    if teacher.name == student.name:
        return
    own, theirs = (load_vocabulary(each.name, None).tokenizer.get_vocab() for each in (student, teacher))
    if others := sorted((id, token) for token, id in own.items() if theirs.get(token) != id):
        raise InputError(
            f"the teacher {teacher.name} has another tokenizer than {student.name}, so it can't read the student's "
            f"tokens: {len(others):,} of {len(own):,} differ, such as {others[0][1]!r}. Choose one of the same family."
        )
