"""`SamplingClient`: completions and log-probs from one frozen version of the weights."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from sapwood.core.errors import InputError
from sapwood.core.images import FIRST_IMAGE_ID
from sapwood.core.records import Sample, SamplingParams, Token, Watcher, derive_seed
from sapwood.core.token_set import TokenSet
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.weights import BASE, Weights
from sapwood.engine.sampler.request import Request
from sapwood.engine.sampler.scheduler import Scheduler
from sapwood.engine.scoring.datum import Datum, Targets, check_data
from sapwood.engine.scoring.score import BatchScorer, rank

# A model's clients share one scheduler and its cache, which last only as long as some client does.
_schedulers: WeakValueDictionary[int, Scheduler] = WeakValueDictionary()
_Call = tuple[Targets, asyncio.Future[list[float]]]
"""A call of `compute_logprobs` that waits to be scored."""


class SamplingClient:
    """Made directly, it samples the base model. `TrainingClient` makes one for trained weights."""

    def __init__(self, model: Model | str | Path, *, weights: Weights = BASE) -> None:
        self.model = model if isinstance(model, Model) else Model(model)
        self._weights = weights
        self.image_size: int | None = None
        """The resolution that these weights were trained at. The model may be shared with runs that used another."""
        self._scheduler = _schedulers[id(self.model)] = _schedulers.get(id(self.model)) or Scheduler(self.model)
        self._to_score: dict[asyncio.AbstractEventLoop, tuple[asyncio.Task[None], list[_Call]]] = {}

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
    ) -> tuple[list[Sample], list[torch.Tensor]]:
        """A blocking call: one sample for each prompt, with every token restricted to `among`.

        It also returns the last hidden state of each prompt whose reply was not forced, for a critic.
        """
        pairs = zip(prompts, params, strict=True)
        requests = [Request(self.model, self._weights, *pair, None, among) for pair in pairs]
        for request in requests:
            request.keeps_prompt_state = True
        return self._scheduler.complete(requests), [x.prompt_state for x in requests if x.prompt_state is not None]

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
        if loop not in self._to_score:
            self._to_score[loop] = loop.create_task(self._score_waiting(loop)), []
        self._to_score[loop][1].append((datum, scores := loop.create_future()))
        found = dict(zip(places, await scores, strict=True))
        return list(map(found.get, range(len(tokens))))

    async def _score_waiting(self, loop: asyncio.AbstractEventLoop) -> None:
        """One tree at a time, so that memory doesn't grow with the callers. Calls that come meanwhile make the next."""
        _, calls = self._to_score[loop]
        try:
            while live := [(datum, scores) for datum, scores in calls if not scores.done()]:
                calls[:] = live
                try:
                    await self._score_until_cancelled(live)
                except Exception as error:
                    for scores in (scores for _, scores in live if not scores.done()):
                        scores.set_exception(error)
        finally:
            del self._to_score[loop]

    async def _score_until_cancelled(self, calls: Sequence[_Call]) -> None:
        scorer = BatchScorer(self.model, [datum for datum, _ in calls])
        for batch in scorer.schedule.forward:
            with torch.no_grad(), self.model.using(self._weights):
                scorer.score(batch)
            for i in scorer.finished(batch)[0]:
                calls[i][1].set_result(scorer.outputs["logprobs"][scorer.spans[i]].tolist())
            if batch is not scorer.schedule.forward[-1]:
                await asyncio.sleep(0)
            if any(scores.cancelled() for _, scores in calls):
                return

    def rank_prompt(self, prompt: Sequence[int], top: int) -> list[Token]:
        """Each prompt token after the first, with its log-prob and the `top` likeliest tokens at its position."""
        tokens = self.model.token_array(prompt, "the prompt")
        with torch.no_grad(), self.model.using(self._weights):
            return rank(self.model, tokens, top) if len(tokens) > 1 else []

    def clear_cache(self) -> None:
        """Frees the model's KV cache, unless requests are running."""
        self._scheduler.clear_cache()
