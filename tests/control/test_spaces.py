"""Several cameras, an instruction, channel-first and nested frames, and Dict or Tuple actions."""

import json
import socket
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

import sapwood
from sapwood.commands.export import export
from sapwood.config.choice import PolicyChoice
from sapwood.control.envs.driver import Driver
from sapwood.control.envs.robot_protocol import decode, encode
from sapwood.control.envs.spaces import Spaces, decode_instructions, encode_instruction
from sapwood.control.policies.base_policy import new_policy
from sapwood.runs.saved_model import SavedModel

PAIR, GRIP = Box(-1, 1, (2,)), Box(0, 1, (1,))
TASKS = "put the bowl on the plate", "put the plate on the bowl"


def frame(*shape):
    return Box(0, 255, shape, np.uint8)


CASES = {
    "channels first": (frame(4, 84, 84), Discrete(3)),
    "two cameras": (Dict(wrist=frame(36, 36, 3), front=frame(36, 36, 3)), Discrete(3)),
    "dict action": (frame(36, 36, 3), Dict(arm=PAIR, grip=GRIP)),
    "nested": (Tuple([Dict(rgb=frame(3, 20, 20)), PAIR]), Tuple([PAIR, Discrete(2)])),
}


class Sampled(gymnasium.Env):
    def __init__(self, sees=PAIR, does=PAIR, case=None):
        self.observation_space, self.action_space = CASES[case] if case else (sees, does)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.done = action
        return self.shown, float(self.np_random.random()), True, False, {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


class Told(gymnasium.Env):
    """Only the order of the instruction's words says which action pays."""

    action_space = Discrete(2)

    def __init__(self, cameras=()):
        self.parts = {"joints": PAIR} | {name: frame(8, 8, 3) for name in cameras}
        self.observation_space = Dict(self.parts | {"task": Discrete(1)})  # its space is not looked at

    def reset(self, *, seed=None, options=None):
        self.task = seed // 2 % 2
        self.shown = {name: np.zeros(x.shape, x.dtype) for name, x in self.parts.items()} | {"task": TASKS[self.task]}
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.task), True, False, {"success": action == self.task}


def own(name, **options):
    return {"name": "gymnasium", "id": f"{__file__}:{name}"} | options


def observe(space, **options):
    driver = Driver(env := Sampled(space), **options)
    seen = driver.reset(0)
    assert {name: part.shape for name, part in seen.items()} == driver.spaces.observations
    return seen, env.shown


@pytest.mark.parametrize("case", CASES)
def test_a_cnn_trains_on_it(config_of, case):
    settings = "policy.name=cnn", "control.horizon=2", "loop={iterations: 1, epochs: 1}", "eval.every_steps=0"
    (line,) = sapwood.train(config_of(*settings, env=own("Sampled", kwargs={"case": case}))).metrics()
    assert line["env_steps"] == 4 and line["grad_norm"] > 0


def test_channels_first_is_transposed_unless_it_could_be_channels_last():
    seen, raw = observe(frame(3, 20, 30))
    assert np.array_equal(seen["image"], np.moveaxis(raw, 0, 2))
    seen, raw = observe(frame(3, 16, 16))
    assert np.array_equal(seen["image"], raw)


def test_several_cameras_are_named_by_their_paths_and_the_rest_is_flattened_as_gymnasium_does():
    rest = Dict(arm=Dict(cell=Discrete(3)), speed=PAIR)
    space = Dict(arm=Dict(cell=Discrete(3), eyes=Tuple([frame(3, 20, 20)])), front=frame(6, 5, 3), speed=PAIR)
    seen, raw = observe(space, nested_frames=True)
    assert list(seen) == ["state", "images.arm.eyes.0", "images.front"]
    assert np.array_equal(seen["images.arm.eyes.0"][..., 1], raw["arm"]["eyes"][0][1])
    assert np.array_equal(seen["images.front"], raw["front"])
    assert np.array_equal(seen["state"], spaces.flatten(rest, raw))


def test_nested_frames_and_text_stay_in_the_state_unless_asked_for(config_of, caplog):
    space = Dict(inner=Dict(picture=frame(20, 20, 1)), task=Text(5))
    seen, raw = observe(space)
    assert list(seen) == ["state"] and np.array_equal(seen["state"], spaces.flatten(space, raw))
    assert "inner.picture is flattened into the state" in caplog.text
    run = sapwood.train(config_of("control.horizon=2", env=own("Sampled", kwargs={"case": "nested"})))
    assert json.loads(next(run.folder.rglob("spaces.json")).read_text())["observations"] == {"state": [1202]}


def test_an_instruction_is_observed_beside_rendered_pixels():
    seen, raw = observe(Dict(task=Text(9), speed=PAIR), instruction_key="task", pixels=4, kept_state=1)
    assert decode_instructions(seen["instruction"][None]) == [raw["task"]] and seen["state"] == raw["speed"][0]


def act(space, *numbers):
    driver = Driver(env := Sampled(does=space))
    driver.reset(0)
    driver.step(np.float32([numbers]))
    return driver, env.done


def test_an_action_is_clipped_and_rebuilt_in_its_own_form():
    driver, done = act(Dict(arm=Tuple([Box(-1, 1, (1, 2)), GRIP]), lamp=Discrete(2, start=3)), 0.5, -7, 0.25, 3.6)
    assert (driver.spaces.low, driver.spaces.high, driver.spaces.is_discrete) == ((-1, -1, 0, 3), (1, 1, 1, 4), False)
    assert (done["arm"][0].tolist(), done["arm"][1].tolist(), done["lamp"]) == ([[0.5, -1]], [0.25], 4)
    driver, done = act(Tuple([Discrete(5), MultiDiscrete([2, 3]), MultiBinary(1)]), 4, 1, 2, 0)
    assert driver.spaces.is_discrete and (done[0], done[1].tolist(), done[2].tolist()) == (4, [1, 2], [0])


