"""Names for advantages, losses, rewards, environments and policies. Options are keyword-only parameters."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from sapwood.core.errors import InputError, suggest
from sapwood.core.objects import entry_of, is_reference, object_of
from sapwood.core.traits import Entry, Traits, traits_of


class Registry:
    """Built-in entries are given as `module:name`, so that only the chosen one is imported."""

    def __init__(self, kind: str, entry_point_group: str, builtins: dict[str, str]) -> None:
        self.kind = kind
        self._entry_point_group = entry_point_group
        self.builtins = builtins
        self.registered: dict[str, Callable[..., Any]] = {}

    def register(self, name: str) -> Callable[[Entry], Entry]:
        """A decorator that lets a config choose the function or class as `name`."""
        if not isinstance(name, str) or ":" in name:
            raise InputError(f"a registered {self.kind} needs a name with no colon, not {name!r}")
        if name in self.builtins:
            raise InputError(f"{name} is a built-in {self.kind}. Choose another name.")

        def add(entry: Entry) -> Entry:
            self.registered[name] = entry
            return entry

        return add

    def builtin_traits(self, name: str) -> Traits:
        """A built-in entry's traits, or else the defaults: code that reads a run must not import the user's code."""
        return traits_of(self.get(name)) if name in self.builtins else Traits()

    def get(self, name: str) -> Callable[..., Any]:
        """Finds a registered name, `package.module:name`, `file.py:name`, or an object that a config was given."""
        if is_reference(name):
            return entry_of(name, is_class_registry=self is ENVS)
        if name in self.registered:
            return self.registered[name]
        if name in self.builtins or ":" in name:
            return import_reference(self.builtins.get(name, name))
        installed = {point.name: point.value for point in entry_points(group=self._entry_point_group)}
        if name in installed:
            return import_reference(installed[name])
        if name.endswith(".py"):
            raise InputError(f"say which {self.kind} in that file, as {name}:NAME")
        hint = suggest(name, [*self.builtins, *self.registered, *installed])
        raise InputError(f"unknown {self.kind} {name!r}. {hint} Your own is written file.py:NAME.")


def import_source(source: str) -> ModuleType:
    """Imports `package.module` or `file.py`."""
    try:
        return _import_file(Path(source).resolve()) if source.endswith(".py") else importlib.import_module(source)
    except (InputError, KeyboardInterrupt):
        raise
    except BaseException as error:  # such as the `SystemExit` of a script that parses its arguments at import
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise InputError(f"importing {source} failed with {type(error).__name__}: {error}{place}") from error


def import_reference(reference: str) -> Callable[..., Any]:
    if is_reference(reference):
        return object_of(reference)
    source, _, name = reference.rpartition(":")
    module = import_source(source)
    found = getattr(module, name, None)
    if not callable(found):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{source} has no function or class {name!r}. {suggest(name, own)}")
    return found


def _import_file(path: Path) -> ModuleType:
    name = f"_sapwood_{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name in sys.modules:
        return sys.modules[name]
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # as for a script, the file may import its neighbours
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


_ADVANTAGE_NAMES = ("grpo", "rloo", "raw", "gae", "imitate", "best_of_group", "teacher_only")
ADVANTAGES = Registry(
    "advantage",
    "sapwood.advantages",
    {name: f"sapwood.algorithms.advantages:{name}" for name in _ADVANTAGE_NAMES}
    | {"reinforce++": "sapwood.algorithms.advantages:reinforce_plus_plus"},
)
_LOSS_NAMES = ("cross_entropy", "importance_sampling", "ppo", "cispo", "gspo", "dro")
LOSSES = Registry("loss", "sapwood.losses", {name: f"sapwood.algorithms.losses:{name}" for name in _LOSS_NAMES})
REWARDS = Registry(
    "reward",
    "sapwood.rewards",
    {name: f"sapwood.rewards.matching:{name}" for name in ("exact_match", "number_match", "token_f1", "regex", "zero")}
    | {
        "json_schema": "sapwood.rewards.matching:json_schema",
        "math": "sapwood.rewards.math_answers:math",
        "reward_model": "sapwood.rewards.reward_model:reward_model",
        "judge": "sapwood.rewards.judge:judge",
        "ranking_judge": "sapwood.rewards.judge:ranking_judge",
        "unit_tests": "sapwood.rewards.unit_tests:unit_tests",
        "weighted": "sapwood.rewards.weighted:weighted",
    },
)
ENVS = Registry(
    "environment",
    "sapwood.envs",
    {
        "agent": "sapwood.text.envs.agent:AgentEnv",
        "arithmetic": "sapwood.text.envs.arithmetic:ArithmeticEnv",
        "dataset": "sapwood.text.envs.dataset:DatasetEnv",
        "math_tasks": "sapwood.text.envs.arithmetic:MathTasksEnv",
        "supervised": "sapwood.text.envs.supervised:SupervisedEnv",
        "task_app": "sapwood.text.envs.task_app:TaskAppEnv",
        "gymnasium": "sapwood.control.envs.gym_env:GymnasiumEnv",
        "metaworld": "sapwood.control.envs.metaworld:MetaWorldEnv",
        "maniskill": "sapwood.control.envs.maniskill:ManiSkillEnv",
        "libero": "sapwood.control.envs.libero.env:LiberoEnv",
        "remote": "sapwood.control.envs.remote:RemoteEnv",
    },
)
_POLICY_ENTRIES = {
    name: f"sapwood.control.policies.builtin:{name}"
    for name in ("mlp", "cnn", "flow", "tokens", "openvla", "pi0", "pi05")
}
POLICIES = Registry("policy", "sapwood.policies", _POLICY_ENTRIES)
REGISTRIES = {registry.kind: registry for registry in (ADVANTAGES, LOSSES, REWARDS, ENVS, POLICIES)}

register_advantage = ADVANTAGES.register
register_policy_loss = LOSSES.register
register_reward = REWARDS.register
register_env = ENVS.register
register_policy = POLICIES.register
get_reward = REWARDS.get
get_env_cls = ENVS.get
