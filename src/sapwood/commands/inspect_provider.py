"""Sapwood as an Inspect AI model provider: `inspect eval task.py --model sapwood/RUN`, and `eval.inspect`."""

import asyncio
import math
import os
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

import inspect_ai
from inspect_ai.model import (
    ContentReasoning,
    ContentText,
    GenerateConfig,
    ModelAPI,
    ModelOutput,
    ModelUsage,
    get_model,
    modelapi,
)
from inspect_ai.util._display import init_display_type

from sapwood.config.schema import Config
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.records import Metrics, SamplingParams, derive_seed
from sapwood.runs.prompting import Prompting
from sapwood.runs.saved_model import SavedModel

if TYPE_CHECKING:
    from sapwood.engine.sampler.sampling_client import SamplingClient

MAX_CONNECTIONS = 64

_in_memory: dict[str, tuple["SamplingClient", Prompting]] = {}
"""Samplers being evaluated, by model name. Inspect logs a model's arguments, so a sampler can't be passed as one."""


class SapwoodAPI(ModelAPI):
    """The model's name is a run folder or a checkpoint. It is greedy unless the task sets a temperature."""

    def __init__(
        self, model_name: str, base_url: str | None = None, api_key: str | None = None, config: Any = None
    ) -> None:
        super().__init__(model_name, base_url, api_key, [], config or GenerateConfig())
        self._sampler, prompting = _in_memory.get(model_name) or _open(model_name)
        self._template = prompting.template(self._sampler.model)

    def max_connections(self) -> int:
        return MAX_CONNECTIONS

    async def generate(self, input: list[Any], tools: list[Any], tool_choice: Any, config: Any) -> ModelOutput:
        has_media = any(part.type != "text" for m in input if isinstance(m.content, list) for part in m.content)
        if tools or has_media or config.response_schema or (config.num_choices or 1) > 1:
            raise InputError("Sapwood's Inspect provider gives one text reply: no tools, media, schemas or num_choices")
        chat = [{"role": message.role, "content": message.text} for message in input]
        prompt = self._template.prepare(self._template.turn(chat))
        params = SamplingParams(
            max_tokens=config.max_tokens or SamplingParams.max_tokens,
            temperature=config.temperature or 0.0,
            top_k=config.top_k or -1,
            top_p=config.top_p or 1.0,
            stop=config.stop_seqs or None,
            seed=None if config.seed is None else derive_seed(config.seed, *prompt.tokens),
        )
        sample = await self._sampler.submit(prompt.tokens, prompt.constrain(params))
        stop_reason: Any = "stop" if sample.stop_reason == "stop" else "max_tokens"
        reply = prompt.reader.read(sample.text)
        parts: Any = [ContentReasoning(reasoning=reply.reasoning), ContentText(text=reply.content)]
        output = ModelOutput.from_content(self.model_name, parts if reply.reasoning else reply.content, stop_reason)
        read, written = len(prompt.tokens), len(sample.tokens)
        output.usage = ModelUsage(input_tokens=read, output_tokens=written, total_tokens=read + written)
        return output


def _open(path: str) -> tuple["SamplingClient", Prompting]:
    saved = SavedModel.find(path)
    return saved.sampler(), saved.prompting


@modelapi(name="sapwood")
def sapwood() -> type[ModelAPI]:
    return SapwoodAPI


async def inspect_scores(config: Config, log_folder: Path, sampler: "SamplingClient") -> Metrics:
    """Each metric of each task's scorers, as `TASK/SCORER/METRIC`."""
    init_display_type("none")  # `eval_async` has no argument for it, and would print over the progress bar
    name = f"snapshot-{uuid.uuid4().hex[:8]}"
    tasks = config.eval.inspect
    _in_memory[name] = sampler, Prompting(chat=config.chat, thinking_budget=config.sampling.thinking_budget)
    try:
        model = get_model(f"sapwood/{name}", memoize=False)
        # Inspect takes a task's file only as a relative path.
        relative = [os.path.relpath(task) if Path(task).is_absolute() else task for task in tasks]
        logs = await inspect_ai.eval_async(relative, model=model, log_dir=str(log_folder), log_realtime=False)
    except Exception as error:
        raise InputError(f"Inspect couldn't run {', '.join(tasks)}: {error}") from error
    finally:
        del _in_memory[name]
        sampler.clear_cache()
    if not logs:
        raise InputError(f"Inspect found no task in {', '.join(tasks)}")
    scores: Metrics = {}
    for log in logs:
        if log.status == "cancelled":
            raise asyncio.CancelledError
        if log.status != "success" or log.results is None:
            raise SapwoodError(f"the Inspect task {log.eval.task} failed: {log.error and log.error.message}")
        for score in log.results.scores:
            for metric in score.metrics.values():
                column = "/".join(part for part in (log.eval.task, score.name, score.reducer, metric.name) if part)
                if column in scores:
                    raise InputError(f"two Inspect scores would both be the column {column}. Rename one of the tasks.")
                scores[column] = float(metric.value) if math.isfinite(metric.value) else None
    return scores
