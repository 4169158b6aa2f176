"""The HTTP routes of vLLM and SGLang. Token ids go in and come out, so no text is tokenized twice."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from sapwood.config.cluster import EngineConfig
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.records import Token
from sapwood.net.addresses import shown_url
from sapwood.net.client import ConnectionPool, HttpClient, HttpReply, TimedOutError, UnreachableError
from sapwood.net.keys import checked_key
from sapwood.system.progress import note_progress

MAX_CONNECTIONS = 512
ADVICE = "Check engine.url and engine.timeout_seconds."


@dataclass(frozen=True)
class GenerateRequest:
    tokens: Sequence[int]
    max_tokens: int
    temperature: float
    seed: int = 0
    stop_ids: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    allowed: Sequence[int] | None = None
    adapter: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The options that both engines name alike. Filters are turned off, or the model's defaults would apply."""
        filters = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
        stops = {"stop": list(self.stop_strings), "stop_token_ids": list(self.stop_ids)}
        return {"temperature": self.temperature, **filters, **stops, "ignore_eos": not self.stop_ids}


class EngineServer(ABC):
    max_allowed: ClassVar[int]
    """The most allowed token ids that the server accepts in one request."""
    lora_prefix: ClassVar[str] = ""
    tempered_logprobs_advice: ClassVar[str]
    key_advice: ClassVar[str] = "Give its key as engine.api_key."
    flags: ClassVar[dict[str, str]]
    """What a server must be started with for a route to work."""

    def __init__(self, url: str, config: EngineConfig) -> None:
        self.name, self._is_collocated = f"{config.name} at {shown_url(url)}", config.collocated
        self._pool, key = ConnectionPool(MAX_CONNECTIONS, idle_seconds=0), checked_key(config.api_key, "engine.api_key")
        self._seconds, self._last_reply = config.timeout_seconds, 0.0
        self._http = HttpClient(self.name, url, key, advice=ADVICE, pool=self._pool)

    async def _while_answering(self, route: str, request: Coroutine[Any, Any, HttpReply]) -> HttpReply:
        """A request may queue at the server for any time, as long as the server goes on answering others."""
        task, began = asyncio.create_task(request), time.monotonic()
        try:
            while (left := max(began, self._last_reply) + self._seconds - time.monotonic()) > 0:
                if (await asyncio.wait([task], timeout=left))[0]:
                    self._last_reply = time.monotonic()
                    note_progress()
                    return task.result()
        finally:
            task.cancel()
        raise TimedOutError(f"{self.name} has not answered {route} within {self._seconds:g} s. {ADVICE}")

    async def call(self, route: str, body: Any = None, method: str = "POST", query: str = "") -> Any:
        try:
            reply = await self._while_answering(route, self._http.request(method, route, body, query))
        except UnreachableError as error:
            is_wrong_url = method == "GET" and not isinstance(error, TimedOutError)  # only the first contact is a GET
            raise (InputError if is_wrong_url else SapwoodError)(str(error)) from None
        if not reply.is_ok:
            advice = f" It must be started with {self.flags[route]}." if route in self.flags else ""
            advice = f" {self.key_advice}" if reply.status in (401, 403) else advice
            kind = InputError if reply.status < 500 else SapwoodError
            raise kind(f"{self.name} answered {route} with {reply.summary}.{advice}")
        return reply.json

    async def close(self) -> None:
        await self._pool.aclose()

    @abstractmethod
    async def connect(self) -> int | None:
        """Returns the most tokens that a sequence may have, if the server says."""

    @abstractmethod
    async def generate(self, request: GenerateRequest) -> list[Token]: ...

    @abstractmethod
    async def score(self, tokens: Sequence[int], adapter: str | None) -> list[float]:
        """The log-prob of each token after the first."""

    @abstractmethod
    async def load_weights(self, folder: Path) -> None:
        """Loads full weights from `folder`, and empties the server's prefix cache."""

    @abstractmethod
    async def set_asleep(self, is_asleep: bool) -> None:
        """Puts the server to sleep, which releases its GPU memory, or wakes it."""

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self.call(f"{self.lora_prefix}/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self.call(f"{self.lora_prefix}/unload_lora_adapter", {"lora_name": name})


class Vllm(EngineServer):
    max_allowed, lora_prefix = 1024, "/v1"
    tempered_logprobs_advice = "with --logprobs-mode processed_logprobs"
    flags: ClassVar[dict[str, str]] = {
        "/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank that fits",
        "/collective_rpc": "VLLM_SERVER_DEV_MODE=1",
        "/sleep": "VLLM_SERVER_DEV_MODE=1 and --enable-sleep-mode",
        "/wake_up": "VLLM_SERVER_DEV_MODE=1 and --enable-sleep-mode",
    }

    async def connect(self) -> int | None:
        base = (await self.call("/v1/models", method="GET"))["data"][0]
        self._base = base["id"]
        if self._is_collocated:  # a run that was killed leaves it asleep
            await self.set_asleep(False)
        return base.get("max_model_len")

    async def _complete(self, tokens: Sequence[int], adapter: str | None, options: dict[str, Any]) -> Any:
        body = {"model": adapter or self._base, "prompt": list(tokens), **options}
        return (await self.call("/v1/completions", body))["choices"][0]

    async def generate(self, request: GenerateRequest) -> list[Token]:
        options = {"max_tokens": request.max_tokens, "seed": request.seed, "allowed_token_ids": request.allowed}
        options |= {"logprobs": 0, "return_token_ids": True, "watermarking": False}
        choice = await self._complete(request.tokens, request.adapter, request.options | options)
        return [Token(*pair) for pair in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)]

    async def score(self, tokens: Sequence[int], adapter: str | None) -> list[float]:
        found = (await self._complete(tokens, adapter, {"max_tokens": 1, "prompt_logprobs": 0}))["prompt_logprobs"]
        return [entry[str(token)]["logprob"] for token, entry in zip(tokens[1:], found[1:], strict=True)]

    async def load_weights(self, folder: Path) -> None:
        await self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        if not (await self.call("/reset_prefix_cache") or {}).get("success", True):
            raise SapwoodError(f"{self.name} kept its prefix cache after a weight update. Is something else using it?")

    async def set_asleep(self, is_asleep: bool) -> None:
        await (self.call("/sleep", query="level=1") if is_asleep else self.call("/wake_up"))


