"""Continuous batching: requests from every caller join between steps, and leave when they finish.

Steps run on the caller's event loop, and yield to it in between. A worker thread would start a second OpenMP thread
pool, which would compete with the trainer's for the same cores.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

import torch

from sapwood.core.errors import InputError, PromptTooLongError
from sapwood.core.records import Sample
from sapwood.engine.backends.interface import MAX_RUNNING
from sapwood.engine.model.base_model import Model
from sapwood.engine.sampler.request import Request
from sapwood.engine.sampler.token_sampling import sample_tokens
from sapwood.system.progress import note_progress

TURNS_BETWEEN_STEPS = 16
"""Event loop iterations between steps. An HTTP request needs several to reach the queue, and should miss no step."""
_Outcome = asyncio.Future[Sample] | Future[Sample]


class Scheduler:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.decoder = model.backend.new_decoder()
        self._waiting: deque[tuple[Request, _Outcome]] = deque()
        self._running: dict[Request, _Outcome] = {}
        self._driver: asyncio.Task[None] | None = None

    def submit(self, request: Request) -> asyncio.Future[Sample]:
        """Cancelling the future aborts the request and frees its cache slots."""
        self._require_room(request)
        loop = asyncio.get_running_loop()
        if self._driver is None or self._driver.done():
            self._driver = loop.create_task(self._drive())
        elif self._driver.get_loop() is not loop:
            raise InputError("this model is already sampling on another event loop")
        future: asyncio.Future[Sample] = loop.create_future()
        self._enqueue(request, future)
        return future

    def complete(self, requests: Sequence[Request]) -> list[Sample]:
        """Runs the requests to the end, blocking. Nothing else may use the scheduler.

        It then empties the cache, but keeps its memory and any CUDA graphs for the next call.
        """
        for request in requests:
            self._require_room(request)
        futures = [Future[Sample]() for _ in requests]
        for request, future in zip(requests, futures, strict=True):
            self._enqueue(request, future)
        while self._waiting or self._running:
            self._step()
        self.decoder.reset_cache()
        return [future.result() for future in futures]

    def _enqueue(self, request: Request, future: _Outcome) -> None:
        if request.stop_reason:  # its grammar forced the whole reply
            future.set_result(request.sample())
        else:
            self._waiting.append((request, future))

    def _require_room(self, request: Request) -> None:
        if request.max_length > self.decoder.capacity:
            raise PromptTooLongError(
                f"the prompt and reply need up to {request.max_length} tokens, and the KV cache holds "
                f"{self.decoder.capacity}. Ask for fewer tokens, or raise model.kv_cache_gb (--kv-cache-gb)."
            )

    def clear_cache(self) -> None:
        if not self._running:
            self.decoder.clear()

    async def _drive(self) -> None:
        try:
            while self._waiting or self._running:
                self._step()
                for _ in range(TURNS_BETWEEN_STEPS):
                    await asyncio.sleep(0)
        except BaseException as error:  # the event loop is closing, or the scheduler itself failed
            for _, future in (*self._waiting, *self._running.items()):
                if isinstance(error, Exception) and not future.done():
                    future.set_exception(error)
                future.cancel()
            self._waiting.clear()
            self._release_finished()
            if not isinstance(error, Exception):
                raise

    def _step(self) -> None:
        note_progress()
        self._release_finished()
        self._preempt_for_room()
        while self._waiting and len(self._running) < MAX_RUNNING:
            request, future = self._waiting[0]
            if not future.done():
                if not self.decoder.admit(request):
                    break
                self._running[request] = future
            self._waiting.popleft()

        batches: dict[tuple[str, int], list[Request]] = {}
        for request in self._running:
            batches.setdefault(request.weights.key, []).append(request)
        for batch in batches.values():
            try:
                self._advance(batch)
            except Exception as error:  # passed to the callers that wait on this batch
                if isinstance(error, torch.OutOfMemoryError) and self.decoder.use_less_memory():
                    break
                for request in batch:
                    if not self._running[request].done():
                        self._running[request].set_exception(error)
        self._release_finished()

    def _preempt_for_room(self) -> None:
        """The newest requests go back to the head of the queue. Whatever of theirs is evicted is computed again."""
        for request in list(self._running):
            while request in self._running and not self.decoder.reserve(request):
                newest, future = self._running.popitem()
                self.decoder.release(newest)
                self._waiting.appendleft((newest, future))

    @torch.inference_mode()
    def _advance(self, batch: Sequence[Request]) -> None:
        with self._model.using(batch[0].weights):
            ready, states = self.decoder.advance(batch)
            drawn = sample_tokens(self._model, states, ready) if ready else []
        for row, (request, (token, allowed)) in enumerate(zip(ready, drawn, strict=True)):
            if request.keeps_prompt_state and request.prompt_state is None:
                request.prompt_state = states[row]
            try:
                request.accept(token, allowed)
            except InputError as error:  # a grammar error fails only its own request
                self._running[request].set_exception(error)
                continue
            if request.stop_reason:
                self._running[request].set_result(request.sample())

    def _release_finished(self) -> None:
        for request in [request for request, future in self._running.items() if future.done()]:
            self.decoder.release(request)
            del self._running[request]
