"""A simulator that breaks gymnasium's API, exits or hangs gives a clear stop."""

import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import sapwood
from sapwood.control.envs.driver import Driver
from sapwood.runs.run_folder import Run
from sapwood.system import watchdog

PAIR, IMAGE = spaces.Box(0, 1, (2,)), spaces.Box(0, 255, (20, 20, 3), np.uint8)
BOTH = spaces.Dict(cell=spaces.Discrete(3), speed=PAIR)
FINE = np.zeros(2, np.float32)


class Canned(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space=PAIR, first=(FINE, {}), later=None):
        self.observation_space, self.first, self.later = space, first, later

    def reset(self, *, seed=None, options=None):
        return self.first

    def step(self, action):
        return self.later


class Seedless(Canned):
    def reset(self):
        return FINE


def play(env):
    driver = Driver(env)
    driver.reset(0)
    return driver.step(np.zeros((1, 1)))


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (object(), "its observation_space must be one of gymnasium.spaces, and is None"),
        (Seedless(), "reset failed with TypeError.*'seed'"),
        (Canned(first=FINE), r"reset returned an array of the shape \(2,\), with no info"),
        (Canned(first=(0.5, 0.25)), "reset returned a tuple of 2 values, with no info"),
        (Canned(first=(None, {})), "reset's observation is None"),
        (Canned(later=(FINE, 1, False, {})), "step returned a tuple of 4 values"),
        (gymnasium.wrappers.TimeLimit(Canned(later=(FINE, 1, False, {})), 9), "expected 5, got 4"),
        (Canned(later=(0.5, 1, False, False, {})), r"step's observation has the shape \(\)"),
        (Canned(first=([0.5, None], {})), "which is no array of numbers"),
        (Canned(later=(FINE, None, False, False, {})), "step's reward must be one number, and is None"),
        (Canned(later=(FINE, 1, FINE, False, {})), "step's terminated must be one number"),
        (Canned(later=(FINE, 1, False, False, None)), "step's info must be a dict"),
        (Canned(IMAGE, (np.full((20, 20, 3), 0.5), {})), "has fractions from 0.5 to 0.5"),
        (Canned(IMAGE, (np.full((20, 20, 3), 300), {})), "has values from 300"),
        (Canned(IMAGE, (np.zeros((3, 20, 20), np.uint8), {})), r"has the shape \(3, 20, 20\)"),
        (Canned(BOTH, ({"cell": 1}, {})), "must be a dict with the key 'speed'"),
        (Canned(BOTH, ({"cell": -1, "speed": FINE}, {})), r"observation\['cell'\] is -1, and its space is Discrete"),
    ],
)
def test_a_breach_is_refused_with_its_cause(env, cause):
    with pytest.raises(sapwood.InputError, match=f"breaks gymnasium's API: .*{cause}"):
        play(env)


def test_what_trains_correctly_is_let_through():
    outcome = play(Canned(first=([0, 1], None), later=(np.float64([[5, -5]]), np.array([2]), np.True_, 0, {})))
    assert (outcome.observation["state"].tolist(), outcome.reward, outcome.terminated) == ([5, -5], 2, True)
    table_row = np.array([True, 2.5], object)
    assert play(Canned(later=(table_row, 0, False, False, {}))).observation["state"].tolist() == [1, 2.5]
    for name in ("Blackjack-v1", "FrozenLake-v1", "Pendulum-v1"):
        play(gymnasium.make(name))


SIMULATOR = """
import os, sys, time
import gymnasium

class Later(gymnasium.Wrapper):
    def __init__(self, code):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.code, self.steps = code, 0

    def step(self, action):
        self.steps += 1
        result = super().step(action)
        return (eval(self.code) or result) if self.steps == 6 else result
"""


@pytest.mark.parametrize(
    ("code", "workers", "cause"),
    [
        ("sys.exit()", 0, "the simulator tried to exit"),
        ("os._exit(0)", 0, "the simulator tried to exit"),
        ("time.sleep(999)", 0, r"the simulator blocked for over 1 s \(rollouts.timeout_seconds\)"),
        ("result[1:]", 0, "step returned a tuple of 4 values"),
        ("sys.exit()", 1, "tried to exit"),
        ("time.sleep(3)", 1, "the simulator blocked for over 1 s"),
    ],
)
def test_a_fault_in_mid_run_stops_with_the_step_saved(config_of, tmp_path, monkeypatch, code, workers, cause):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.05)
    (tmp_path / "later.py").write_text(SIMULATOR)
    env = {"name": "gymnasium", "id": f"{tmp_path}/later.py:Later", "kwargs": {"code": code}, "workers": workers}
    config = config_of("control.horizon=4", "eval.every_steps=0", "rollouts.timeout_seconds=1", env=env)
    with pytest.raises(sapwood.SapwoodError, match=cause):
        sapwood.train(config)
    assert Run(config.output_dir).checkpoint_steps() == [1]


@pytest.mark.slow
def test_rendering_with_no_display_prints_nothing():
    script = "from sapwood.control.envs.gym_env import make_gymnasium as make\n"
    script += "env = make('Acrobot-v1', {}, True); env.reset(); env.render()"
    unset = ("DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "SDL_VIDEODRIVER")
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True, check=True)
    assert "XDG_RUNTIME_DIR" not in done.stderr
