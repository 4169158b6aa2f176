"""A vLLM or SGLang server as a `Sampler`. The server samples; stops and grammars are applied here."""

import asyncio
import logging
import shutil
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sapwood.config.cluster import EngineConfig
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.records import Sample, SamplingParams, Watcher
from sapwood.engine.model.merging import write_full
from sapwood.engine.model.vocabulary import Vocabulary
from sapwood.engine.model.weights import Weights, write_weights
from sapwood.engine.remote.servers import SERVERS, EngineServer, GenerateRequest
from sapwood.engine.remote.verification import SyncVerifier
from sapwood.engine.sampler.request import Request

log = logging.getLogger(__name__)

MIN_TEMPERATURE = 0.01
"""vLLM clamps any lower nonzero temperature up to this."""
MAX_REDRAWS = 16
MAX_TOKENS_AT_ONCE = 2048
"""A longer reply takes several requests, so that a server at work is never silent for a whole timeout."""


@dataclass(frozen=True)
class RemoteSampler:
    server: EngineServer
    vocabulary: Vocabulary
    weights: Weights
    adapter: str | None
    is_tempered: bool
    """Whether the server reports log-probs after temperature and constraints."""

    @property
    def version(self) -> int:
        return self.weights.version

    @property
    def model_name(self) -> str:
        return self.vocabulary.name

    def submit(
        self, prompt: Sequence[int], params: SamplingParams, watcher: Watcher | None = None
    ) -> asyncio.Future[Sample]:
        request, server = Request(self.vocabulary, self.weights, prompt, params, watcher), self.server
        if (params.temperature and (params.top_k > 0 or params.top_p < 1)) or (watcher and watcher.top):
            raise InputError(f"top_k, top_p and top_logprobs can't be used with {server.name}")
        if 0 < params.temperature < MIN_TEMPERATURE:
            raise InputError(f"{server.name} takes a temperature of 0, or of {MIN_TEMPERATURE} or more")
        if not self.is_tempered and (params.temperature not in (0, 1) or request.allowed):
            raise InputError(
                f"the log-probs of {server.name} ignore temperature and constraints. Start it "
                f"{server.tempered_logprobs_advice}."
            )
        return asyncio.ensure_future(self._complete(request))

    async def _complete(self, request: Request) -> Sample:
        """Under a constraint it requests one token at a time, since the trainer needs each token's allowed set."""
        redraws = Counter[int]()
        while not request.stop_reason:
            allowed, most = request.allowed, self.server.max_allowed
            if allowed and len(allowed) > most:
                raise InputError(
                    f"a constraint allows {len(allowed)} tokens at one place, and {self.server.name} can be limited to "
                    f"{f'at most {most}' if most else 'no set'}. Drop the constraint, or the engine section."
                )
            generate_request = GenerateRequest(
                request.tokens,
                1 if allowed else min(MAX_TOKENS_AT_ONCE, request.max_length - len(request.tokens)),
                request.params.temperature,
                request.random.getrandbits(31),
                sorted(request.stop_ids),
                request.stop_strings,
                list(allowed) if allowed else None,
                self.adapter,
            )
            if not (tokens := await self.server.generate(generate_request)):
                raise SapwoodError(f"{self.server.name} gave no token. Its log may say why.")
            for length, token in enumerate(tokens, start=len(request.tokens)):
                # Once a thought has been closed, what the server sampled next no longer follows.
                if request.stop_reason or len(request.tokens) != length or request.allowed is not allowed:
                    break
                if (known := self.vocabulary.known_tokens) and token.id not in known:
                    redraws[length] += 1  # a server can't be told to leave the id out, so it is asked again from here
                    if redraws[length] == MAX_REDRAWS:
                        raise SapwoodError(f"{self.server.name} keeps sampling the id {token.id}, which has no token")
                    break
                request.accept(token, allowed)
        return request.sample()

    async def compute_logprobs(self, prompt: Sequence[int]) -> list[float | None]:
        tokens = self.vocabulary.token_array(prompt, "the prompt").tolist()
        return [None, *await self.server.score(tokens, self.adapter)] if len(tokens) > 1 else [None] * len(tokens)

    def clear_cache(self) -> None:
        """Nothing to do: the server's cache is keyed by the adapter's name, and each version has a new one."""


