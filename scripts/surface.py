"""Prints the public surface, a promise to a line. tests/promises/surface.txt pins it."""

import inspect
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import reference
from fastapi.routing import iter_route_contexts

import sapwood
from sapwood.config.base import Section
from sapwood.config.choice import Choice
from sapwood.config.schema import Config
from sapwood.core.registry import REGISTRIES
from sapwood.runs.run_folder import Run
from sapwood.service import app
from sapwood.service.settings import Settings
from sapwood.text.rollout.episode_host import EpisodeHost

_POLICY = ("chat", "use_tools", "role", "reward", "imitate")
_ENV = tuple(name for name in vars(sapwood.Env) if name[0] != "_")
_SIMULATOR = (
    *("open", "reset", "step", "render", "expert_actions", "pause", "close"),
    *("is_control", "is_repeatable", "has_own_timeout"),
)
ONLY = {
    sapwood.BatchedEnv: _SIMULATOR,
    sapwood.TensorEnv: (*_SIMULATOR, "advance"),
    Run: ("metrics", "evaluations"),
    sapwood.CheckpointManager: ("path", "steps"),
    sapwood.InlineEvaluator: (),
    sapwood.EnvGroupBuilder: ("from_config",),
    sapwood.Model: (),
    sapwood.RewardChoice: (),
    sapwood.Policy: _POLICY,
    sapwood.ScriptedPolicy: _POLICY,
    sapwood.SamplingClient: ("sample", "compute_logprobs", "version", "tokens_computed", "clear_cache"),
    sapwood.Spaces: ("action_size", "is_discrete", "cameras"),
    sapwood.TrainingClient: (
        *("parameters", "version", "forward", "forward_backward", "forward_backward_custom", "optim_step"),
        *("save_weights_and_get_sampling_client", "save_state", "save_merged", "load_state", "start_from"),
    ),
    sapwood.TaskApp: ("task_generator", "tool", "add_tool", "get_tool_spec", "run"),
    sapwood.Cluster: ("close",),
    sapwood.Traits: (),
    sapwood.SingleTurnEnv: _ENV,
}
"""An allow-list of promised members, for the classes that have others for Sapwood's own modules to use."""
INTERNAL_ARGUMENTS = {
    "Model": "target_device",
    "SamplingClient": "weights",
    "TrainingClient": "plan keeps_reference",
    "TokenBatch": "inputs",
}
MADE_FOR_YOU = ("Run", "CheckpointManager", "InlineEvaluator", "Policy", "WorkerGroup", "RLJob")


def _default(value: Any) -> str:
    if isinstance(value, Choice):
        return f" = {value.name}"
    is_plain = isinstance(value, str | int | float | tuple | None)
    return f" = {value!r}" if is_plain else " (required)" if value is inspect.Parameter.empty else " (optional)"


def _signature(name: str, function: Any) -> Iterator[str]:
    """With each argument's place, where it may be given by that."""
    given = (each for each in inspect.signature(function).parameters.values() if each.name != "self")
    for place, each in enumerate(given):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind is each.VAR_POSITIONAL else '**'})"
        elif not each.name.startswith("_") and each.name not in INTERNAL_ARGUMENTS.get(name, "").split():
            yield f"{name}({'' if each.kind is each.KEYWORD_ONLY else f'{place}: '}{each.name}{_default(each.default)})"


def python() -> Iterator[str]:
    for name, found in {"Run": Run, **{name: getattr(sapwood, name) for name in sapwood.__all__}}.items():
        yield name
        owners = [kind for kind in getattr(found, "__mro__", ()) if kind.__module__.startswith("sapwood")]
        is_section = bool(owners) and issubclass(found, Section)
        if not owners or (any("__init__" in vars(kind) for kind in owners) and name not in MADE_FOR_YOU):
            yield from _signature(name, found)
        members = {key: value for kind in reversed(owners) for key, value in vars(kind).items() if key[0] != "_"}
        for key, value in members.items():
            if key in ONLY.get(found, members) and not is_section:
                yield f"{name}.{key}"
                if inspect.isroutine(value) and callable(getattr(found, key)):
                    yield from _signature(f"{name}.{key}", getattr(found, key))


def command_line() -> Iterator[str]:
    for name, command in reference.commands():
        yield name
        for place, each in enumerate(reference.parameters(command)):
            written = f"argument {place}" if each.param_type_name == "argument" else each.opts[0]
            yield f"{name} {written}{' (required)' * each.required}"


def config() -> Iterator[str]:
    yield from Config.key_paths()
    yield "env.rows"  # it is a file, under env.path, by the time that a config is validated
    for row in reference.key_rows():
        yield " = ".join(cell.strip(" `") for cell in row.split("|")[1:3])
    for kind, registry in REGISTRIES.items():
        for name in registry.builtins:
            yield f"{kind} {name}"
            options = (each for each in inspect.signature(registry.get(name)).parameters.values())
            yield from (f"{kind} {name}: {x.name}{_default(x.default)}" for x in options if x.kind is x.KEYWORD_ONLY)


def routes() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        unused = dict.fromkeys(Settings.__annotations__, 1)
        settings = Settings(**unused | {"data_dir": Path(folder), "key": "key", "permissions": None})
        service = app.build_app(settings, app.JobQueue(settings), app.EngineThread(settings))
    task_app = sapwood.TaskApp(task_app_id="any")
    task_app.task_generator(lambda index: None)
    task_app.tool("any")(lambda: None)
    for server, own in {
        "service": service,
        "task app": task_app.asgi_app("127.0.0.1"),
        "run": EpisodeHost()._app,
    }.items():
        for route in iter_route_contexts(own.routes):
            if not re.match("/(ui/.|docs/)", route.path):  # only our own page uses those
                path = re.sub("{.*?}", "*", route.path)
                yield from (f"{server}: {method} {path}" for method in route.methods - {"HEAD"})


def surface() -> set[str]:
    parts = {"python": python, "command": command_line, "config": config, "route": routes}
    return {f"{kind}  {line}" for kind, part in parts.items() for line in part()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
