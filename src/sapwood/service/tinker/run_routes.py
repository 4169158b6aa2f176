"""Tinker's routes that list, describe and delete runs and checkpoints."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query

from sapwood.core.errors import InputError
from sapwood.service.engine_thread import EngineThread
from sapwood.service.tinker import bodies
from sapwood.service.tinker.checkpoint_store import SAMPLER, STATE, CheckpointStore, Label, TinkerPath
from sapwood.service.tinker.sessions import Sessions

Json = dict[str, Any]
Count = Annotated[int, Query(ge=0)]
Item = TypeVar("Item")


def run_routes(router: APIRouter, engine: EngineThread, sessions: Sessions, store: CheckpointStore) -> None:
    """Read-only routes are sync, so FastAPI runs them in its thread pool. Writes run on the engine thread."""

    def checkpoint(saved: tuple[TinkerPath, Label]) -> Json:
        place, label = saved
        size = None
        with suppress(OSError, InputError):  # it may have been deleted since it was listed
            size = sum(file.stat().st_size for file in store.folder(place).iterdir())
        return {
            "checkpoint_id": f"{place.kind}/{place.name}",
            "checkpoint_type": "training" if place.kind == STATE else "sampler",
            "tinker_path": str(place),
            "time": _date(label.time),
            "expires_at": label.expires and _date(label.expires),
            "size_bytes": size,
            "user_metadata": label.user_metadata,
        }

    @router.get("/training_runs/{run}")
    def get_run(run: str) -> Json:
        record, saved = store.run(run), store.checkpoints(run)
        state, sampler = (next((x for x in saved.items() if x[0].kind == kind), None) for kind in (STATE, SAMPLER))
        return _adapter(record.model) | {
            "training_run_id": run,
            "model_owner": "sapwood",
            "last_request_time": _date(max([record.time, *(label.time for label in saved.values())])),
            "last_checkpoint": state and checkpoint(state),
            "last_sampler_checkpoint": sampler and checkpoint(sampler),
            "user_metadata": record.user_metadata,
        }

    @router.get("/training_runs")
    def list_runs(limit: Count = 20, offset: Count = 0) -> Json:
        return _page("training_runs", list(store.runs()), get_run, limit, offset)

    @router.get("/training_runs/{run}/checkpoints")
    def list_checkpoints(run: str) -> Json:
        return {"checkpoints": list(map(checkpoint, store.checkpoints(run).items()))}

    @router.get("/checkpoints")
    def list_all_checkpoints(limit: Count = 100, offset: Count = 0) -> Json:
        saved = [pair for run in store.runs() for pair in store.checkpoints(run).items()]
        return _page("checkpoints", sorted(saved, key=lambda pair: -pair[1].time), checkpoint, limit, offset)

    @router.post("/weights_info")
    def weights_info(tinker_path: bodies.OnlyField) -> Json:
        store.label(place := TinkerPath.parse(tinker_path))
        model = store.run(place.run).model
        parts = {"train_attn": "lora_attention", "train_mlp": "lora_mlp", "train_unembed": "lora_head"}
        return _adapter(model) | {theirs: model[ours] for theirs, ours in parts.items()}

    @router.put("/training_runs/{run}/checkpoints/{kind}/{name}/ttl")
    async def set_ttl(run: str, kind: str, name: str, body: bodies.Ttl) -> Json:
        await engine.call(store.set_ttl, TinkerPath(run, kind, name), body.ttl_seconds)
        return {}

    @router.delete("/training_runs/{run}/checkpoints/{kind}/{name}")
    async def delete_checkpoint(run: str, kind: str, name: str) -> Json:
        await engine.call(store.delete, TinkerPath(run, kind, name))
        return {}

    @router.delete("/training_runs/{run}")
    async def delete_run(run: str) -> Json:
        await engine.call(store.delete_run, run)
        sessions.drop_trainer(run)
        return {}


def _adapter(model: Json) -> Json:
    return {"base_model": model["name"], "is_lora": True, "lora_rank": model["lora_rank"]}


def _page(name: str, items: Sequence[Item], describe: Callable[[Item], Json], limit: int, offset: int) -> Json:
    cursor = {"offset": offset, "limit": limit, "total_count": len(items)}
    return {name: list(map(describe, items[offset : offset + limit])), "cursor": cursor}


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
