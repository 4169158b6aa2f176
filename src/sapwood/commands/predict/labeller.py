"""`Labeller`: the model's greedy reply to a turn, prompted and constrained as in evaluation."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from sapwood.chat.token_limit import TokenLimit
from sapwood.chat.turn import Turn
from sapwood.commands.predict.journal import Prediction
from sapwood.core.errors import InputError
from sapwood.core.records import Sample, SamplingParams
from sapwood.runs.prompting import Prompting

if TYPE_CHECKING:
    from sapwood.engine.sampler.sampling_client import SamplingClient


class Labeller:
    def __init__(self, sampler: "SamplingClient", prompting: Prompting) -> None:
        self._sampler, self._choices = sampler, prompting.choices
        self._template = prompting.template(sampler.model)
        self._template.token_limit = TokenLimit(sampler.model.context, "the model's context")
        cap = prompting.max_tokens or SamplingParams.max_tokens + (prompting.thinking_budget or 0)
        self._params = SamplingParams(max_tokens=cap, temperature=0, stop=prompting.stops or None)

    async def predict(self, asked: Turn) -> Prediction:
        """Raises an `InputError` if the turn can't be asked, as when it is too long."""
        template = self._template
        turn = replace(asked, choices=self._choices, continues=template.turn(asked.messages).continues)
        prompt = template.prepare(turn)
        sample = await self._sampler.submit(prompt.tokens, prompt.constrain(self._params))
        answer = prompt.reader.completion(
            sample.text if turn.continues else sample.text.removeprefix(template.gap)
        ).answer
        if sample.stop_reason == "length":
            if self._choices:
                raise InputError("the prompt leaves no room in the model's context for a whole choice")
            return Prediction(answer, error=f"the reply was cut off at {len(sample.tokens)} tokens")
        return Prediction(answer, self._probability(sample) if self._choices else None)

    def _probability(self, sample: Sample) -> float:
        """That of the choice's tokens, each among those that the choices allowed. A thought's are left out."""
        free = self._sampler.model.known_tokens
        pairs = zip(sample.logprobs, sample.allowed, strict=True)
        return math.exp(sum(logprob for logprob, allowed in pairs if allowed is not None and allowed is not free))

    def clear_cache(self) -> None:
        self._sampler.clear_cache()
