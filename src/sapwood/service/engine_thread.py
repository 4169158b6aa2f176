"""`EngineThread`: holds one copy of each base model, and a cache of the saved adapters loaded on them.

All torch work runs on one thread with its own event loop, so that a long step doesn't block the HTTP routes.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from sapwood.commands.exported_model import TrainedModel
from sapwood.config.model import ModelConfig
from sapwood.core.errors import PromptTooLongError
from sapwood.service.settings import Settings

if TYPE_CHECKING:
    from sapwood.engine.sampler.sampling_client import SamplingClient

MAX_ADAPTERS = 16
DEFAULT_MAX_TOKENS = 512
"""Less than the whole context, since the KV cache reserves `max_tokens` for each completion."""
GREEDY_TEMPERATURE = 1e-5
"""A temperature up to this is taken as 0. Dividing by it could overflow, and so fail a whole batch."""
Result = TypeVar("Result")


@dataclass(frozen=True)
class ModelSource:
    """A base model, and optionally saved weights. `key` identifies those weights, and `find` opens them."""

    base: str
    key: Hashable = None
    find: Callable[[], TrainedModel] | None = field(default=None, compare=False)


class EngineThread:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.offered = list(settings.permissions.models) if settings.permissions else None
        """The base models that clients may use, or None for any."""
        self._loop = asyncio.new_event_loop()
        self._bases: dict[tuple[str, str | None], SamplingClient] = {}
        self._trained = lru_cache(MAX_ADAPTERS)(self._load_trained)

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._loop.run_forever, name="engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join(timeout=30)  # it may be in the middle of a download

    async def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        async def work() -> Result:
            return function(*arguments)

        return await self.run(work())

    def clear_caches(self) -> None:
        """Soon frees the KV caches that are idle. On a GPU, they may have taken nearly all its memory."""
        for sampler in list(self._bases.values()):
            self._loop.call_soon_threadsafe(sampler.clear_cache)

    def offers(self, base: str) -> bool:
        return self.offered is None or base in self.offered

    def check_length(self, what: str, length: int) -> None:
        if length > (limit := self._settings.max_prompt_tokens):
            raise PromptTooLongError(f"{what} has {length} tokens, and the limit is {limit} (--max-prompt-tokens)")

    def sampler(self, source: ModelSource) -> SamplingClient:
        """The sampler for `source`, loaded on first use. Call this only on the engine thread."""
        if source.find:
            return self._trained(source)
        return self._base(source.base, None)

    def _base(self, name: str, quantization: str | None) -> SamplingClient:
        if (name, quantization) not in self._bases:
            from sapwood.engine.model.isolated_grammars import IsolatedGrammars  # torch is first imported here
            from sapwood.engine.sampler.sampling_client import SamplingClient
            from sapwood.text.factories import load_model

            section = {"name": name, "quantization": quantization, "kv_cache_gb": self._settings.kv_cache_gb}
            model = load_model(ModelConfig.parse(section))
            model.grammars = IsolatedGrammars(model.tokenizer, model.vocab_size, model.eos_ids)
            self._bases[name, quantization] = SamplingClient(model)
        return self._bases[name, quantization]

    def _load_trained(self, source: ModelSource) -> SamplingClient:
        assert source.find
        saved = source.find()
        return saved.sampler(self._base(source.base, saved.config.quantization).model)
