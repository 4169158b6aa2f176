"""Reinforcement learning for language models and robots. These are the public names; each loads when first used."""

import ast
import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sapwood.algorithms.advantages import GroupRewards as GroupRewards
    from sapwood.algorithms.losses import TokenBatch as TokenBatch
    from sapwood.chat.tools import tool as tool
    from sapwood.cluster.runtime.channel import Channel as Channel
    from sapwood.cluster.runtime.group import WorkerGroup as WorkerGroup
    from sapwood.cluster.runtime.placement import (
        ExplicitPlacement as ExplicitPlacement,
        NodePlacement as NodePlacement,
        PackedPlacement as PackedPlacement,
        PlacementStrategy as PlacementStrategy,
    )
    from sapwood.cluster.runtime.ray_cluster import Cluster as Cluster
    from sapwood.cluster.runtime.worker import Worker as Worker
    from sapwood.commands.evaluate import OfflineEvaluator as OfflineEvaluator
    from sapwood.commands.launch import resume as resume, train as train
    from sapwood.config.choice import RewardChoice as RewardChoice
    from sapwood.config.loading import load_config as load_config
    from sapwood.config.sections import LoopConfig as LoopConfig
    from sapwood.control.envs.batched_env import BatchedEnv as BatchedEnv, Steps as Steps, TensorEnv as TensorEnv
    from sapwood.control.envs.robot import serve_env as serve_env
    from sapwood.control.envs.spaces import Spaces as Spaces
    from sapwood.control.policies.base_policy import BasePolicy as BasePolicy
    from sapwood.core.completion import Completion as Completion
    from sapwood.core.errors import (
        InputError as InputError,
        SapwoodError as SapwoodError,
        WorkerLostError as WorkerLostError,
    )
    from sapwood.core.images import Image as Image
    from sapwood.core.records import AdamParams as AdamParams, SamplingParams as SamplingParams
    from sapwood.core.registry import (
        get_env_cls as get_env_cls,
        get_reward as get_reward,
        register_advantage as register_advantage,
        register_env as register_env,
        register_policy as register_policy,
        register_policy_loss as register_policy_loss,
        register_reward as register_reward,
    )
    from sapwood.core.traits import Traits as Traits
    from sapwood.engine.model.base_model import Model as Model
    from sapwood.engine.sampler.sampling_client import SamplingClient as SamplingClient
    from sapwood.engine.scoring.datum import Datum as Datum
    from sapwood.engine.trainer.training_client import TrainingClient as TrainingClient
    from sapwood.runs.checkpoints import CheckpointManager as CheckpointManager
    from sapwood.sdk.clients import InferenceClient as InferenceClient, RLJob as RLJob
    from sapwood.sdk.task_app import InProcessTaskApp as InProcessTaskApp, TaskApp as TaskApp
    from sapwood.text.envs.arithmetic import MathTask as MathTask
    from sapwood.text.envs.env import Env as Env, SingleTurnEnv as SingleTurnEnv, Task as Task
    from sapwood.text.groups import EnvGroupBuilder as EnvGroupBuilder
    from sapwood.text.rollout.policy import Policy as Policy
    from sapwood.text.rollout.scripted_policy import ScriptedPolicy as ScriptedPolicy
    from sapwood.training.evaluation import InlineEvaluator as InlineEvaluator

_SOURCE = ast.parse(pkgutil.get_data(__name__, "__init__.py") or b"")
_IMPORTS = [node for node in ast.walk(_SOURCE) if isinstance(node, ast.ImportFrom)]
_MODULES = {alias.name: str(node.module) for node in _IMPORTS for alias in node.names if alias.asname}
"""Read from the imports above, so that each public name is listed once."""
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sapwood' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
