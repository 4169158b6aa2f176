"""Handles a Tinker sampling request: checks it, submits it to the shared scheduler, and encodes the reply."""

import asyncio
from dataclasses import replace

from sapwood.core.errors import InputError
from sapwood.core.records import Sample, SamplingParams, Token, Watcher, derive_seed
from sapwood.service.engine_thread import DEFAULT_MAX_TOKENS, GREEDY_TEMPERATURE, EngineThread
from sapwood.service.tinker import bodies, wire
from sapwood.service.tinker.sessions import SamplerEntry, Sessions

MAX_TOP = 256
MAX_RANKED = 2**22
MAX_STOPS = 256
MAX_STOP_LENGTH = 1000


def sampler_id(session_or_model: str, number: int) -> str:
    return f"{session_or_model.partition(':')[0]}:sample:{number}"


async def sample(engine: EngineThread, sessions: Sessions, body: bodies.SampleRequest) -> bytes:
    session, sampler = sessions.of(body.sampling_session_id), sessions.sampler(body.sampling_session_id)
    _check(body)
    session.sampling.add(task := asyncio.create_task(engine.run(_sample(engine, sampler, body, session.slots))))
    try:
        await asyncio.wait([task])
    finally:
        session.sampling.remove(task)
        task.cancel()
    if task.cancelled():
        raise InputError("the session ended before this was sampled")
    return task.result()


def _check(body: bodies.SampleRequest) -> None:
    if body.prompt_alt_tokens_k or body.prompt_logprobs_last_n is not None or body.target_prompt_logprobs is not None:
        raise InputError("prompt_alt_tokens_k, prompt_logprobs_last_n and target_prompt_logprobs are not supported")
    if any(chunk.type != "encoded_text" for chunk in body.prompt.chunks):
        raise InputError("only text is supported, and the prompt has an image or audio")
    if not all(0 <= top <= MAX_TOP for top in (body.topk_prompt_logprobs, body.topk_sample_logprobs)):
        raise InputError(f"topk_prompt_logprobs and topk_sample_logprobs must be from 0 to {MAX_TOP}")
    stops = [stop] if isinstance(stop := body.sampling_params.stop, str) else stop or []
    if len(stops) > MAX_STOPS or any(len(str(each)) > MAX_STOP_LENGTH for each in stops):
        raise InputError(f"stop may have {MAX_STOPS} entries, each of up to {MAX_STOP_LENGTH:,} characters")


async def _sample(
    engine: EngineThread, sampler: SamplerEntry, body: bodies.SampleRequest, slots: asyncio.Semaphore
) -> bytes:
    prompt, given = [token for chunk in body.prompt.chunks for token in chunk.tokens], body.sampling_params
    engine.check_length("the prompt", len(prompt))
    params = SamplingParams(
        max_tokens=DEFAULT_MAX_TOKENS if given.max_tokens is None else given.max_tokens,
        temperature=0 if 0 < given.temperature <= GREEDY_TEMPERATURE else given.temperature,
        top_k=given.top_k,
        top_p=given.top_p,
        stop=given.stop,
    )
    client, top = sampler.snapshot or engine.sampler(sampler.source), body.topk_sample_logprobs
    if body.num_samples * params.max_tokens * top > MAX_RANKED:
        raise InputError(f"num_samples times max_tokens times topk_sample_logprobs may be at most {MAX_RANKED:,}")
    sampled: list[list[Token]] = [[] for _ in range(body.num_samples)]

    async def sample_one(number: int) -> Sample:
        own = params if given.seed is None else replace(params, seed=derive_seed(given.seed, number))
        async with slots:
            return await client.submit(prompt, own, Watcher(sampled[number].append, top) if top else None)

    samples = await asyncio.gather(*map(sample_one, range(body.num_samples)))

    logprobs: list[float | None] = []
    ranked: wire.Ranked = []
    if body.topk_prompt_logprobs:
        scored = client.rank_prompt(prompt, body.topk_prompt_logprobs)
        logprobs, ranked = [None, *(token.logprob for token in scored)], [(), *(token.top for token in scored)]
    elif body.prompt_logprobs:
        logprobs = await client.compute_logprobs(prompt)
    tops = ([token.top for token in tokens] for tokens in sampled)
    return wire.write_samples(list(zip(samples, tops, strict=True)), logprobs if body.prompt_logprobs else [], ranked)
