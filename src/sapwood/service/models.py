"""The models served on the OpenAI routes: base models, jobs' checkpoints and Tinker checkpoints."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fastapi import Request

from sapwood.api.generation import in_prompt_thread
from sapwood.api.openai_requests import ChatRequest, SamplingRequest
from sapwood.chat.prompt import Prompt
from sapwood.chat.template import ChatTemplate
from sapwood.chat.token_limit import TokenLimit
from sapwood.chat.turn import Turn
from sapwood.config.model import ModelConfig
from sapwood.core.errors import suggest
from sapwood.core.records import Sample, SamplingParams, Watcher
from sapwood.net.server import ApiError
from sapwood.runs.saved_model import Prompting, SavedModel
from sapwood.service.engine_thread import DEFAULT_MAX_TOKENS, GREEDY_TEMPERATURE, EngineThread, ModelSource
from sapwood.service.job_queue import JobQueue, model_id
from sapwood.service.settings import Settings
from sapwood.service.store import ACTION_POLICY
from sapwood.service.tinker.checkpoint_store import SCHEME, CheckpointStore, TinkerPath

if TYPE_CHECKING:
    from sapwood.engine.sampler.sampling_client import SamplingClient

MAX_TEMPLATES = 32


@dataclass
class _ServedModel:
    name: str
    template: ChatTemplate
    sampler: "SamplingClient"
    engine: EngineThread

    def settings(self, request: SamplingRequest) -> SamplingParams:
        request.refuse_unsupported()
        default = 16
        if isinstance(request, ChatRequest):
            default = DEFAULT_MAX_TOKENS + (request.thinking_budget or self.template.thinking_budget or 0)
        return SamplingParams(
            max_tokens=request.max_completion_tokens or request.max_tokens or default,
            temperature=request.temperature if request.top_p and request.temperature > GREEDY_TEMPERATURE else 0,
            top_k=request.top_k,
            top_p=request.top_p or 1.0,
            stop=request.stop,
        )

    async def prepare(self, turn: Turn) -> Prompt:
        return await in_prompt_thread(self.template.prepare, turn)

    async def sample(self, prompt: Prompt, params: SamplingParams, watcher: Watcher | None) -> Sample:
        self.engine.check_length("the prompt", len(prompt.tokens))
        await self.sampler.model.grammars.prepare(params)  # a new grammar is tried off the engine thread

        async def submit() -> Sample:
            return await self.sampler.submit(prompt.tokens, params, watcher)

        return await self.engine.run(submit())


class Models:
    def __init__(self, settings: Settings, engine: EngineThread, jobs: JobQueue, store: CheckpointStore) -> None:
        self._settings, self._engine, self._jobs, self._store = settings, engine, jobs, store
        self._offered = engine.offered
        short = {Path(name).name: name for name in reversed(self._offered or ()) if Path(name).is_absolute()}
        self._bases = short | {name: name for name in self._offered or ()}
        """Maps a requested name to a base model. A local model can also be requested by its folder's basename."""
        self._samples = 0
        self._templates: dict[tuple[str, Hashable, int | None], ChatTemplate] = {}
        """A checkpoint is prompted as its run was, so each has its own."""

    def model_names(self, request: Request) -> list[str]:
        return [*(self._offered or ()), *(name for name in self._job_models() if name.startswith("rl:"))]

    def require_model(self, request: Request, name: str) -> None:
        if name not in self._bases:
            self._find(name)

    @asynccontextmanager
    async def responder(self, request: Request, model: str | None, samples: int) -> AsyncIterator[_ServedModel]:
        limit = self._settings.max_samples
        if self._samples and self._samples + samples > limit:
            raise ApiError(429, f"{self._samples} completions are under way, and the limit is {limit} (--max-samples)")
        self._samples += samples
        try:
            name = model or (self._offered or [ModelConfig.model_fields["name"].default])[0]
            base = self._bases.get(name)
            source = ModelSource(base) if base else await asyncio.to_thread(self._find, name)
            yield await self._engine.call(self._open, name, source)
        finally:
            self._samples -= samples

    def _job_models(self, only: str | None = None) -> dict[str, tuple[str, Path]]:
        """Maps each checkpoint's ids and path to (base model, path). `only` skips jobs that can't match that name."""
        found: dict[str, tuple[str, Path]] = {}
        for job in self._jobs.store.newest():
            is_wanted = only is None or job.id in only or only.startswith(job.run_folder)
            if is_wanted and job.model != ACTION_POLICY and self._engine.offers(job.model):
                for step, path in self._jobs.checkpoints(job).items():
                    final = [model_id(job)] if job.status == "succeeded" and step == job.steps else []
                    found |= dict.fromkeys([*final, model_id(job, step), str(path)], (job.model, path))
        return found

    def _find(self, name: str) -> ModelSource:
        if name.startswith(SCHEME):
            if self._engine.offers((source := self._store.source(TinkerPath.parse(name))).base):
                return source
        elif found := self._job_models(name).get(name):
            base, checkpoint = found
            return ModelSource(base, checkpoint, partial(SavedModel.find, checkpoint))
        elif self._offered is None and not name.startswith("rl:"):
            return ModelSource(ModelConfig.parse({"name": name}).name)
        hint = "Trained weights are served if their base model is offered." if name.startswith(("rl:", SCHEME)) else ""
        hint = hint or suggest(name, self._offered or ())
        raise ApiError(404, f"there is no model {name!r}. {hint}", "model_not_found")

    def _open(self, name: str, source: ModelSource) -> _ServedModel:
        sampler = self._engine.sampler(source)
        model, size = sampler.model, sampler.image_size if source.find else self._settings.image_size
        if (key := (source.base, source.key, size)) not in self._templates:
            prompting = source.find().prompting if source.find else Prompting()
            self._templates[key] = template = prompting.template(model, size)
            template.token_limit = TokenLimit(self._settings.max_prompt_tokens, "--max-prompt-tokens")
            if len(self._templates) > MAX_TEMPLATES:
                del self._templates[next(iter(self._templates))]
        return _ServedModel(name, self._templates[key], sampler, self._engine)
