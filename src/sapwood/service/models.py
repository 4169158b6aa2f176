"""The models served on the inference routes: base models, exports, jobs' checkpoints and Tinker checkpoints."""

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
from sapwood.commands.exported_model import ExportedModel, is_export
from sapwood.config.model import ModelConfig
from sapwood.config.peft_adapter import is_adapter
from sapwood.core.errors import suggest
from sapwood.core.records import Sample, SamplingParams, Watcher
from sapwood.net.server import ApiError
from sapwood.runs.export_record import RECORD_FILE
from sapwood.runs.prompting import Prompting
from sapwood.runs.saved_model import SavedModel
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
    stored: Prompting
    """What an export gives a chat that doesn't say. It is empty for any other model."""
    is_as_trained: bool = False
    """Whether this request's chat asks for the kind of reply that the stored cap and stop strings were made for."""

    def settings(self, request: SamplingRequest) -> SamplingParams:
        request.refuse_unsupported()
        default, stored = 16, self.stored
        if isinstance(request, ChatRequest):
            default = DEFAULT_MAX_TOKENS + (request.thinking_budget or self.template.thinking_budget or 0)
            default = (stored.max_tokens or default) if self.is_as_trained else max(stored.max_tokens or 0, default)
        return SamplingParams(
            max_tokens=request.max_completion_tokens or request.max_tokens or default,
            temperature=request.temperature if request.top_p and request.temperature > GREEDY_TEMPERATURE else 0,
            top_k=request.top_k,
            top_p=request.top_p or 1.0,
            stop=request.stop or (stored.stops if self.is_as_trained else ()),
        )

    async def prepare(self, turn: Turn) -> Prompt:
        stored = self.stored
        is_freed, has_new_tools = stored.choices and turn.choices == (), turn.tools and stored.rows
        has_new_options = not turn.options.items() <= stored.chat.template_options.items()
        thinks_otherwise = has_new_options or turn.thinking_budget not in (None, stored.thinking_budget)
        self.is_as_trained = not (is_freed or has_new_tools or thinks_otherwise or turn.schema)
        return await in_prompt_thread(self.template.prepare, stored.completed(turn))

    async def sample(self, prompt: Prompt, params: SamplingParams, watcher: Watcher | None) -> Sample:
        self.engine.check_length("the prompt", len(prompt.tokens))
        await self.sampler.model.grammars.prepare(params)  # a new grammar is tried off the engine thread

        async def submit() -> Sample:
            return await self.sampler.submit(prompt.tokens, params, watcher)

        return await self.engine.run(submit())


def source_of(name: str) -> ModelSource:
    """A hub id or a folder. An export's settings are read now, so that a fault in them shows before any request."""
    folder = Path(name)
    if not (folder.is_absolute() and is_export(folder) and (is_adapter(folder) or (folder / RECORD_FILE).exists())):
        return ModelSource(name)
    export = ExportedModel.open(folder)
    return ModelSource(export.config.name, folder, lambda: export)


class Models:
    def __init__(self, settings: Settings, engine: EngineThread, jobs: JobQueue, store: CheckpointStore) -> None:
        self._settings, self._engine, self._jobs, self._store = settings, engine, jobs, store
        self._offered = engine.offered
        sources = {name: source_of(name) for name in self._offered or ()}
        short = {Path(name).name: sources[name] for name in reversed(sources) if Path(name).is_absolute()}
        self._sources = short | sources
        """The offered models, by the names they are requested by. A local one also has its folder's basename."""
        self._samples = 0
        self._templates: dict[tuple[str, Hashable], tuple[ChatTemplate, Prompting]] = {}
        """A checkpoint is prompted as its run was, so each has its own."""

    def model_names(self, request: Request) -> list[str]:
        return [*(self._offered or ()), *(name for name in self._job_models() if name.startswith("rl:"))]

    def require_model(self, request: Request, name: str) -> None:
        if name not in self._sources:
            self._find(name)

    @asynccontextmanager
    async def responder(self, request: Request, model: str | None, samples: int) -> AsyncIterator[_ServedModel]:
        limit = self._settings.max_samples
        if self._samples and self._samples + samples > limit:
            raise ApiError(429, f"{self._samples} completions are under way, and the limit is {limit} (--max-samples)")
        self._samples += samples
        try:
            name = model or (self._offered or [ModelConfig.model_fields["name"].default])[0]
            source = self._sources.get(name) or await asyncio.to_thread(self._find, name)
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
            return source_of(ModelConfig.parse({"name": name}).name)
        hint = "Trained weights are served if their base model is offered." if name.startswith(("rl:", SCHEME)) else ""
        hint = hint or suggest(name, self._offered or ())
        raise ApiError(404, f"there is no model {name!r}. {hint}", "model_not_found")

    def _open(self, name: str, source: ModelSource) -> _ServedModel:
        sampler = self._engine.sampler(source)
        if (key := (source.base, source.key)) not in self._templates:
            found = source.find() if source.find else None
            prompting = found.prompting if found else Prompting()
            is_checkpoint = isinstance(found, SavedModel)
            size = sampler.image_size if is_checkpoint else prompting.image_size or self._settings.image_size
            template = prompting.template(sampler.model, size)
            template.token_limit = TokenLimit(self._settings.max_prompt_tokens, "--max-prompt-tokens")
            self._templates[key] = template, Prompting() if is_checkpoint else prompting
            if len(self._templates) > MAX_TEMPLATES:
                del self._templates[next(iter(self._templates))]
        template, stored = self._templates[key]
        return _ServedModel(name, template, sampler, self._engine, stored)
