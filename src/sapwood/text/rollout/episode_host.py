"""Serves each episode's policy over HTTP, under a token that lasts only as long as the episode."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from sapwood.api.answer import STREAM_ERROR
from sapwood.api.openai_requests import SamplingRequest
from sapwood.api.routes import inference_routes, refuse_other_routes
from sapwood.chat.prompt import Prompt
from sapwood.chat.turn import Turn
from sapwood.core.records import Sample, SamplingParams, Watcher
from sapwood.net.server import MAX_BODY_BYTES, ApiError, new_app
from sapwood.text.rollout.policy import Policy

_TOKEN_PREFIX = re.compile(r"/r/([^/]+)")
_ROUTE_IN_QUERY = re.compile(
    rb"(chat/completions|completions|models|responses|embeddings|messages|messages/count_tokens)([?&]beta=true)?$"
)


async def _poll_sockets() -> None:
    """Yields to the event loop a few times, so it reads what reached its sockets while a decode step blocked it."""
    for _ in range(8):
        await asyncio.sleep(0)


@dataclass(eq=False)
class Unanswered:
    """A request from the task app whose response has not been fully sent."""

    refusal: dict[str, Any] | None = None
    """The error that the app got instead, even in mid-stream. In every dialect it has a `message` and a `code`."""
    was_streaming: bool = False
    is_over: bool = False


class Session:
    """Answers one episode's requests, and tracks those that are unanswered."""

    def __init__(self, policy: Policy) -> None:
        self.name = policy.model_name
        self.template = policy.template
        self.token = secrets.token_urlsafe(24)
        self.unanswered: list[Unanswered] = []
        """A failed request is dropped from this list when the app sends another."""
        self._policy = policy
        self._sampling: set[asyncio.Task[Sample]] = set()
        self._is_over = False

    def settings(self, request: SamplingRequest) -> SamplingParams:
        """Uses the run's sampling parameters, since an app that sets temperature 0 would make a group identical."""
        run = self._policy.params
        cap = min(request.max_completion_tokens or request.max_tokens or run.max_tokens, run.max_tokens)
        return replace(run, max_tokens=cap, stop=[*run.stops, *SamplingParams(stop=request.stop).stops])

    async def prepare(self, turn: Turn) -> Prompt:
        return self._policy.prepare(turn)

    async def sample(self, prompt: Prompt, params: SamplingParams, watcher: Watcher | None) -> Sample:
        if not self._is_over:
            self._sampling.add(task := asyncio.create_task(self._policy.sample(prompt, params, watcher)))
            try:
                return await task
            except asyncio.CancelledError:
                if not self._is_over:
                    raise
        raise ApiError(410, "this episode is over")

    async def last_unanswered(self) -> Unanswered | None:
        await _poll_sockets()
        return self.unanswered[-1] if self.unanswered else None

    def close(self) -> None:
        self._is_over = True
        for task in self._sampling:
            task.cancel()


class EpisodeHost:
    """An ASGI app. It watches each exchange, since a reward means nothing if the app never got the model's reply."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._app = new_app("Sapwood rollouts", self._guard)
        self._app.include_router(inference_routes(self), prefix="/r/{token}")

    @contextmanager
    def session(self, policy: Policy) -> Iterator[Session]:
        session = Session(policy)
        self._sessions[session.token] = session
        try:
            yield session
        finally:
            self._sessions.pop(session.token).close()

    def model_names(self, request: Request) -> list[str]:
        return [self._find(request.path_params["token"]).name]

    def require_model(self, request: Request, name: str) -> None:
        """Any name means the episode's policy."""

    @asynccontextmanager
    async def responder(self, request: Request, model: str | None, samples: int) -> AsyncIterator[Session]:
        yield self._find(request.path_params["token"])

    def _guard(self, path: str, headers: Headers) -> int:
        if (found := _TOKEN_PREFIX.match(path)) is None:
            raise ApiError(404, "this port serves only the routes below an episode's inference_url")
        self._find(found[1])
        refuse_other_routes(path[found.end() :])
        return MAX_BODY_BYTES

    def _find(self, token: str) -> Session:
        if (session := self._sessions.get(token)) is None:
            raise ApiError(401, "no running episode has this token", "invalid_api_key")
        return session

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = _TOKEN_PREFIX.match(scope.get("path", ""))
        if found is None or (session := self._sessions.get(found[1])) is None:
            return await self._app(scope, receive, send)
        # The openai client, like plain concatenation, puts the route after the query.
        if route := _ROUTE_IN_QUERY.search(scope["query_string"].replace(b"%2F", b"/")):
            scope = {**scope, "path": f"{found[0]}/v1/{route[1].decode()}", "query_string": b""}
        if scope["method"] != "POST" or scope["path"].endswith("/count_tokens"):  # it asks for no reply
            return await self._app(scope, receive, send)
        return await self._watch(session, scope, receive, send)

    async def _watch(self, session: Session, scope: Scope, receive: Receive, send: Send) -> None:
        request, status, has_left = Unanswered(), 0, False
        session.unanswered = [*(earlier for earlier in session.unanswered if not earlier.is_over), request]

        async def tracked_receive() -> Message:
            nonlocal has_left
            message = await receive()
            has_left |= message["type"] == "http.disconnect"
            return message

        async def tracked_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                await _poll_sockets()  # the app may have disconnected during the decode step for this reply
            elif has_left:
                return
            elif status != 200:
                request.refusal = json.loads(message["body"] or "{}").get("error") or {"message": f"status {status}"}
            elif error := message.get(STREAM_ERROR):
                request.refusal = error.body["error"]
            elif message.get("more_body"):
                request.was_streaming = True
            else:
                session.unanswered.remove(request)
            await send(message)

        try:
            await self._app(scope, tracked_receive, tracked_send)
        finally:
            request.is_over = True
