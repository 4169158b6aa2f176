"""LIBERO with a reward that a policy of random weights can earn."""

from dataclasses import replace

from sapwood.control.envs.libero.env import LiberoEnv


class RaiseTheArm(LiberoEnv):
    """Each decision also pays the gripper's height above one metre."""

    def step(self, actions, lengths):
        steps = super().step(actions, lengths)
        return replace(steps, rewards=steps.rewards + steps.observations["state"][:, 2] - 1)