class Sglang(EngineServer):
    max_allowed = 0
    tempered_logprobs_advice = "without SGLANG_RETURN_ORIGINAL_LOGPROB"
    key_advice = "It must be started with --admin-api-key, and that key given as engine.api_key."
    flags: ClassVar[dict[str, str]] = {
        "/load_lora_adapter": "--enable-lora, --lora-target-modules all and a --max-lora-rank that fits",
    }

    async def connect(self) -> int | None:
        info = await self.call("/server_info", method="GET")
        # Asleep, it would silently keep its memory without the first flag, and lose its weights without the second.
        if self._is_collocated and not (info.get("enable_memory_saver") and info.get("enable_weights_cpu_backup")):
            raise InputError(f"{self.name} must be started with --enable-memory-saver --enable-weights-cpu-backup")
        await self.set_asleep(False)  # harmless when it is awake, so it serves to test the admin key
        return info.get("max_req_input_len")  # a little under its context. A reply's next request is a prompt too

    async def _generate(self, tokens: Sequence[int], adapter: str | None, options: dict[str, Any], start: int) -> Any:
        body = {"input_ids": list(tokens), "sampling_params": options, "lora_path": adapter}
        return (await self.call("/generate", body | {"return_logprob": True, "logprob_start_len": start}))["meta_info"]

    async def generate(self, request: GenerateRequest) -> list[Token]:
        options = request.options | {"max_new_tokens": request.max_tokens, "sampling_seed": request.seed}
        stops = list(request.stop_strings)[:32]  # we check every stop ourselves
        options |= {"stop": stops, "watermark": {"enabled": False}}
        found = await self._generate(request.tokens, request.adapter, options, -1)
        return [Token(token, logprob) for logprob, token, _ in found["output_token_logprobs"]]

    async def score(self, tokens: Sequence[int], adapter: str | None) -> list[float]:
        found = await self._generate(tokens, adapter, {"max_new_tokens": 0, "temperature": 1.0}, 0)
        return [logprob for logprob, *_ in found["input_token_logprobs"][1:]]

    async def load_weights(self, folder: Path) -> None:
        await self.call("/update_weights_from_disk", {"model_path": str(folder)})

    async def set_asleep(self, is_asleep: bool) -> None:
        await self.call("/release_memory_occupation" if is_asleep else "/resume_memory_occupation", {})


SERVERS: dict[str, type[EngineServer]] = {"vllm": Vllm, "sglang": Sglang}
