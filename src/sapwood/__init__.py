"""Reinforcement learning for language models and robots. These are the public names; each loads when first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sapwood.algorithms.advantages import GroupRewards as GroupRewards
    from sapwood.algorithms.losses import TokenBatch as TokenBatch
    from sapwood.assemble import resume as resume
    from sapwood.assemble import train as train
    from sapwood.chat.tools import tool as tool
    from sapwood.cluster.channel import Channel as Channel
    from sapwood.cluster.cluster import Cluster as Cluster
    from sapwood.cluster.group import WorkerGroup as WorkerGroup
    from sapwood.cluster.placement import ExplicitPlacement as ExplicitPlacement
    from sapwood.cluster.placement import NodePlacement as NodePlacement
    from sapwood.cluster.placement import PackedPlacement as PackedPlacement
    from sapwood.cluster.placement import PlacementStrategy as PlacementStrategy
    from sapwood.cluster.worker import Worker as Worker
    from sapwood.config.choice import RewardChoice as RewardChoice
    from sapwood.config.loading import load_config as load_config
    from sapwood.config.sections import LoopConfig as LoopConfig
    from sapwood.control.env import BatchedEnv as BatchedEnv
    from sapwood.control.env import Steps as Steps
    from sapwood.control.policy import BasePolicy as BasePolicy
    from sapwood.control.robot import serve_env as serve_env
    from sapwood.control.spaces import Spaces as Spaces
    from sapwood.control.tensor_env import TensorEnv as TensorEnv
    from sapwood.engine.adam import AdamParams as AdamParams
    from sapwood.engine.datum import Datum as Datum
    from sapwood.engine.model import Model as Model
    from sapwood.engine.sampling_client import SamplingClient as SamplingClient
    from sapwood.engine.training_client import TrainingClient as TrainingClient
    from sapwood.errors import InputError as InputError
    from sapwood.errors import SapwoodError as SapwoodError
    from sapwood.errors import WorkerLostError as WorkerLostError
    from sapwood.images import Image as Image
    from sapwood.inference.policy import Policy as Policy
    from sapwood.inference.scripted import ScriptedPolicy as ScriptedPolicy
    from sapwood.offline import OfflineEvaluator as OfflineEvaluator
    from sapwood.records import SamplingParams as SamplingParams
    from sapwood.registry import get_env_cls as get_env_cls
    from sapwood.registry import get_reward as get_reward
    from sapwood.registry import register_advantage as register_advantage
    from sapwood.registry import register_env as register_env
    from sapwood.registry import register_policy as register_policy
    from sapwood.registry import register_policy_loss as register_policy_loss
    from sapwood.registry import register_reward as register_reward
    from sapwood.sdk.in_process import InProcessTaskApp as InProcessTaskApp
    from sapwood.sdk.inference_client import InferenceClient as InferenceClient
    from sapwood.sdk.job import RLJob as RLJob
    from sapwood.sdk.task_app import TaskApp as TaskApp
    from sapwood.text.arithmetic import MathTask as MathTask
    from sapwood.text.env import Env as Env
    from sapwood.text.env import SingleTurnEnv as SingleTurnEnv
    from sapwood.text.env import Task as Task
    from sapwood.text.groups import EnvGroupBuilder as EnvGroupBuilder
    from sapwood.training.checkpoints import CheckpointManager as CheckpointManager
    from sapwood.training.evaluation import InlineEvaluator as InlineEvaluator

_PUBLIC = {
    "algorithms.advantages": ("GroupRewards",),
    "algorithms.losses": ("TokenBatch",),
    "assemble": ("resume", "train"),
    "chat.tools": ("tool",),
    "cluster.channel": ("Channel",),
    "cluster.cluster": ("Cluster",),
    "cluster.group": ("WorkerGroup",),
    "cluster.placement": ("ExplicitPlacement", "NodePlacement", "PackedPlacement", "PlacementStrategy"),
    "cluster.worker": ("Worker",),
    "config.choice": ("RewardChoice",),
    "config.loading": ("load_config",),
    "config.sections": ("LoopConfig",),
    "control.env": ("BatchedEnv", "Steps"),
    "control.policy": ("BasePolicy",),
    "control.robot": ("serve_env",),
    "control.spaces": ("Spaces",),
    "control.tensor_env": ("TensorEnv",),
    "engine.adam": ("AdamParams",),
    "engine.datum": ("Datum",),
    "images": ("Image",),
    "engine.model": ("Model",),
    "engine.sampling_client": ("SamplingClient",),
    "engine.training_client": ("TrainingClient",),
    "errors": ("InputError", "SapwoodError", "WorkerLostError"),
    "inference.policy": ("Policy",),
    "inference.scripted": ("ScriptedPolicy",),
    "offline": ("OfflineEvaluator",),
    "records": ("SamplingParams",),
    "registry": (
        "get_env_cls",
        "get_reward",
        "register_advantage",
        "register_env",
        "register_policy",
        "register_policy_loss",
        "register_reward",
    ),
    "sdk.in_process": ("InProcessTaskApp",),
    "sdk.inference_client": ("InferenceClient",),
    "sdk.job": ("RLJob",),
    "sdk.task_app": ("TaskApp",),
    "text.arithmetic": ("MathTask",),
    "text.env": ("Env", "SingleTurnEnv", "Task"),
    "text.groups": ("EnvGroupBuilder",),
    "training.checkpoints": ("CheckpointManager",),
    "training.evaluation": ("InlineEvaluator",),
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sapwood' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sapwood.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
