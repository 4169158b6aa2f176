"""Environments and policies small enough that their results can be worked by hand."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import sapwood

HERE = Path(__file__)


def toy(name, **kwargs):
    return {"name": "gymnasium", "id": f"{HERE}:{name}", "kwargs": kwargs}


class Corridor(gymnasium.Env):
    """Observes (steps so far, a number drawn at the start), in an array that it reuses. Every step pays 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-2, 2, (1,))

    def __init__(self, length=3, ending="terminated", success_at=None, fault=None, log=None, render_mode=None):
        self.length, self.ending, self.success_at, self.fault, self.log = length, ending, success_at, fault, log
        self.state = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = 0, self.np_random.random()
        return self.state, {}

    def step(self, action):
        assert self.state[0] < self.length, "a step after the end"
        assert self.action_space.contains(action)
        self.note(f"step {action[0]}")
        if self.fault == "raise":
            raise RuntimeError("the gripper fell off")
        if self.fault == "exit":
            os._exit(3)
        self.state[0] += 1
        self.state[1] *= np.nan if self.fault == "nan" else 1
        is_over = self.state[0] == self.length
        info = {} if self.success_at is None else {"success": self.state[0] == self.success_at}
        reward = np.nan if self.fault == "reward" and self.state[1] < 0.5 else 1.0
        return self.state, reward, is_over and self.ending == "terminated", is_over and self.ending == "truncated", info

    def expert_action(self):
        return [0.5]

    def render(self):
        return np.full((300, 400, 3), int(self.state[0]) % 25 * 10, np.uint8)

    def stop(self):
        self.note("stop")

    def note(self, line):
        if self.log:
            with open(self.log, "a") as file:
                print(line, file=file)


class Match(gymnasium.Env):
    """One step: it shows a bit, and pays if the action says that bit."""

    def __init__(self, sees="box", does="discrete", render_mode=None):
        image, self.sees = spaces.Box(0, 255, (12, 10, 3), np.uint8), sees
        self.observation_space = {
            "box": spaces.Box(0, 1000, (1,)),
            "discrete": spaces.Discrete(2),
            "image": image,
            "both": spaces.Dict(camera=image, joints=spaces.Box(0, 1, (2,))),
        }[sees]
        self.action_space, self.middle = {
            "discrete": (spaces.Discrete(2, start=5), 5.5),
            "several": (spaces.MultiDiscrete([2, 3]), 0.5),
            "binary": (spaces.MultiBinary(2), 0.5),
            "box": (spaces.Box(100, 300, (1, 2)), 200),
        }[does]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        image = np.full((12, 10, 3), 255 * self.bit, np.uint8)
        both = {"camera": image, "joints": np.zeros(2, np.float32)}
        self.shown = {"box": np.float32([900 + self.bit]), "discrete": self.bit, "image": image, "both": both}[
            self.sees
        ]
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        is_right = (np.ravel(action)[0] > self.middle) == self.bit
        return self.shown, float(is_right), True, False, {"is_success": is_right}

    def expert_action(self):
        return self.action_space.high if self.bit else self.action_space.low


class Corridors(sapwood.TensorEnv):
    """Batched in torch. Row i ends after i + 1 steps, and like Isaac Lab it then resets itself and runs on."""

    def open(self, count, renders):
        self.count, self.spaces = count, sapwood.Spaces({"state": (2,)}, (-2.0,), (2.0,))
        self.state, self.final = torch.zeros(count, 2), torch.zeros(count, 2)

    def reset(self, seeds):
        for row, seed in seeds.items():
            self.state[row] = torch.tensor([0, seed % 100])
        return {"state": self.state}

    def advance(self, actions):
        assert actions.abs().max() <= 2
        self.state[:, 0] += 1
        self.final.copy_(self.state)
        ones, is_over = torch.ones(self.count), self.state[:, 0] > torch.arange(self.count)
        self.state[is_over] = -50
        return sapwood.Steps({"state": self.final}, ones, ones, ones == 0, is_over, is_over, is_over)


class Table(sapwood.BasePolicy):
    """A Gaussian that ignores its observation, with a value for each number of steps so far."""

    def __init__(self, spaces, values: tuple[float, ...] | None = None, chunk: int = 1):
        super().__init__(spaces, chunk)
        self.mean = torch.nn.Parameter(torch.zeros(chunk, 1))
        self.values = None if values is None else torch.nn.Parameter(torch.tensor(values))

    def predict_action_batch(self, observations, temperature=1.0, generator=None):
        actions = self.mean.expand(len(observations["state"]), -1, -1)
        if temperature:
            actions = actions + temperature * torch.randn(actions.shape, generator=generator)
        return actions, self.default_forward(observations, actions)[0]

    def default_forward(self, observations, actions):
        logprobs = -((actions - self.mean)[..., 0] ** 2) / 2
        values = None if self.values is None else self.values[observations["state"][:, 0].long()]
        return logprobs, torch.zeros_like(logprobs), values
