"""Assembles the service: its routes, authentication and background threads."""

import asyncio
import socket
from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from starlette.datastructures import Headers

from sapwood.api.routes import inference_routes, refuse_other_routes
from sapwood.net.connections import ConnectionLimits
from sapwood.net.server import allow_open_files, new_app, require_key, serve_until_signalled
from sapwood.service import job_routes
from sapwood.service.dashboard import routes as dashboard
from sapwood.service.dashboard.overview import runs_of
from sapwood.service.engine_thread import EngineThread
from sapwood.service.job_queue import JobQueue
from sapwood.service.models import Models
from sapwood.service.settings import Settings
from sapwood.service.tinker import routes as tinker
from sapwood.service.tinker.checkpoint_store import CheckpointStore
from sapwood.system.secrets import remember_secrets

MAX_BODY_BYTES = 1_000_000
SPARE_FILES = 1024
_PAGES = ("/", "/ui", "/docs", "/openapi.json")


def serve(settings: Settings, listener: socket.socket, greeting: str | None) -> None:
    """Serves until Ctrl-C or SIGTERM, and then waits for running jobs to save."""
    allow_open_files(2 * settings.max_connections + SPARE_FILES)  # each long poll holds a socket
    limits = ConnectionLimits(max_connections=settings.max_connections)
    remember_secrets([settings.key])
    engine = EngineThread(settings)
    jobs = JobQueue(settings, before_each=engine.clear_caches)
    with jobs.running(), engine.running():
        if greeting:
            print(greeting, flush=True)
        asyncio.run(serve_until_signalled(build_app(settings, jobs, engine), listener, limits))


def build_app(settings: Settings, jobs: JobQueue, engine: EngineThread) -> FastAPI:
    def guard(path: str, headers: Headers) -> int:
        if path == "/health":
            return 0
        how = "TINKER_API_KEY" if path.startswith(tinker.PREFIX) else "`Authorization: Bearer KEY`"
        require_key(settings.key, headers, path in _PAGES or path.startswith(dashboard.PREFIX), how)
        refuse_other_routes(path)
        in_base64 = int(settings.max_upload_mb * 1e6 * 4 / 3)
        return tinker.BODY_LIMITS.get(path, MAX_BODY_BYTES) + (in_base64 if path == job_routes.PREFIX else 0)

    app = new_app("Sapwood", guard, docs=True, binary_paths=[tinker.PROTOBUF_PATH])
    app.version = version("sapwood")

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    store = CheckpointStore(settings.data_dir)
    documents_the_key = Depends(HTTPBearer(auto_error=False))
    for router in (job_routes.job_routes(jobs), inference_routes(Models(settings, engine, jobs, store))):
        app.include_router(router, dependencies=[documents_the_key])
    app.include_router(tinker.tinker_routes(settings, engine, store))
    app.include_router(dashboard.dashboard_routes(lambda: runs_of(jobs)))
    return app
