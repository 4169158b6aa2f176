"""Runs real lerobot's π0 and π0.5, in lerobot's own environment. The tests import only its cases and inputs.

cd tests
python -m control.lerobot_pi write FOLDER > control/lerobot_pi.json
python -m control.lerobot_pi act FOLDER
"""

import contextlib
import importlib
import json
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from control import tiny_pi

TASKS = [" pick_up the black\nbowl ", "open the top drawer\n", "put the bowl on the plate and " * 12]
"""The last is too long for π0's prompt."""
FRAMES = {"front": (40, 30, 3), "wrist": (20, 50, 3), "side": (28, 28, 3)}
STATE_SIZE, ACTION_SIZE, HORIZON, ROWS = 8, 7, 4, len(TASKS)
_BASE = {"chunk_size": HORIZON, "n_action_steps": HORIZON, "num_inference_steps": 3}
CASES = {
    "pi0": {"kind": "pi0", "normalization": "MEAN_STD", "cameras": ["wrist", "front", "side"]},
    "pi05": {"kind": "pi05", "normalization": "QUANTILES", "cameras": ["front", "wrist", "side"], "empty_cameras": 1},
    "pi0_relative": {
        "kind": "pi0",
        "normalization": "MIN_MAX",
        "cameras": ["front", "absent", "wrist", "side"],
        "use_relative_actions": True,
        "action_feature_names": ["x", "y", "z", "Gripper_left", "yaw"],
        "min_period": 0.01,
    },
    "pi05_renamed": {
        "kind": "pi05",
        "normalization": "QUANTILE10",
        "cameras": ["camera1", "camera2", "side"],
        "rename_map": {
            "observation.images.wrist": "observation.images.camera1",
            "observation.images.front": "observation.images.camera2",
        },
        "use_relative_actions": True,
        "max_action_dim": 9,
    },
}


def settings_of(case):
    """The arguments of `tiny_pi.write_pi`."""
    return _BASE | CASES[case] | {"cameras": [f"observation.images.{name}" for name in CASES[case]["cameras"]]}


def raw_inputs():
    """The state, each camera's frames and demonstrated actions. Some of the state is outside its statistics' range."""
    generator = torch.Generator().manual_seed(2)
    frames = {name: torch.randint(256, (ROWS, *shape), generator=generator).byte() for name, shape in FRAMES.items()}
    state = 4 * torch.rand(ROWS, STATE_SIZE, generator=generator) - 1.5
    return state, frames, torch.rand(ROWS, HORIZON, ACTION_SIZE, generator=generator)


def noise_and_times(width):
    """What Sapwood draws first from a generator with the seed 3."""
    generator = torch.Generator().manual_seed(3)
    noise = torch.randn(ROWS, HORIZON, width, generator=generator)
    draws = np.random.default_rng(int(torch.randint(2**62, (), generator=generator))).beta(1.5, 1.0, ROWS)
    return noise, torch.tensor(draws * 0.999 + 0.001).float()


def compact(shapes):
    """Each name with its layer's number left out, and then the numbers that it has, and its shape."""
    layers = {}
    for name, shape in shapes.items():
        number = re.search(r"layers\.(\d+)", name)
        key = re.sub(r"layers\.\d+", "layers.N", name), tuple(shape)
        layers.setdefault(key, []).append(int(number[1]) if number else 0)
    assert all(sorted(numbers) == list(range(len(numbers))) for numbers in layers.values())
    return {name: [len(numbers), *shape] for (name, shape), numbers in sorted(layers.items())}


def _classes(kind):
    module = importlib.import_module(f"lerobot.policies.{kind}.modeling_{kind}")
    return module, getattr(module, f"{kind.upper()}Config"), getattr(module, f"{kind.upper()}Policy")


