"""How a request shows that it has the key."""

import base64
from contextlib import suppress

from starlette.datastructures import Headers

from sapwood.net.addresses import same_key
from sapwood.net.server import ApiError


def require_key(key: str, headers: Headers, from_browser: bool, how: str = "`Authorization: Bearer KEY`") -> None:
    """A browser can only send it as a password. It then does so unasked, so that opens only routes that read."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    given = value.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
    if scheme.lower() == "basic" and from_browser:
        with suppress(ValueError):
            given = base64.b64decode(value).decode().partition(":")[2]
    if not same_key(given, key):
        challenge = 'Basic realm="Any name, and the key as the password"' if from_browser else "Bearer"
        message = f"the key is missing or wrong. Give the service's as {'the password' if from_browser else how}."
        raise ApiError(401, message, "invalid_api_key", headers={"WWW-Authenticate": challenge})
