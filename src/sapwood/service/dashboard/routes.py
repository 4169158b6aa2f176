"""The dashboard's routes. They are read-only and internal to the page, with no compatibility guarantee."""

import asyncio
import json
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Query, Response
from fastapi.responses import FileResponse, HTMLResponse, RedirectResponse
from starlette.datastructures import Headers

from sapwood.core.errors import NotFoundError
from sapwood.net.addresses import is_loopback
from sapwood.net.server import ApiError, new_app, require_key, serve_until_signalled
from sapwood.runs.rollouts import Kind
from sapwood.service.dashboard import episodes, html_page, search
from sapwood.service.dashboard.mistakes import mistakes
from sapwood.service.dashboard.overview import Entry, incomparable, overview, runs_under, summary

PREFIX = "/ui/"


def dashboard_routes(entries: Callable[[], list[Entry]]) -> APIRouter:
    """Every route is sync, so FastAPI runs it in its thread pool."""
    router = APIRouter(include_in_schema=False)

    def entry(id: str) -> Entry:
        """Finds a run by id. The id is never joined to a path, so it can't reach other folders."""
        if found := next((each for each in entries() if each.id == id), None):
            return found
        raise NotFoundError(f"there is no run {id!r}")

    @router.get("/")
    def root() -> Response:
        return RedirectResponse(PREFIX.lstrip("/"))

    @router.get(PREFIX)
    def page() -> Response:
        policy = f"{html_page.POLICY}; script-src 'self'; connect-src 'self'; frame-ancestors 'none'"
        scripts = '<script src="chart.js" defer></script><script src="app.js" defer></script>'
        return HTMLResponse(html_page.page("", scripts), headers={"Content-Security-Policy": policy})

    @router.get(PREFIX + "chart.js")
    def library() -> Response:
        return FileResponse(html_page.library_path(), headers={"Cache-Control": "private, max-age=86400"})

    @router.get(PREFIX + "app.js")
    def app() -> Response:
        return Response(html_page.script("runs", "episodes", "app"), media_type="text/javascript")

    @router.get(PREFIX + "api/runs")
    def list_runs() -> Response:
        runs = map(summary, entries())
        return _json(sorted(runs, key=lambda run: (run["state"] not in ("running", "queued"), _age(run))))

    @router.get(PREFIX + "api/incomparable")
    def get_incomparable(id: Annotated[list[str], Query()]) -> Response:
        return _json(incomparable(list(map(entry, id))))

    @router.get(PREFIX + "api/run")
    def get_run(id: str, every: bool = True) -> Response:
        return _json(overview(entry(id), every))

    @router.get(PREFIX + "api/mistakes")
    def get_mistakes(id: str) -> Response:
        return _json(mistakes(entry(id).run))

    @router.get(PREFIX + "api/episodes")
    def find_episodes(query: Annotated[search.Query, Query()]) -> Response:
        return _json(search.search(entry(query.id).run, query))

    @router.get(PREFIX + "api/group")
    def get_group(id: str, kind: Kind, step: int, group: int) -> Response:
        return _json(episodes.group(entry(id).run, kind, step, group))

    @router.get(PREFIX + "api/gif")
    def get_gif(id: str, step: int, number: int) -> Response:
        if not (path := entry(id).run.gif_path(step, number)).is_file():
            raise NotFoundError(f"step {step} has no GIF {number}")
        return FileResponse(path)

    return router


def _age(run: episodes.Json) -> float:
    """A sort key, newest first. Running runs all tie, or their rows would swap at every step."""
    return 0 if run["state"] == "running" else -run.get("changed", 0)


def _json(content: object) -> Response:
    return Response(json.dumps(content), media_type="application/json", headers={"Cache-Control": "no-store"})


def serve(folder: Path, listener: socket.socket, key: str | None) -> None:
    def guard(path: str, headers: Headers) -> int:
        if key:
            require_key(key, headers, from_browser=True)
        elif not is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or ""):
            # Otherwise any web page could read the runs, by pointing its own name at this machine (DNS rebinding).
            raise ApiError(403, "with no key, open this as localhost or 127.0.0.1. For other names, give --host.")
        return 0

    app = new_app("Sapwood", guard)
    app.include_router(dashboard_routes(partial(runs_under, folder)))
    asyncio.run(serve_until_signalled(app, listener))