@contextlib.contextmanager
def _shrunk(module, size=tiny_pi.TINY):
    """lerobot fixes its sizes in code, so this changes them as they are handed to transformers."""
    vlm, expert = module.PaliGemmaForConditionalGenerationWithPiGemma, module.PiGemmaForCausalLM

    def variant(name):
        width, mlp = (size.width, size.mlp) if name == "gemma_2b" else (size.expert_width, size.expert_mlp)
        return module.GemmaConfig(width, size.depth, mlp, size.heads, 1, size.head_size)

    def small_vlm(config):
        vision, config.text_config.vocab_size = config.vision_config, size.vocabulary
        vision.hidden_size, vision.intermediate_size = size.vision_width, size.vision_mlp
        vision.num_hidden_layers, vision.projection_dim = size.vision_depth, size.width
        return vlm(config=config)

    def small_expert(config):
        config.vocab_size = size.vocabulary
        return expert(config=config)

    replaced = {"PaliGemmaForConditionalGenerationWithPiGemma": small_vlm, "PiGemmaForCausalLM": small_expert}
    with mock.patch.multiple(module, get_gemma_config=variant, **replaced):
        yield


def _write(case, folder):
    from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature
    from lerobot.policies import make_pre_post_processors

    settings = settings_of(case)
    module, config_class, policy_class = _classes(settings.pop("kind"))
    mode, rename_map = NormalizationMode(settings.pop("normalization")), settings.pop("rename_map", {})
    inputs = {camera: PolicyFeature(FeatureType.VISUAL, (3, 28, 28)) for camera in settings.pop("cameras")}
    tiny_pi.write_tokenizer(folder.with_suffix(".tokenizer"))
    config = config_class(
        input_features=inputs | {"observation.state": PolicyFeature(FeatureType.STATE, (STATE_SIZE,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (ACTION_SIZE,))},
        normalization_mapping={"VISUAL": NormalizationMode.IDENTITY, "STATE": mode, "ACTION": mode},
        image_resolution=(28, 28),
        text_tokenizer_name=str(folder.with_suffix(".tokenizer")),
        device="cpu",
        **settings,
    )
    with _shrunk(module):
        policy = policy_class(config)
    policy.load_state_dict(tiny_pi.random_weights({name: x.shape for name, x in policy.state_dict().items()}))
    policy.save_pretrained(folder)
    statistics = tiny_pi.made_up_statistics(STATE_SIZE, ACTION_SIZE)
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    before.steps[0].rename_map = rename_map
    before.save_pretrained(folder)
    after.save_pretrained(folder)


def _act(folder):
    """The actions, and the flow-matching loss of each row, from the folder as lerobot loads it."""
    from lerobot.policies import make_pre_post_processors

    module, _, policy_class = _classes(json.loads((folder / "config.json").read_text())["type"])
    with _shrunk(module):
        policy = policy_class.from_pretrained(folder).eval()
    before, after = make_pre_post_processors(policy.config, str(folder))
    state, frames, demonstrated = raw_inputs()
    images = {f"observation.images.{name}": x.permute(0, 3, 1, 2) / 255 for name, x in frames.items()}
    batch = before(images | {"observation.state": state, "task": TASKS, "action": demonstrated})
    noise, times = noise_and_times(policy.config.max_action_dim)
    actions = after(policy.predict_action_chunk(batch, noise=noise))[:, : policy.config.n_action_steps]
    with mock.patch.multiple(policy.model, sample_noise=lambda *_: noise, sample_time=lambda *_: times):
        losses = policy.forward(batch, reduction="none")[0]
    return {"actions": actions.double().round(decimals=6).flatten().tolist(), "losses": losses.tolist()}


def _published_shapes(kind):
    _, config_class, policy_class = _classes(kind)
    config = config_class(device="cpu")
    config.device = "meta"
    with torch.device("meta"):
        return compact({name: x.shape for name, x in policy_class(config).state_dict().items()})


if __name__ == "__main__":
    command, root = sys.argv[1], Path(sys.argv[2])
    results = {}
    with contextlib.redirect_stdout(sys.stderr):
        if command == "write":
            root.mkdir(parents=True, exist_ok=True)
            results = {f"{kind} shapes": _published_shapes(kind) for kind in ("pi0", "pi05")}
            for name in CASES:
                _write(name, root / name)
        results |= {path.parent.name: _act(path.parent) for path in sorted(root.glob("*/config.json"))}
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items()) + "\n}")
