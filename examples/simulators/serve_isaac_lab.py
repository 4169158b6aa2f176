"""Serves one Isaac Lab task to Sapwood's `remote` environment. See docs/guides/robots.md.

It is written against the source of Isaac Lab 3.0.0, and has not been run in it. Other arguments go to Isaac Lab's
launcher, or are overrides of the task, such as `env.episode_length_s=10`.
"""

import argparse
from contextlib import closing

import bridge
import gymnasium
import isaaclab_tasks  # noqa: F401 (it registers the tasks by name, and imports no runtime)
import numpy as np
import torch
from isaaclab.app import add_launcher_args, launch_simulation
from isaaclab_tasks.utils import parse_env_cfg

import sapwood


class IsaacLab:
    """The only row of a batched environment, as `bridge.Bridge` needs it."""

    def __init__(self, env, success_term):
        if not hasattr(env, "single_action_space"):
            raise sapwood.InputError("a task with several agents can't be served")
        self._env, self.action_space = env, env.single_action_space
        terms = env.termination_manager.active_terms if hasattr(env, "termination_manager") else []
        if success_term and success_term not in terms:
            raise sapwood.InputError(f"--success_term is {success_term!r}, and the task's terminations are {terms}")
        self._success_term = success_term or ("success" if "success" in terms else None)
        if not self._success_term:
            print(f"No success is reported. --success_term can name one of the terminations {terms}.", flush=True)

    def reset(self, seed):
        return _parts(self._env.reset(seed=seed)[0]["policy"])

    def step(self, action):
        observations, reward, terminated, truncated, extras = self._env.step(self._batched(action))
        if terminated[0] or truncated[0]:  # it has reset itself, so `observations` begin another episode
            observations = extras["final_obs"]
        success = self._env.termination_manager.get_term(self._success_term)[0] if self._success_term else None
        return _parts(observations["policy"]), reward[0], terminated[0], truncated[0], success

    def _batched(self, action):
        if isinstance(action, dict):
            return {name: self._batched(part) for name, part in action.items()}
        if isinstance(action, tuple):
            return tuple(map(self._batched, action))
        return torch.as_tensor(np.atleast_1d(action)[None], device=self._env.device)


def _parts(group, name=""):
    """A group is one tensor if its terms are concatenated, and else holds them by name or position."""
    if torch.is_tensor(group):
        return {name or "policy": group[0]}
    terms = enumerate(group) if isinstance(group, tuple) else group.items()
    named = (_parts(term, f"{name}.{key}" if name else str(key)) for key, term in terms)
    return {key: part for parts in named for key, part in parts.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", required=True, help="such as Isaac-Cartpole")
    parser.add_argument("--success_term", help="the termination that means success. By default, one called `success`")
    bridge.add_options(parser)
    add_launcher_args(parser)
    parser.set_defaults(device=None)
    options, overrides = parser.parse_known_args()
    bridge.require_key(parser)

    config = parse_env_cfg(options.task, device=options.device, num_envs=1, overrides=overrides)
    config.compute_final_obs, options.device = True, config.sim.device
    # Only making the environment imports the simulator's modules, which exist once it is launched.
    with launch_simulation(config, options), closing(gymnasium.make(options.task, cfg=config)) as env:
        bridge.serve(IsaacLab(env.unwrapped, options.success_term), options)


if __name__ == "__main__":
    main()
