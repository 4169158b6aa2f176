"""The inference routes. The service mounts them over its models, and a run over its episodes."""

import re

from fastapi import APIRouter, Request, Response

from sapwood.api.body import Json
from sapwood.api.completions import complete
from sapwood.api.generation import ModelHost, chat_prompt
from sapwood.api.messages_reply import MessageWriter
from sapwood.api.messages_request import MessagesRequest
from sapwood.api.openai_requests import ChatRequest, CompletionRequest
from sapwood.api.responses_reply import ResponseWriter
from sapwood.api.responses_request import ResponsesRequest
from sapwood.net.server import ApiError

_ROUTES = re.compile(r"/v1/((chat/completions|completions|responses|messages|messages/count_tokens)/?|models(/.*)?)")
_SUPPORTED = (
    "Of OpenAI's API, it has POST /v1/chat/completions, POST /v1/responses, POST /v1/completions and GET /v1/models. "
    "Of Anthropic's, it has POST /v1/messages and POST /v1/messages/count_tokens."
)


def inference_routes(host: ModelHost) -> APIRouter:
    router = APIRouter(tags=["inference"])

    @router.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatRequest, request: Request) -> Response:
        return complete(host, request, body)

    @router.post("/v1/completions")
    async def create_completion(body: CompletionRequest, request: Request) -> Response:
        return complete(host, request, body)

    @router.post("/v1/responses")
    async def create_response(body: ResponsesRequest, request: Request) -> Response:
        return ResponseWriter(body).answer(host, request)

    @router.post("/v1/messages")
    async def create_message(body: MessagesRequest, request: Request) -> Response:
        return MessageWriter(body).answer(host, request)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: MessagesRequest, request: Request) -> Json:
        chat = body.chat_request()
        async with host.responder(request, chat.model, 0) as responder:
            return {"input_tokens": len((await chat_prompt(responder, chat)).tokens)}

    @router.get("/v1/models")
    def list_models(request: Request) -> Json:
        return {"object": "list", "data": [_model(name) for name in host.model_names(request)]}

    @router.get("/v1/models/{name:path}")
    def get_model(name: str, request: Request) -> Json:
        host.require_model(request, name)
        return _model(name)

    return router


def refuse_other_routes(path: str) -> None:
    """For a server's guard, which runs before a body is read: the routes for files and audio aren't sent JSON."""
    if path.startswith("/v1/v1/"):
        raise ApiError(404, "the path has /v1 twice. Anthropic's clients take a base URL without it.", "unknown_url")
    if path.startswith("/v1/") and not _ROUTES.fullmatch(path):
        raise ApiError(404, f"Sapwood doesn't support {path[:100]}. {_SUPPORTED}", "unknown_url")


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "sapwood"}
