"""`SamplingClient`: completions and log-probs from one frozen version of the weights."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from sapwood.core.errors import InputError
from sapwood.core.images import FIRST_IMAGE_ID
from sapwood.core.records import Sample, SamplingParams, Token, TokenSet, Watcher, derive_seed
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.weights import BASE, Weights
from sapwood.engine.sampler.request import Request
from sapwood.engine.sampler.scheduler import Scheduler
from sapwood.engine.scoring.datum import Datum, Targets, check_data
from sapwood.engine.scoring.score import BatchScorer, rank

# A model's clients share one scheduler and its cache, which last only as long as some client does.
_schedulers: WeakValueDictionary[int, Scheduler] = WeakValueDictionary()


class SamplingClient:
    """Made directly, it samples the base model. `TrainingClient` makes one for trained weights."""

    def __init__(self, model: Model | str | Path, *, weights: Weights = BASE) -> None:
        self.model = model if isinstance(model, Model) else Model(model)
        self._weights = weights
        self.image_size: int | None = None
        """The resolution that these weights were trained at. The model may be shared with runs that used another."""
        self._scheduler = _schedulers[id(self.model)] = _schedulers.get(id(self.model)) or Scheduler(self.model)
        self._to_score: dict[asyncio.AbstractEventLoop, list[tuple[Targets, asyncio.Future[list[float]]]]] = {}

    @property
    def version(self) -> int:
        return self._weights.version

    @property
    def model_name(self) -> str:
        return self.model.name

    @property
    def tokens_computed(self) -> int:
        """A running count of the tokens that all of this model's sampling clients have computed."""
        return self._scheduler.decoder.tokens_computed

    async def sample(
        self, prompt: Sequence[int], num_samples: int = 1, sampling_params: SamplingParams | None = None
    ) -> list[Sample]:
        """Concurrent calls are batched together. Each sample has its own random stream, derived from the seed."""
        if num_samples < 1:
            raise InputError(f"num_samples must be at least 1, not {num_samples}")
        params = sampling_params or SamplingParams()
        seeds = [None if params.seed is None else derive_seed(params.seed, i) for i in range(num_samples)]
        return await asyncio.gather(*(self.submit(prompt, replace(params, seed=seed)) for seed in seeds))

    def submit(
        self, prompt: Sequence[int], params: SamplingParams, watcher: Watcher | None = None
    ) -> asyncio.Future[Sample]:
        """Queues one sample at once, so the order of calls is the order of the batch."""
        return self._scheduler.submit(Request(self.model, self._weights, prompt, params, watcher))

    def sample_now(
        self, prompts: Sequence[Sequence[int]], params: Sequence[SamplingParams], among: TokenSet
    ) -> list[Sample]:
        """A blocking call: one sample for each prompt, with every token restricted to `among`."""
        pairs = zip(prompts, params, strict=True)
        return self._scheduler.complete([Request(self.model, self._weights, *pair, None, among) for pair in pairs])

    async def compute_logprobs(self, prompt: Sequence[int]) -> list[float | None]:
        """Each token's log-prob given those before it. It is None for the first token and for image tokens.

        Concurrent calls share one prefix tree.
        """
        tokens, _ = self.model.prompt_array(prompt, "the prompt")
        if not (places := [i for i in range(1, len(tokens)) if tokens[i] < FIRST_IMAGE_ID]):
            return [None] * len(prompt)
        given = Datum(prompt[:-1], [prompt[i] for i in places], positions=[i - 1 for i in places])
        (datum,) = check_data([given], self.model)
        loop = asyncio.get_running_loop()
        if not (waiting := self._to_score.setdefault(loop, [])):
            loop.call_soon(self._score_waiting, loop)
        waiting.append((datum, scores := loop.create_future()))
        found = dict(zip(places, await scores, strict=True))
        return list(map(found.get, range(len(tokens))))

    def _score_waiting(self, loop: asyncio.AbstractEventLoop) -> None:
        live = [(datum, scores) for datum, scores in self._to_score.pop(loop) if not scores.done()]
        passes = self._scoring([datum for datum, _ in live], [scores for _, scores in live])

        def step() -> None:
            """One micro-batch at a time, so that the event loop can see a cancellation between them."""
            waiting = [scores for _, scores in live if not scores.done()]
            try:
                is_unfinished = bool(waiting) and next(passes, False)
                if is_unfinished:
                    loop.call_soon(step)
            except Exception as error:
                for scores in waiting:
                    scores.set_exception(error)

        step()

    def _scoring(self, data: Sequence[Targets], futures: Sequence[asyncio.Future[list[float]]]) -> Iterator[bool]:
        scorer = BatchScorer(self.model, data)
        for batch in scorer.schedule.forward:
            with torch.no_grad(), self.model.using(self._weights):
                scorer.score(batch)
            for i in scorer.finished(batch)[0]:
                if not futures[i].done():
                    futures[i].set_result(scorer.outputs["logprobs"][scorer.spans[i]].tolist())
            yield True

    def rank_prompt(self, prompt: Sequence[int], top: int) -> list[Token]:
        """Each prompt token after the first, with its log-prob and the `top` likeliest tokens at its position."""
        tokens = self.model.token_array(prompt, "the prompt")
        with torch.no_grad(), self.model.using(self._weights):
            return rank(self.model, tokens, top) if len(tokens) > 1 else []

    def clear_cache(self) -> None:
        """Frees the model's KV cache, unless requests are running."""
        self._scheduler.clear_cache()
