"""`TokenPolicy`: a vision-language model that writes actions as tokens, as in Kim et al. 2024, "OpenVLA".

The prompt is the instruction, the image and any state. The reply has a token for each dimension of each action.
"""

import json
import math
import string
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path

import torch
from torch import Generator, Tensor, nn

from sapwood.chat.template import ChatTemplate
from sapwood.control.envs.batched_env import Observations
from sapwood.control.envs.spaces import Spaces
from sapwood.control.policies.base_policy import BasePolicy, Evaluation, Prediction
from sapwood.control.policies.distributions import ActionScaler
from sapwood.control.policies.features import RunningMoments
from sapwood.core.errors import InputError
from sapwood.core.images import PLACE, Image
from sapwood.core.records import SamplingParams, derive_seed
from sapwood.core.token_set import TokenSet
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.weights import BASE, Weights, write_weights
from sapwood.engine.parallel.plan import ParallelPlan
from sapwood.engine.sampler.sampling_client import SamplingClient
from sapwood.engine.scoring.datum import Datum
from sapwood.engine.scoring.value_head import new_value_head
from sapwood.engine.trainer.differentiable import differentiable
from sapwood.engine.trainer.passes import Passes
from sapwood.system.format_version import with_version
from sapwood.system.memory import keep_freed_memory

STATE_DEVIATIONS = 2.5
"""The bins of each state dimension cover this many standard deviations either side of its mean."""
LORA_SCALE = 2.0


class _Engine:
    def __init__(self, name: str, device: str) -> None:
        self.model = Model(name, device=device)
        self.plan, self._sampler = ParallelPlan(), SamplingClient(self.model)  # it keeps the model's scheduler alive
        self.plan.apply(self.model, BASE)
        self.model.log_backend()
        self.template = cache(self._template)
        keep_freed_memory()

    def _template(self, image_size: int | None) -> ChatTemplate:
        images = self.model.image_tokenizer(image_size)
        return ChatTemplate(self.model.tokenizer, self.model.eos_ids, lambda: images)


_engine = lru_cache(maxsize=2)(_Engine)  # a policy is made on the CPU, and may then move
"""The frozen model is kept outside the policy, so that copies share it and checkpoints hold only the adapter."""


