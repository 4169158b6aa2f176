"""Builds an action policy's parts from a config. Importing this imports torch."""

from sapwood.config.schema import Config
from sapwood.control.collector import ControlCollector
from sapwood.control.demonstrations import as_episode, read_demonstrations, scripted
from sapwood.control.envs.batched_env import BatchedEnv
from sapwood.control.envs.spaces import Spaces
from sapwood.control.learner import ControlLearner
from sapwood.control.policies.base_policy import new_policy
from sapwood.control.rollout.rollout_runner import RolloutRunner
from sapwood.core.records import Share
from sapwood.engine.model.device import choose_device
from sapwood.engine.parallel.process_group import SINGLE_PROCESS, ProcessGroup


def new_learner(spaces: Spaces, config: Config, group: ProcessGroup = SINGLE_PROCESS) -> ControlLearner:
    device = choose_device(config.model.device)
    return ControlLearner(new_policy(config.policy, spaces, config.seed).to(device), config, device, group)


async def new_collector(env: BatchedEnv, config: Config, share: Share) -> ControlCollector:
    device, control = choose_device(config.model.device), config.control
    runner = RolloutRunner(env, control, device)
    shown = read_demonstrations(control.demonstrations, env.spaces) if control.demonstrations else []
    if control.expert_episodes:
        shown += await scripted(runner, env, control, config.seed)
    chunk = new_policy(config.policy, env.spaces).chunk if shown else 1
    episodes = [as_episode(number, one, env.spaces, chunk, device) for number, one in enumerate(shown)]
    return ControlCollector(runner, config, device, episodes, share)
