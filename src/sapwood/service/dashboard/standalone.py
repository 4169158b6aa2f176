"""The server of `sapwood ui`: the dashboard over a folder, with no jobs and no model."""

import asyncio
import socket
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from sapwood.net.addresses import is_loopback
from sapwood.net.server import ApiError, new_app, serve_until_signalled
from sapwood.service.access import require_key
from sapwood.service.dashboard.catalog import runs_under
from sapwood.service.dashboard.routes import dashboard_routes


def serve(folder: Path, listener: socket.socket, key: str | None) -> None:
    def guard(path: str, headers: Headers) -> int:
        if key:
            require_key(key, headers, from_browser=True)
        elif not is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or ""):
            # Otherwise any web page could read the runs, by pointing its own name at this machine.
            raise ApiError(403, "with no key, open this as localhost or 127.0.0.1. For other names, give --host.")
        return 0

    app = new_app("Sapwood", guard)
    app.include_router(dashboard_routes(partial(runs_under, folder)))
    asyncio.run(serve_until_signalled(app, listener))
