"""Tinker's routes for sessions, training and sampling."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response

from sapwood.core.errors import InputError
from sapwood.net.server import ApiError
from sapwood.service.engine_thread import EngineThread
from sapwood.service.settings import Settings
from sapwood.service.tinker import bodies, sampling, wire
from sapwood.service.tinker.checkpoint_store import CheckpointStore
from sapwood.service.tinker.futures import Futures, Result
from sapwood.service.tinker.operations import Operations
from sapwood.service.tinker.run_routes import Json, run_routes
from sapwood.service.tinker.sessions import Sessions, Trainer

log = logging.getLogger(__name__)

PREFIX = "/api/v1"
PROTOBUF_PATH = f"{PREFIX}/forward_backward"
BODY_LIMITS = {PROTOBUF_PATH: 64_000_000, f"{PREFIX}/asample": 8_000_000}
MAX_SAMPLES = 4096
SWEEP_SECONDS = 1
SWEEPS_PER_TIDY = 600


def tinker_routes(settings: Settings, engine: EngineThread, store: CheckpointStore) -> APIRouter:
    sessions, futures = Sessions(settings), Futures()
    operations = Operations(settings, engine, sessions, store)

    async def sweep() -> None:
        for number in count(1):
            await asyncio.sleep(SWEEP_SECONDS)
            sessions.sweep()
            futures.sweep()
            if number % SWEEPS_PER_TIDY == 0:
                await tidy()

    async def tidy() -> None:
        try:
            await engine.call(store.tidy)
        except OSError as error:
            log.warning("Can't tidy Tinker's checkpoints: %s", error)

    @asynccontextmanager
    async def sweeping(_: FastAPI) -> AsyncIterator[None]:
        await tidy()
        task = asyncio.create_task(sweep())
        yield
        task.cancel()

    router = APIRouter(prefix=PREFIX, include_in_schema=False, lifespan=sweeping)
    _session_routes(router, settings, engine, sessions)
    _work_routes(router, engine, sessions, futures, operations)
    run_routes(router, engine, sessions, store)

    @router.api_route("/{route:path}", methods=["GET", "POST", "PUT", "DELETE"])
    async def unsupported(route: str, request: Request) -> None:
        asked = f"{request.method} /{route[:200]}"
        raise ApiError(404, f"Sapwood doesn't support Tinker's {asked}. See docs/guides/tinker.md.")

    return router


def _session_routes(router: APIRouter, settings: Settings, engine: EngineThread, sessions: Sessions) -> None:
    @router.post("/client/config")
    async def client_config() -> Json:
        """Has the client send a batch's chunks in order, and limit its samples in flight, as each holds a socket."""
        return {"parallel_fwdbwd_chunks": False, "sample_max_concurrent_requests": settings.max_samples}

    @router.post("/client/dynamic_config")
    async def dynamic_config() -> Json:
        return {"sample_cancel_enabled": True}

    @router.post("/telemetry")
    async def ignored() -> Json:
        return {"status": "accepted"}

    @router.get("/healthz")
    async def healthz() -> Json:
        return {"status": "ok"}

    @router.get("/get_server_capabilities")
    async def capabilities() -> Json:
        models = [{"model_name": name, "trainable": True, "sampleable": True} for name in engine.offered or ()]
        return {"supported_models": models}

    @router.post("/create_session")
    async def create_session() -> Json:
        return {"session_id": sessions.begin()}

    @router.post("/session_heartbeat")
    async def heartbeat(body: bodies.SessionRequest) -> Json:
        try:
            sessions.of(body.session_id)
        except InputError as error:
            raise ApiError(410, str(error)) from None
        return {}

    @router.post("/sessions/{id}/finish")
    async def finish(id: str) -> Json:
        sessions.end(id)
        return {}

    @router.post("/get_info")
    async def get_info(body: bodies.ModelRequest) -> Json:
        trainer = sessions.trainer(body.model_id)
        arch = trainer.client.model.config.model_type
        data = {"model_name": trainer.base, "tokenizer_id": trainer.base, "arch": arch}
        adapter = {"is_lora": True, "lora_rank": trainer.rank}
        return {"model_id": trainer.id, "model_name": trainer.base, "model_data": data, **adapter}

    @router.get("/samplers/{id}")
    async def get_sampler(id: str) -> Json:
        sampler = sessions.sampler(id)
        return {"sampler_id": id, "base_model": sampler.source.base, "model_path": sampler.path}


def _work_routes(
    router: APIRouter, engine: EngineThread, sessions: Sessions, futures: Futures, operations: Operations
) -> None:
    def submit_in_order(body: Any, operation: Callable[[Trainer, Any], Awaitable[Result]]) -> Json:
        return futures.submit(f"{body.model_id}/{body.seq_id}", partial(operations.run_in_order, body, operation))

    @router.post("/create_model")
    async def create_model(body: bodies.CreateModel) -> Json:
        return futures.submit(body.model_id, partial(operations.create_model, body))

    @router.post("/load_weights")
    async def load_weights(body: bodies.LoadWeights) -> Json:
        return futures.submit(body.model_id, partial(operations.load_weights, body))

    @router.post("/forward_backward")
    async def forward_backward(request: Request) -> Json:
        return submit_in_order(wire.read_pass(await request.body()), operations.run_pass)

    @router.post("/optim_step")
    async def optim_step(body: bodies.OptimStep) -> Json:
        return submit_in_order(body, operations.optim_step)

    @router.post("/save_weights")
    async def save_weights(body: bodies.Save) -> Json:
        return submit_in_order(body, operations.save)

    @router.post("/save_weights_for_sampler")
    async def save_weights_for_sampler(body: bodies.SaveForSampler) -> Json:
        return submit_in_order(body, operations.save_for_sampler)

    @router.post("/save_weights_external")
    async def save_weights_external(body: bodies.Operation) -> Json:
        return submit_in_order(body, operations.save_external)

    @router.post("/create_sampling_session")
    async def create_sampling_session(body: bodies.CreateSampler) -> Json:
        return {"sampling_session_id": await operations.create_sampler(body)}

    @router.post("/asample")
    async def asample(body: bodies.SampleRequest) -> Json:
        id = f"{body.sampling_session_id}/{body.seq_id}"
        if not 1 <= body.num_samples <= MAX_SAMPLES:  # refused here, since the reply lists an id for each sample
            raise InputError(f"num_samples must be from 1 to {MAX_SAMPLES}, not {body.num_samples}")
        ids = [f"{id}/{number}" for number in range(body.num_samples)]
        work = partial(sampling.sample, engine, sessions, body)
        return futures.submit(id, work, is_sample=True) | {"sample_sequence_ids": ids}

    @router.post("/cancel_future")
    async def cancel_future(request_id: bodies.OnlyField) -> Json:
        futures.cancel_sample(request_id)
        return {}

    @router.post("/retrieve_future")
    async def retrieve_future(request_id: bodies.OnlyField) -> Response:
        return await futures.retrieve(request_id)
