"""Builds an action policy's parts from a config. Importing this imports torch."""

import torch

from sapwood.config.choice import PolicyChoice
from sapwood.config.schema import Config
from sapwood.control.collector import ControlCollector
from sapwood.control.demonstrations import as_episode, read_demonstrations, scripted
from sapwood.control.envs.batched_env import BatchedEnv
from sapwood.control.envs.spaces import Spaces
from sapwood.control.learner import ControlLearner
from sapwood.control.policies.base_policy import BasePolicy
from sapwood.control.rollout.rollout_runner import Player
from sapwood.core.errors import InputError
from sapwood.core.records import Share, derive_seed
from sapwood.engine.model.device import choose_device
from sapwood.engine.parallel.process_group import SINGLE_PROCESS, ProcessGroup


def new_policy(choice: PolicyChoice, spaces: Spaces, seed: int = 0) -> BasePolicy:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "policy"))
        policy = choice.bind()(spaces)
    if not isinstance(policy, BasePolicy):
        raise InputError(f"a policy must be a sapwood.BasePolicy, and {choice.name} gives {type(policy).__name__}")
    return policy.eval()


def new_learner(spaces: Spaces, config: Config, peers: ProcessGroup = SINGLE_PROCESS) -> ControlLearner:
    device = choose_device(config.model.device)
    return ControlLearner(new_policy(config.policy, spaces, config.seed).to(device), config, device, peers)


async def new_collector(env: BatchedEnv, config: Config, share: Share) -> ControlCollector:
    device, control = choose_device(config.model.device), config.control
    player = Player(env, control, device)
    shown = read_demonstrations(control.demonstrations, env.spaces) if control.demonstrations else []
    if control.expert_episodes:
        shown += await scripted(player, env, control, config.seed)
    chunk = new_policy(config.policy, env.spaces).chunk if shown else 1
    episodes = [as_episode(number, one, env.spaces, chunk, device) for number, one in enumerate(shown)]
    return ControlCollector(player, config, device, episodes, share)