def test_an_experts_action_is_flattened_in_the_spaces_order():
    env = Sampled(does=Dict(arm=PAIR, grip=Discrete(2)))
    env.expert_action = lambda: {"grip": 1, "arm": [0.5, -0.5]}
    (driver := Driver(env)).reset(0)
    assert driver.expert_action().tolist() == [0.5, -0.5, 1]


@pytest.mark.parametrize(
    ("env", "key", "cause"),
    [
        (Sampled(does=Dict(arm=PAIR, tool=Discrete(3))), None, r"tool is Discrete\(3\), beside continuous parts"),
        (Sampled(does=Dict(say=Text(3))), None, "an action space must be .* not Text"),
        (Sampled(does=Dict()), None, "is empty"),
        (Sampled(Dict(task=Text(3), speed=PAIR)), "tsk", "'tsk'.*whose keys are .*'task'"),
        (Sampled(), "task", "which is no Dict"),
        (Sampled(Dict(task=PAIR, speed=PAIR)), "task", "is the instruction, so it must be a str, not an array"),
        (Sampled(Dict(task=Text(600, min_length=600), speed=PAIR)), "task", "at most 512 bytes"),
    ],
)
def test_what_cannot_be_used_is_refused_with_its_cause(env, key, cause):
    with pytest.raises(sapwood.InputError, match=cause):
        Driver(env, instruction_key=key).reset(0)


def test_one_run_learns_a_different_action_for_each_instruction(config_of):
    settings = "loop={iterations: 4, learning_rate: 0.01}", "control.horizon=16", "eval.max_tasks=16"
    run = sapwood.train(config_of(*settings, env=own("Told", instruction_key="task")))
    assert run.evaluations()[-1]["success"] == 1


@pytest.mark.slow
def test_an_export_takes_state_then_cameras_then_instruction(config_of, tmp_path):
    env = own("Told", instruction_key="task", kwargs={"cameras": ["wrist", "front"]}, workers=1)
    settings = "loop={iterations: 8, learning_rate: 0.003}", "control.horizon=16", "policy.name=cnn"
    run = sapwood.train(config_of(*settings, env=env))
    export(SavedModel.find(run.folder), tmp_path / "policy", merge=False)
    program = torch.export.load(tmp_path / "policy/policy.pt2").module()
    frames = torch.zeros(3, 8, 8, 3, dtype=torch.uint8)
    texts = torch.from_numpy(np.stack([encode_instruction(TASKS[task]) for task in (1, 0, 1)]))
    assert program(torch.zeros(3, 2), frames, frames.clone(), texts).tolist() == [1, 0, 1]


def test_the_world_model_refuses_an_instruction(config_of):
    with pytest.raises(sapwood.InputError, match=r"predicts only a state, and the environment gives .*instruction"):
        sapwood.train(config_of("control.world_model={}", env=own("Told", instruction_key="task")))


@pytest.mark.parametrize("name", ["cnn", "flow"])
def test_a_policy_uses_every_part_whatever_their_order(name):
    shapes = {"images.b": (9, 7, 1), "images.a": (8, 8, 3), "instruction": (512,)}
    choice, random = PolicyChoice.parse({"name": name}), torch.Generator().manual_seed(0)
    policy, other = (new_policy(choice, Spaces(dict(x), (-1,), (1,))) for x in (shapes.items(), sorted(shapes.items())))
    seen = {key: torch.randint(256, (1, *shape), dtype=torch.uint8, generator=random) for key, shape in shapes.items()}
    actions = policy.predict_action_batch(seen, 0).actions
    assert torch.equal(other.predict_action_batch(seen, 0).actions, actions)
    for key in shapes:
        assert not torch.equal(policy.predict_action_batch(seen | {key: seen[key] // 2}, 0).actions, actions)


def test_one_cameras_weights_keep_their_names():
    policy = new_policy(PolicyChoice.parse({"name": "cnn"}), Spaces({"image": (8, 8, 3)}, (-1,), (1,)))
    assert list(policy.state_dict())[:4] == ["encoder.0.weight", "encoder.0.bias", "encoder.3.weight", "encoder.3.bias"]


def test_the_protocol_sends_frames_as_base64_and_the_instruction_as_text():
    shapes = {"state": (1,), "images.a": (1, 1, 3), "instruction": (512,)}
    message = {"state": [0.5], "images.a": "AQID", "instruction": "öffne"}
    seen = decode(message, Spaces(shapes, (0,), (1,)))
    assert seen["images.a"].tolist() == [[[1, 2, 3]]] and bytes(seen["instruction"][:7]) == "öffne\0".encode()
    assert encode(seen) == message


def test_frames_too_large_for_a_reply_are_refused_before_the_robot_moves(config_of, monkeypatch):
    monkeypatch.setenv("SAPWOOD_ROBOT_KEY", "a-key")
    hello = {"spaces": {"observations": {"images.a": [3000, 3000, 3], "images.b": [3000, 3000, 3]}}}
    hello["spaces"] |= {"low": [0], "high": [1]}

    def greet():
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(json.dumps(hello).encode() + b"\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=greet, daemon=True).start()
        with pytest.raises(sapwood.InputError, match="at most 64 MiB"):
            sapwood.train(config_of(env={"name": "remote", "address": f"127.0.0.1:{listener.getsockname()[1]}"}))
