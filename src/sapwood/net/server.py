"""The base of Sapwood's HTTP servers: errors in each client's format, request size limits, and uvicorn."""

import asyncio
import base64
import json
import re
import resource
import socket
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

import pydantic_core
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Lifespan, Message, Receive, Scope, Send

from sapwood.core.errors import InputError, NotFoundError, PromptTooLongError, SapwoodError
from sapwood.net.connections import ConnectionLimits, LimitedConnection
from sapwood.net.keys import same_key
from sapwood.system.signals import stop_signals

MAX_BODY_BYTES = 4_000_000
MAX_IMAGE_BYTES = 16_000_000
"""How much a chat request's images, as data URLs, may add to its body size limit."""
_USUAL_LIMITS = ConnectionLimits()
_BASE64_SOURCE = re.compile(rb'"data"\s*:\s*"[A-Za-z0-9+/=\\]*"')
_IMAGES = {
    "/chat/completions": re.compile(rb'"url"\s*:\s*"data:[^"]*"'),
    "/responses": re.compile(rb'"image_url"\s*:\s*"data:[^"]*"'),
    "/messages": _BASE64_SOURCE,
    "/messages/count_tokens": _BASE64_SOURCE,
}
"""How an image appears in a body, by the end of the route's path."""
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = _ERROR_TYPES | {404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_PATH = re.compile(r"(/r/[^/]+)?/v1/messages(/.*)?")


class ApiError(SapwoodError):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers = headers or ({"Retry-After": "1"} if status == 429 else None)

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Converts an exception to the error that the client sees. An unexpected one reveals only its type."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail, headers=error.headers)
        if isinstance(error, RequestValidationError):
            faults = [(_field_path(fault["loc"][1:]), fault["msg"]) for fault in error.errors()[:3]]
            text = "; ".join(f"{place or 'the body'}: {fault.removeprefix('Value error, ')}" for place, fault in faults)
            return cls(400, text, param=faults[0][0] or None)
        if isinstance(error, NotFoundError):
            return cls(404, str(error), "not_found")
        if isinstance(error, InputError):
            return cls(400, str(error), "context_length_exceeded" if isinstance(error, PromptTooLongError) else None)
        return cls(500, str(error) if isinstance(error, SapwoodError) else f"internal error: {type(error).__name__}")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        """The code is where Anthropic's client looks for one, and also where it is in OpenAI's format."""
        kind = "api_error" if self.status >= 500 else _ANTHROPIC_ERROR_TYPES.get(self.status, "invalid_request_error")
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": str(self), "code": self.code} | details}

    def response(self, scope: Scope) -> Response:
        """In the format that the request's client reads."""
        is_anthropic = _ANTHROPIC_PATH.fullmatch(scope["path"]) or "anthropic-version" in Headers(scope=scope)
        body = self.anthropic_body if is_anthropic else self.body
        return Response(json.dumps(body), self.status, self.headers, "application/json")


def _field_path(location: Sequence[str | int]) -> str:
    """A validation error's dotted field path, without the names that pydantic gives to a union's members."""
    return ".".join(part for part in map(str, location) if re.fullmatch(r"(?!str$|int$)[a-z0-9_]+", part))


Guard = Callable[[str, Headers], int]
"""Sees a request's path and headers before its body is read. It raises an `ApiError`, or gives the body's limit."""


def new_app(
    title: str,
    guard: Guard = lambda *_: MAX_BODY_BYTES,
    docs: bool = False,
    lifespan: Lifespan[FastAPI] | None = None,
    binary_paths: Collection[str] = (),
) -> FastAPI:
    async def handle(request: Request, error: Exception) -> Response:
        return ApiError.of(error).response(request.scope)

    handled = (SapwoodError, HTTPException, RequestValidationError, Exception)
    app = FastAPI(
        title=title,
        openapi_url="/openapi.json" if docs else None,
        redoc_url=None,
        lifespan=lifespan,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(handled, handle),
    )
    app.add_middleware(BodyLimitMiddleware, guard=guard, binary_paths=binary_paths)
    return app


class BodyLimitMiddleware:
    """Accepts a body only if it is within its size limit and is strict JSON, whatever its Content-Type says."""

    def __init__(self, app: ASGIApp, guard: Guard, binary_paths: Collection[str]) -> None:
        self._app, self._guard, self._binary_paths = app, guard, binary_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = MutableHeaders(scope=scope)
        try:
            limit = self._guard(scope["path"], headers)
            images = next((pattern for end, pattern in _IMAGES.items() if scope["path"].endswith(end)), None)
            body = await _read(receive, headers, limit + (MAX_IMAGE_BYTES if images else 0))
            if images and len(body) > limit and len(images.sub(b"", body)) > limit:
                raise ApiError(413, f"without its images, the body is over this route's limit of {limit / 1e6:g} MB")
            if scope["path"] not in self._binary_paths:
                _require_json(body)
                headers["content-type"] = "application/json"
        except ApiError as error:
            return await error.response(scope)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)


async def _read(receive: Receive, headers: Headers, limit: int) -> bytes:
    body, more = bytearray(), True
    while more:
        if int(headers.get("content-length", 0)) <= limit:
            if (message := await receive())["type"] == "http.disconnect":  # a part of a body must not be acted on
                raise ApiError(400, "the connection closed before the body's end")
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) <= limit:
                continue
        raise ApiError(413, f"the body is over this route's limit of {limit / 1e6:g} MB")
    return bytes(body)


def _require_json(body: bytes) -> None:
    try:
        pydantic_core.from_json(body or b"null", allow_inf_nan=False)  # it refuses lone surrogates and deep nesting too
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Installs no signal handlers, leaving them to the program that runs the server."""
        yield


def allow_open_files(count: int) -> None:
    """Raises this process's limit, which is usually 1,024 or less, as far towards `count` as the system lets it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count, hard)), hard))


@asynccontextmanager
async def serving(
    app: ASGIApp, listener: socket.socket, limits: ConnectionLimits = _USUAL_LIMITS, keep_alive: bool = True
) -> AsyncIterator[None]:
    """Serves on the running loop. It logs no request, since a path may hold an episode's token."""
    config = uvicorn.Config(
        app,
        http=partial(LimitedConnection, limits),  # type: ignore[arg-type]
        log_config=None,
        log_level="error",
        access_log=False,
        ws="none",
        proxy_headers=False,
        headers=[] if keep_alive else [("connection", "close")],
        timeout_keep_alive=3600,  # a shorter one would run out during an update, and close what a client then reuses
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task


async def serve_until_signalled(
    app: ASGIApp, listener: socket.socket, limits: ConnectionLimits = _USUAL_LIMITS
) -> None:
    """Serves until Ctrl-C, SIGTERM or a hang-up."""
    stop = asyncio.Event()
    if threading.current_thread() is threading.main_thread():
        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(app, listener, limits):
        await stop.wait()


def require_key(key: str, headers: Headers, from_browser: bool, how: str = "`Authorization: Bearer KEY`") -> None:
    """Checks the API key. Basic auth is only for read-only browser routes, as browsers resend it automatically."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    given = value.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
    if scheme.lower() == "basic" and from_browser:
        with suppress(ValueError):
            given = base64.b64decode(value).decode().partition(":")[2]
    if not same_key(given, key):
        challenge = 'Basic realm="Any name, and the key as the password"' if from_browser else "Bearer"
        message = f"the service's key is missing or wrong. Give it as {'the password' if from_browser else how}."
        raise ApiError(401, message, "invalid_api_key", headers={"WWW-Authenticate": challenge})
