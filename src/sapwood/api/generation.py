"""Samples a request's choices concurrently, and yields each one's deltas as it grows."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from fastapi import Request

from sapwood.api.openai_requests import ChatRequest, SamplingRequest
from sapwood.chat.prompt import Prompt
from sapwood.chat.template import ChatTemplate
from sapwood.chat.thinking import before_any
from sapwood.chat.turn import Reply, Turn
from sapwood.core.records import Sample, SamplingParams, Token, Watcher, derive_seed
from sapwood.system.async_tasks import cancel_and_wait

Result = TypeVar("Result")
_PROMPT_THREADS = ThreadPoolExecutor(2, "prompts")


async def in_prompt_thread(function: Callable[..., Result], *arguments: Any) -> Result:
    """For tokenizing and for decoding images. They take far more memory than their input, so few run at once."""
    return await asyncio.get_running_loop().run_in_executor(_PROMPT_THREADS, function, *arguments)


class Responder(Protocol):
    """What answers a request: a served model, or an episode's policy."""

    name: str
    template: ChatTemplate

    def settings(self, request: SamplingRequest) -> SamplingParams:
        """How to sample, given what the request asks for."""

    async def prepare(self, turn: Turn) -> Prompt: ...

    async def sample(self, prompt: Prompt, params: SamplingParams, watcher: Watcher | None) -> Sample: ...


class ModelHost(Protocol):
    def model_names(self, request: Request) -> Sequence[str]: ...

    def require_model(self, request: Request, name: str) -> None:
        """Raises unless `responder` takes this name, as it may take one that isn't listed. It loads no model."""

    def responder(self, request: Request, model: str | None, samples: int) -> AbstractAsyncContextManager[Responder]:
        """A context that lasts as long as the request. If the client disconnects, the task inside is cancelled."""


async def chat_prompt(responder: Responder, request: ChatRequest) -> Prompt:
    return await responder.prepare(await in_prompt_thread(request.turn))


@dataclass(frozen=True)
class Delta:
    """The new output of one choice since its previous delta. The final delta has the `sample`, and any tool calls."""

    index: int
    reply: Reply
    tokens: Sequence[Token]
    sample: Sample | None = None


class _Choice:
    def __init__(self, index: int, prompt: Prompt, template: ChatTemplate, params: SamplingParams) -> None:
        self.index, self.prompt = index, prompt
        self.tokens: list[Token] = []
        self.sent_tokens = 0
        self._sent = Reply()
        self._template = template
        self._stop_ids = {*template.eos_ids, *params.stops}
        self._stops = [stop for stop in params.stops if isinstance(stop, str)]

    def delta(self, sample: Sample | None) -> Delta:
        tokens = self.tokens[:]  # the sampler may be adding to it from another thread
        if sample is None:
            text = self._template.decode([token.id for token in tokens if token.id not in self._stop_ids])
            # U+FFFD at the end is a character whose last bytes are still to come.
            text = before_any(text.rstrip("\ufffd"), self._stops)
        else:
            text = sample.text
        if text and not self.prompt.is_chat:  # it continues the prompt, so its first token keeps any space
            first = sample.tokens[0] if sample else tokens[0].id
            text = self._template.piece(first).removesuffix(self._template.decode([first])) + text
        if self.prompt.choices:
            text = text.removeprefix(self._template.gap)
        reply = self.prompt.reader.read(text, whole=sample is not None)
        content, reasoning = reply.content[len(self._sent.content) :], reply.reasoning[len(self._sent.reasoning) :]
        fresh = [token for token in tokens[self.sent_tokens :] if token.id not in self._stop_ids]
        self._sent = Reply(self._sent.content + content, self._sent.reasoning + reasoning)
        self.sent_tokens = len(tokens)
        return Delta(self.index, Reply(content, reasoning, reply.tool_calls), fresh, sample)


async def generate(
    responder: Responder, prompts: Sequence[Prompt], request: SamplingRequest, top: int | None
) -> AsyncGenerator[Delta]:
    """Samples `n` choices per prompt, with one delta each unless streaming. `top` is None for no log-probs.

    Closing the generator cancels the samples that are still running.
    """
    settings, loop, changed = responder.settings(request), asyncio.get_running_loop(), asyncio.Event()

    def start(index: int) -> tuple[_Choice, asyncio.Task[Sample]]:
        prompt = prompts[index // request.n]
        seed = None if request.seed is None else derive_seed(request.seed, index % request.n)
        params = prompt.constrain(replace(settings, stop=settings.stop or None, seed=seed))
        choice = _Choice(index, prompt, responder.template, params)

        def on_token(token: Token) -> None:
            choice.tokens.append(token)
            if request.stream:
                loop.call_soon_threadsafe(changed.set)

        watcher = Watcher(on_token, top or 0) if request.stream or top is not None else None
        task = asyncio.create_task(responder.sample(prompt, params, watcher))
        task.add_done_callback(lambda _: changed.set())
        return choice, task

    running = dict(start(index) for index in range(len(prompts) * request.n))
    try:
        while running:
            await changed.wait()
            changed.clear()
            for choice, task in list(running.items()):
                if task.done():
                    yield choice.delta(running.pop(choice).result())
                elif request.stream and len(choice.tokens) > choice.sent_tokens:
                    yield choice.delta(None)
    finally:
        await cancel_and_wait(running.values())
