"""`UntimedSampler`: a sampler whose work doesn't count towards its batch's deadline."""

import asyncio
from collections.abc import Sequence

from sapwood.core.protocols import Sampler
from sapwood.core.records import Sample, SamplingParams, Watcher
from sapwood.system.deadline import Deadline, outside_episode


class UntimedSampler:
    def __init__(self, sampler: Sampler, deadline: Deadline) -> None:
        self._sampler, self._deadline = sampler, deadline

    @property
    def version(self) -> int:
        return self._sampler.version

    @property
    def model_name(self) -> str:
        return self._sampler.model_name

    def submit(
        self, prompt: Sequence[int], params: SamplingParams, watcher: Watcher | None = None
    ) -> asyncio.Future[Sample]:
        with outside_episode():
            reply = self._sampler.submit(prompt, params, watcher)
        self._deadline.pause(reply)
        reply.add_done_callback(self._deadline.resume)
        return reply

    async def compute_logprobs(self, prompt: Sequence[int]) -> list[float | None]:
        self._deadline.pause(call := object())
        try:
            with outside_episode():
                return await self._sampler.compute_logprobs(prompt)
        finally:
            self._deadline.resume(call)

    def clear_cache(self) -> None:
        self._sampler.clear_cache()
