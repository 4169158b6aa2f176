"""URLs and listening sockets. It needs only the standard library at import, so a robot's computer can use it."""

import errno
import ipaddress
import socket
from typing import TYPE_CHECKING

from sapwood.core.errors import InputError

if TYPE_CHECKING:
    import httpx


def parse_url(url: str) -> "httpx.URL":
    import httpx  # not at the top: most configs are checked without it

    try:
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) < 2**16:
            return parsed
    except (httpx.InvalidURL, ValueError):
        pass
    raise InputError("a URL is written like http://localhost:8114")


def shown_url(url: str) -> str:
    """The URL for display, without the credentials, query and fragment, which may hold a secret."""
    return str(parse_url(url).copy_with(userinfo=b"", query=None, fragment=None)).rstrip("/")


def below(url: str, path: str) -> "httpx.URL":
    """Appends `path` to the URL's path, and keeps its query."""
    base = parse_url(url)
    return base.copy_with(path=base.path.rstrip("/") + path)


def is_loopback(host: str) -> bool:
    """Checks the text with no DNS lookup, since what a name resolves to can change between the check and the use."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listen(host: str, port: int) -> socket.socket:
    """Opens a listening TCP socket. Port 0 picks a free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        is_taken = getattr(error, "errno", None) == errno.EADDRINUSE
        advice = ". Stop what is using it, or choose another port." if is_taken else ""
        raise InputError(f"can't listen on {host} port {port}: {reason}{advice}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    """The URL at which this machine can reach `listener`."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
