"""The handlers of the Tinker requests that create, train or save a model."""

from __future__ import annotations

import secrets
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

from sapwood.config.model import ModelConfig
from sapwood.core.errors import InputError, suggest
from sapwood.core.records import AdamParams
from sapwood.service.engine_thread import EngineThread, ModelSource
from sapwood.service.settings import Settings
from sapwood.service.tinker import bodies
from sapwood.service.tinker.checkpoint_store import SAMPLER, STATE, CheckpointStore, Label, TinkerPath, expiry
from sapwood.service.tinker.futures import Result
from sapwood.service.tinker.sampling import sampler_id
from sapwood.service.tinker.sessions import SamplerEntry, Sessions, Trainer

if TYPE_CHECKING:
    from sapwood.engine.trainer.training_client import TrainingClient

MAX_RANK = 512
LORA_ALPHA = 32.0
"""Tinker's requests don't carry it. The learning rates in tinker-cookbook assume this value."""


class Operations:
    def __init__(self, settings: Settings, engine: EngineThread, sessions: Sessions, store: CheckpointStore) -> None:
        self._settings, self._engine, self._sessions, self._store = settings, engine, sessions, store
        self._creating = 0

    def _offered(self, base: str) -> str:
        """Checks that a base model is offered. A `:suffix`, which picks a variant on hosted Tinker, is dropped."""
        name = base if base in (self._engine.offered or ()) else base.partition(":")[0]
        if not self._engine.offers(name):
            hint = suggest(name, self._engine.offered or ())
            raise InputError(f"the model {name[:200]!r} is not offered. Start `sapwood serve --model NAME`. {hint}")
        return name

    def _source(self, path: str, base: str | None) -> ModelSource:
        source = self._store.source(TinkerPath.parse(path))
        if self._offered(source.base) != self._offered(base or source.base):
            raise InputError(f"{path} was trained from {source.base}, not {base}")
        return source

    async def create_sampler(self, body: bodies.CreateSampler) -> str:
        session, id = self._sessions.of(body.session_id), sampler_id(body.session_id, body.sampling_session_seq_id)
        if not (body.model_path or body.base_model):
            raise InputError("give base_model or model_path")
        if id not in session.samplers:
            path, base = body.model_path, body.base_model
            source = self._source(path, base) if path else ModelSource(self._offered(base or ""))
            loaded = await self._engine.call(self._engine.sampler, source) if path else None  # before any overwrite
            session.add_sampler(id, SamplerEntry(source, path, loaded))
        return id

    async def create_model(self, body: bodies.CreateModel) -> Result:
        if not (lora := body.lora_config) or not 1 <= lora.rank <= MAX_RANK:
            raise InputError(f"a model needs a LoRA rank from 1 to {MAX_RANK}")
        section = {"name": self._offered(body.base_model), "lora_rank": lora.rank, "lora_alpha": LORA_ALPHA}
        section |= {"lora_attention": lora.train_attn, "lora_mlp": lora.train_mlp, "lora_head": lora.train_unembed}
        return await self._add_trainer(body, section, secrets.randbits(63) if lora.seed is None else lora.seed)

    async def load_weights(self, body: bodies.LoadWeights) -> Result:
        place = TinkerPath.parse(body.path)
        self._source(body.path, body.base_model)
        if body.optimizer and place.kind != STATE:
            raise InputError(f"{place} has no optimizer state. Use create_training_client_from_state, or save_state.")

        def restore(client: TrainingClient) -> None:
            (client.load_state if body.optimizer else client.start_from)(self._store.open(place).checkpoint)

        return await self._add_trainer(body, self._store.run(place.run).model, 0, restore)

    async def _add_trainer(
        self,
        body: bodies.NewModel,
        section: dict[str, Any],
        seed: int,
        restore: Callable[[TrainingClient], None] = lambda _: None,
    ) -> Result:
        session, config = self._sessions.of(body.session_id), ModelConfig.parse(section)
        limit = self._settings.max_trainers
        if body.optimizer_config and body.optimizer_config.type != "adamw":
            raise InputError(f"the optimizer {body.optimizer_config.type!r} is not supported. Use adamw.")

        def make() -> TrainingClient:
            from sapwood.text.factories import new_client

            restore(client := new_client(self._engine.sampler(ModelSource(config.name)).model, config, seed=seed))
            self._store.add_run(body.model_id, section, body.user_metadata)
            return client

        if body.model_id not in session.trainers:
            if len(self._sessions.trainers()) + self._creating >= limit:
                raise InputError(
                    f"the service holds {limit} models, which is its limit (--max-trainers). Close a ServiceClient, or "
                    f"wait until a dead one has been silent for {self._settings.session_seconds:g} s."
                )
            self._creating += 1
            try:
                client = await self._engine.call(make)
            finally:
                self._creating -= 1
            session.trainers[body.model_id] = Trainer(body.model_id, config.name, config.lora_rank, client)
        return {"model_id": body.model_id}

    async def run_in_order(self, body: Any, operation: Callable[[Trainer, Any], Awaitable[Result]]) -> Result:
        trainer = self._sessions.trainer(body.model_id)
        async with trainer.queue.turn(body.seq_id):
            return await operation(trainer, body)

    async def run_pass(self, trainer: Trainer, request: Any) -> Result:
        from sapwood.service.tinker.forward_backward import run_pass  # which imports torch

        return await self._engine.call(run_pass, self._engine, trainer.client, request)

    async def optim_step(self, trainer: Trainer, body: bodies.OptimStep) -> Result:
        known = {field.name for field in fields(AdamParams)}
        if not all(name in known and isinstance(value, int | float) for name, value in body.params.items()):
            raise InputError(f"only AdamParams is supported, with numbers for {', '.join(sorted(known))}")
        norm = await self._engine.call(trainer.client.optim_step, AdamParams(**body.params))
        return {"metrics": {"unclipped_grad_l2:mean": norm}}

    async def save(self, trainer: Trainer, body: bodies.Save, kind: str = STATE) -> Result:
        place = TinkerPath(trainer.id, kind, uuid.uuid4().hex if body.path is None else body.path)
        label = Label(time=time.time(), user_metadata=body.user_metadata, expires=expiry(body.ttl_seconds))
        write = partial(trainer.client.save_state, optimizer=kind == STATE)
        await self._engine.call(self._store.save, place, trainer.client.version, write, label, body.overwrite)
        return {"path": str(place)}

    async def save_for_sampler(self, trainer: Trainer, body: bodies.SaveForSampler) -> Result:
        if body.kind not in ("snapshot", "inflight"):
            raise InputError(f"a sampling client's kind must be snapshot or inflight, not {body.kind[:80]!r}")
        if body.path is not None or body.sampling_session_seq_id is None:
            result = await self.save(trainer, body, SAMPLER)
        else:
            id = sampler_id(trainer.id, body.sampling_session_seq_id)
            snapshot = await self._engine.call(trainer.client.save_weights_and_get_sampling_client)
            self._sessions.add_snapshot(trainer, id, snapshot, body.kind == "inflight")
            result = {"sampling_session_id": id}
        # Otherwise the KV cache would keep the entries of every earlier weight version until it was full.
        await self._engine.call(lambda: self._engine.sampler(ModelSource(trainer.base)).clear_cache())
        return result

    async def save_external(self, trainer: Trainer, body: bodies.Operation) -> Result:
        raise InputError("save_weights_external is not supported. Save, and then run `sapwood export tinker://...`.")