class TokenPolicy(BasePolicy):
    def __init__(
        self, spaces: Spaces, name: str, instruction: str, image_size: int | None, chunk: int, bins: int, rank: int
    ) -> None:
        super().__init__(spaces, chunk)
        self._name, self._instruction, self.units = name, instruction, ActionScaler(spaces)
        model, side = self._engine.model, max(spaces.observations["image"][:2])
        self._image_size = model.image_tokenizer(image_size).size or model.image_tokenizer().size_for(side)
        self._tokens = _bin_tokens(model, bins)
        self._allowed = TokenSet.of(self._tokens)
        seed = int(torch.randint(2**62, ()))
        start = model.trainable_weights(rank, LORA_SCALE * rank, model.lora_layers(True, True, True), seed)
        head = new_value_head(model.hidden_size, model.device)
        self._lora, self._names, self._head_names = start.lora, list(start.tensors), list(head)
        self.adapter = nn.ParameterList(tensor.detach() for tensor in start.tensors.values())
        self.value_head = nn.ParameterList(tensor.detach() for tensor in head.values())
        state = spaces.observations.get("state")
        self.moments = RunningMoments(state) if state else None
        meaning = derive_seed(model.fingerprint, str(self._image_size), bins) % 2**62
        self.register_buffer("meaning", torch.tensor(meaning))
        self.register_load_state_dict_pre_hook(_require_same_encoding)

    @property
    def _engine(self) -> _Engine:
        return _engine(self._name, str(self.units.centre.device))

    @property
    def float_bits(self) -> int:  # type: ignore[override]
        return 8 * self._engine.model.dtype.itemsize

    def _weights(self) -> Weights:
        return Weights("policy", 0, dict(zip(self._names, self.adapter, strict=True)), self._lora)

    def observe(self, observations: Observations) -> None:
        if self.moments is not None:
            self.moments.add(observations["state"])

    def _tokenize(self, numbers: Tensor) -> list[list[int]]:
        """numbers [rows, count], as the tokens of their nearest bins. Those are spaced evenly from -1 to 1."""
        bins = ((numbers.clamp(-1, 1) + 1) / 2 * (len(self._tokens) - 1)).round().long()
        return [[self._tokens[number] for number in row] for row in bins.tolist()]

    def _prompts(self, observations: Observations) -> list[list[int]]:
        """The instruction comes first, so that all rows share it. State tokens start the assistant turn."""
        images, template = observations["image"].cpu().numpy(), self._engine.template(self._image_size)
        states: list[list[int]] = [[] for _ in images]
        if self.moments is not None:
            states = self._tokenize(self.moments.standardised(observations["state"]) / STATE_DEVIATIONS)
        chats = ([{"role": "user", "content": self._instruction + PLACE, "images": [Image(x)]}] for x in images)
        return [[*template.encode(chat), *state] for chat, state in zip(chats, states, strict=True)]

    def predict_action_batch(
        self, observations: Observations, temperature: float = 1.0, generator: Generator | None = None
    ) -> Prediction:
        device, length = self.units.centre.device, self.chunk * self.spaces.action_size
        prompts = self._prompts(observations)
        seeds = torch.randint(2**62, (len(prompts),), generator=generator, device=device).tolist()
        params = [SamplingParams(max_tokens=length, temperature=temperature, stop=(), seed=seed) for seed in seeds]
        samples = SamplingClient(self._engine.model, weights=self._weights()).sample_now(prompts, params, self._allowed)
        shape = len(samples), self.chunk, -1
        bins = torch.tensor([list(map(self._tokens.index, sample.tokens)) for sample in samples], device=device)
        logprobs = torch.tensor([sample.logprobs for sample in samples], device=device)
        actions = self.units.actions((2 * bins / (len(self._tokens) - 1) - 1).view(shape))
        return Prediction(actions, logprobs.view(shape).sum(2))

    def default_forward(self, observations: Observations, actions: Tensor) -> Evaluation:
        replies = self._tokenize(self.units.of(actions).flatten(1))
        data = [self._datum(*pair) for pair in zip(self._prompts(observations), replies, strict=True)]
        head = dict(zip(self._head_names, self.value_head, strict=True))
        outputs = differentiable(Passes(self._engine.plan, self._weights(), None, True, head), data)
        logprobs, entropy, values = (outputs[name].view(actions.shape) for name in ("logprobs", "entropy", "values"))
        width = math.log(2 / (len(self._tokens) - 1))  # as a density, so that it compares with a Gaussian's
        return Evaluation(logprobs.sum(2), (entropy + width).sum(2), values[:, 0, 0])

    def write(self, folder: Path) -> None:
        """A PEFT adapter, and what is needed to prompt it and to read its replies."""
        write_weights(self._weights(), folder, self._name)
        prompt = with_version({"instruction": self._instruction, "image_size": self._image_size})
        if self.moments is not None:
            prompt |= {f"state_{key}": getattr(self.moments, key).tolist() for key in ("mean", "variance")}
        (folder / "actions.json").write_text(json.dumps(prompt | {"chunk": self.chunk, "bins": self._tokens}) + "\n")

    def _datum(self, prompt: list[int], reply: list[int]) -> Datum:
        positions = range(len(prompt) - 1, len(prompt) + len(reply) - 1)
        return Datum(prompt + reply[:-1], reply, positions=positions, allowed=[self._allowed] * len(reply))


def _require_same_encoding(policy: nn.Module, saved: dict[str, Tensor], prefix: str, *_: object) -> None:
    """The `meaning` buffer hashes the model, image size and bins, which an adapter's shapes don't show."""
    if saved[f"{prefix}meaning"].item() != policy.get_buffer("meaning").item():
        raise InputError("the saved policy has another policy.model, image_size or bins. Give those of its run.")


def _bin_tokens(model: Model, bins: int) -> list[int]:
    """One token per bin: digits and letters, whose order the model knows, then its last ordinary tokens (OpenVLA)."""
    vocabulary, special = model.tokenizer.get_vocab(), {*model.tokenizer.get_added_vocab().values(), *model.eos_ids}
    known = (vocabulary[character] for character in string.digits + string.ascii_letters if character in vocabulary)
    ordered = dict.fromkeys(chain(known, sorted(vocabulary.values(), reverse=True)))
    found = list(islice((token for token in ordered if token not in special and token < model.vocab_size), bins))
    if len(found) < bins:
        raise InputError(f"{model.name} has only {len(found)} ordinary tokens, and policy.bins is {bins}")
    return found
