"""`InferenceClient`: chat with a base model, or with what a job has trained."""

from collections.abc import Mapping, Sequence
from typing import Any

import httpx

from sapwood.core.errors import InputError
from sapwood.sdk.connection import Connection


class InferenceClient:
    """With no `base_url` or `SAPWOOD_URL`, the service is embedded."""

    def __init__(self, api_key: str | None = None, base_url: str | None = None) -> None:
        self._connection = Connection.to(base_url, api_key)

    async def create_chat_completion(
        self, model: str, messages: Sequence[Mapping[str, Any]], **options: Any
    ) -> dict[str, Any]:
        """`options` are the other keys of OpenAI's request."""
        if options.get("stream"):
            raise InputError("InferenceClient returns whole replies. To stream, use the openai package.")
        if not model:  # as from a job that failed. The service would answer with its base model.
            raise InputError(f"model must be a model's name or a job's model_id, not {model!r}")
        body = {"model": model, "messages": list(messages), **options}
        try:
            async with httpx.AsyncClient(**self._connection.client_settings()) as client:
                return self._connection.checked(await client.post("/v1/chat/completions", json=body)).json()
        except httpx.TransportError as error:
            raise self._connection.unreachable(error) from None