class RemoteEngine:
    """One server, which holds one weight version at a time. Weights are sent to it as files in `folder`."""

    def __init__(self, config: EngineConfig, url: str, vocabulary: Vocabulary, folder: Path) -> None:
        self._server, self._vocabulary, self._folder = SERVERS[config.name](url, config), vocabulary, folder
        self._is_collocated, self._is_asleep = config.collocated, False
        self._loaded: RemoteSampler | None = None
        self._verifier = SyncVerifier(self._server, vocabulary, config.max_probe_gap or "auto")
        self._verified: RemoteSampler | None = None

    async def start(self) -> None:
        """Lowers the vocabulary's context to the server's, which refuses a request that could run past it."""
        vocabulary = self._vocabulary
        if (context := await self._server.connect()) and context < vocabulary.context:
            log.info("%s holds %d tokens, so prompts and replies are limited to that.", self._server.name, context)
            vocabulary.context = context
        # A low temperature makes the top token nearly certain, unless the server reports log-probs before temperature.
        prompt = vocabulary.tokenizer.encode("The", add_special_tokens=False)
        (plain,), (cooled,) = [await self._server.generate(GenerateRequest(prompt, 1, t)) for t in (0, MIN_TEMPERATURE)]
        self._is_tempered = cooled.logprob > 0.98 * plain.logprob
        await self._set_asleep(True)

    @asynccontextmanager
    async def serving(self, weights: Weights) -> AsyncIterator[RemoteSampler]:
        await self._set_asleep(False)
        loaded = self._loaded
        if not loaded or loaded.weights.key != weights.key:
            await self._unload()
            if weights.probe:
                await self._verifier.before_loading(weights.probe)
            self._loaded = loaded = await self._load(weights)
        if weights.probe and loaded is not self._verified:
            await self._verifier.verify(weights, weights.probe, loaded.adapter)
            self._verified = loaded
        yield loaded
        await self._set_asleep(True)

    async def _load(self, weights: Weights) -> RemoteSampler:
        if weights.lora and weights.lora.parameters:
            raise InputError(
                f"{self._server.name} can't be sent an adapter on {weights.lora.parameters[0][1]}, which it might drop "
                "in silence. Set model.lora_experts and model.lora_routers to false, and merge any such adapter "
                "that the run starts from. Or drop the engine section."
            )
        name = f"sapwood-{weights.version}-{uuid.uuid4().hex[:12]}"
        self._files = self._folder / name
        self._files.mkdir(parents=True)
        try:
            if weights.lora:
                write_weights(weights, self._files, self._vocabulary.name)
                await self._server.load_adapter(name, self._files)
            else:
                write_full(self._vocabulary.name, weights, self._files)
                await self._server.load_weights(self._files)
        except BaseException:
            self._remove_files()
            raise
        adapter, label = name if weights.lora else None, Weights(weights.name, weights.version, {})
        return RemoteSampler(self._server, self._vocabulary, label, adapter, self._is_tempered)

    async def _unload(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded:
            self._remove_files()
            if loaded.adapter:
                await self._server.unload_adapter(loaded.adapter)

    def _remove_files(self) -> None:
        shutil.rmtree(self._files, ignore_errors=True)
        with suppress(OSError):
            self._folder.rmdir()

    async def _set_asleep(self, is_asleep: bool) -> None:
        if self._is_collocated and is_asleep != self._is_asleep:
            await self._server.set_asleep(is_asleep)
            self._is_asleep = is_asleep

    async def close(self) -> None:
        """Leaves the server awake, with no adapter of ours. Full weights stay as they were last loaded."""
        for cleanup in (partial(self._set_asleep, False), self._unload):
            with suppress(SapwoodError):  # the server's failure may be why the run is ending
                await cleanup()
        await self._server.close()
