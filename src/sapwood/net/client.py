"""The HTTP client for all of Sapwood. Its errors name the server and the cause, and never contain a key."""

import asyncio
import json
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from http.cookiejar import CookieJar
from ssl import SSLContext
from typing import Any

import httpx

from sapwood.core.errors import SapwoodError
from sapwood.net.addresses import below, is_loopback, parse_url
from sapwood.net.keys import scrub

_tls = cache(httpx.create_ssl_context)  # making one reads every certificate


class UnreachableError(SapwoodError):
    """The server gave no answer, so the request may or may not have taken effect."""


class TimedOutError(UnreachableError):
    pass


@dataclass(frozen=True)
class HttpReply:
    status: int
    content: bytes
    secrets: Sequence[str | None] = field(default=(), repr=False)

    @property
    def is_ok(self) -> bool:
        return 200 <= self.status < 300

    @cached_property
    def json(self) -> Any:
        """None if the body is not JSON."""
        try:
            return json.loads(self.content)
        except (ValueError, RecursionError):
            return None

    @property
    def summary(self) -> str:
        """The status and the start of the body, for a message."""
        return f"{self.status}: {scrub(self.content[:2000].decode(errors='replace'), *self.secrets)}".removesuffix(": ")


class ConnectionPool:
    """Connections for one event loop. They expire early: servers often close idle ones at 5 s, which races a reuse."""

    def __init__(self, size: int | None = None, idle_seconds: float = 2.0) -> None:
        self._room = asyncio.Semaphore(size) if size else nullcontext()
        self._options: dict[str, Any] = {"limits": httpx.Limits(keepalive_expiry=idle_seconds), "cookies": CookieJar()}
        self._clients, self._idle_seconds = set[httpx.AsyncClient](), idle_seconds
        self._idle: dict[tuple[bool, SSLContext], deque[tuple[httpx.AsyncClient, float]]] = {}
        """Each with the time that it was returned, oldest first."""

    @asynccontextmanager
    async def client(self, trust_env: bool, verify: SSLContext) -> AsyncIterator[httpx.AsyncClient]:
        """Lends one for a single request. httpx's own pool looks at all its connections each time, which is slow."""
        async with self._room:
            idle = self._idle.setdefault((trust_env, verify), deque())
            while idle and time.monotonic() - idle[0][1] > self._idle_seconds:
                await (expired := idle.popleft()[0]).aclose()
                self._clients.discard(expired)
            client = idle.pop()[0] if idle else httpx.AsyncClient(trust_env=trust_env, verify=verify, **self._options)
            self._clients.add(client)
            try:
                yield client
            finally:
                idle.append((client, time.monotonic()))

    async def aclose(self) -> None:
        self._idle = {}
        while self._clients:
            await self._clients.pop().aclose()


@dataclass(frozen=True)
class HttpClient:
    """Sends requests to one server. A route is appended to the path of `url`, whose query is kept."""

    name: str
    """The server's name in error messages."""
    url: str = field(repr=False)
    key: str | None = field(default=None, repr=False)
    key_header: str = "Authorization"
    timeout_seconds: float | None = None
    connect_seconds: float | None = None
    """By default `timeout_seconds`."""
    advice: str = ""
    """Appended to the error message when the server doesn't answer."""
    headers: Mapping[str, str] = field(default_factory=dict)
    pool: ConnectionPool | None = None
    """Without a pool, each request opens its own connection."""

    async def request(
        self, method: str, route: str, body: Any = None, query: Any = None, max_bytes: float = math.inf
    ) -> HttpReply:
        async with aclosing(ConnectionPool()) as own, (self.pool or own).client(**self._transport) as client:
            content = bytearray()
            with self._wrap_errors(route):
                async with client.stream(method, json=body, **self._options(route, query)) as response:
                    async for chunk in response.aiter_bytes():
                        content += chunk
                        if len(content) > max_bytes:
                            return HttpReply(response.status_code, f"a reply of over {max_bytes / 1e6:g} MB".encode())
        return HttpReply(response.status_code, bytes(content), [self.key])

    def request_blocking(self, method: str, route: str, body: Any = None, query: Any = None) -> HttpReply:
        with self._wrap_errors(route):
            got = httpx.request(method, json=body, **self._transport, **self._options(route, query))
        return HttpReply(got.status_code, got.content, [self.key])

    def post_retrying(self, route: str, body: Any, pauses: Sequence[float]) -> HttpReply:
        """POSTs, and retries after each of `pauses` while the server is unreachable or answers 429 or 5xx."""
        for seconds in pauses:
            with suppress(UnreachableError):
                if (reply := self.request_blocking("POST", route, body)).status != 429 and reply.status < 500:
                    return reply
            time.sleep(seconds)
        return self.request_blocking("POST", route, body)

    @property
    def _transport(self) -> dict[str, Any]:
        """`HTTP_PROXY` and the related variables never apply to loopback addresses. `SSL_CERT_FILE` does, for HTTPS."""
        is_proxied = not is_loopback((url := parse_url(self.url)).host)
        return {"trust_env": is_proxied, "verify": _tls(trust_env=is_proxied or url.scheme == "https")}

    def _options(self, route: str, query: Any) -> dict[str, Any]:
        url = below(self.url, route) if route else parse_url(self.url)
        key = f"Bearer {self.key}" if self.key_header == "Authorization" else self.key
        return {
            "url": url.copy_merge_params(query) if query else url,
            "headers": {**self.headers, **({self.key_header: key} if self.key else {})},
            "timeout": httpx.Timeout(
                self.timeout_seconds, connect=self.connect_seconds or self.timeout_seconds, pool=None
            ),
        }

    @contextmanager
    def _wrap_errors(self, route: str) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            cause = f"can't be reached ({scrub(f'{type(error).__name__}: {error}'.removesuffix(': '), self.key)})"
            if self.timeout_seconds and isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
                cause = f"has not answered {route or 'a request'} within {self.timeout_seconds:g} s"
            kind = TimedOutError if isinstance(error, httpx.TimeoutException) else UnreachableError
            raise kind(f"{self.name} {cause}. {self.advice}".strip()) from None
