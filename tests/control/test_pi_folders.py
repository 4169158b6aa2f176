"""Which LeRobot folders π0 takes, for which environments, and how it refuses the rest."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from control.tiny_pi import PUBLISHED, shapes_of, write_pi
from safetensors.torch import load_file, save_file

import sapwood
from sapwood.config.choice import PolicyChoice
from sapwood.control.notices import say_once
from sapwood.control.policies.base_policy import new_policy
from sapwood.control.policies.pi.cameras import match_cameras
from sapwood.control.policies.pi.lerobot_config import LeRobotConfig
from sapwood.control.policies.pi.weight_file import empty_model
from sapwood.control.policies.pretrained_policy import trained_state
from sapwood.core.errors import InputError

FRAME = 28, 28, 3
SPACES = sapwood.Spaces({"state": (8,), "images.image": FRAME, "images.wrist_image": FRAME}, (-1.0,) * 7, (1.0,) * 7)
VLM = "model.paligemma_with_expert.paligemma"
EMBEDDING = f"{VLM}.model.language_model.embed_tokens.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_pi(tmp_path_factory.mktemp("pi0"), "pi0", chunk_size=3, num_inference_steps=1)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "pi0")


def built(folder, spaces=SPACES, **options):
    return new_policy(PolicyChoice.parse({"name": "pi0", "model": str(folder), "instruction": "a"} | options), spaces)


def loaded(*arguments, **options):
    (policy := built(*arguments, **options)).load(torch.device("cpu"))
    return policy


def act(policy):
    seen = {name: torch.ones(1, *shape).byte() for name, shape in policy.spaces.observations.items()}
    seen["state"] = seen["state"].float()
    return policy.predict_action_batch(seen, 0, torch.Generator().manual_seed(0)).actions


def edit(path, change):
    is_json = path.suffix == ".json"
    content = json.loads(path.read_text()) if is_json else {name: x.clone() for name, x in load_file(path).items()}
    change(content)
    path.write_text(json.dumps(content)) if is_json else save_file(content, path)


def test_the_older_names_of_published_folders_give_the_same_actions(original, folder):
    def as_published(weights):
        weights[f"{VLM}.lm_head.weight"] = weights.pop(EMBEDDING)
        for name in list(weights):
            older = name.removeprefix("model.").replace("vision_tower.", "vision_tower.vision_model.")
            weights[older] = weights.pop(name)

    edit(folder / "model.safetensors", as_published)
    assert act(loaded(folder)).equal(act(loaded(original)))


def test_a_saved_policy_is_refused_on_other_base_weights(original, folder):
    edit(folder / "model.safetensors", lambda weights: weights[EMBEDDING].add_(1))
    with pytest.raises(InputError, match=r"another policy\.model"):
        loaded(folder).load_state_dict(trained_state(loaded(original)), strict=False)


def test_a_base_checkpoint_takes_another_robots_statistics_and_exports_them(tmp_path):
    base = write_pi(tmp_path / "base", "pi0", cameras=[], state_size=32, action_size=32, statistics={}, chunk_size=2)
    spaces = sapwood.Spaces({"state": (2,)}, (-99.0,), (99.0,))
    stats = {"observation.state": {"mean": [0, 0], "std": [1, 1]}, "action": {"mean": [50], "std": [2]}}
    (tmp_path / "stats.json").write_text(json.dumps(stats))
    policy = loaded(base, spaces, statistics=tmp_path / "stats.json")
    torch.testing.assert_close(act(policy)[..., 0], 50 + 2 * act(loaded(base, spaces))[..., 0])
    policy.export(tmp_path / "out")
    assert act(loaded(tmp_path / "out", spaces))[..., 0].equal(act(policy)[..., 0])


def step(number, **options):
    return lambda pipeline: pipeline["steps"][number]["config"].update(options)


PRE, STATISTICS = "policy_preprocessor.json", "policy_preprocessor_step_6_normalizer_processor.safetensors"


def test_the_relative_step_is_read_under_its_former_name_and_exported_under_todays(original, tmp_path):
    folder = write_pi(tmp_path / "old", "pi0", chunk_size=3, num_inference_steps=1, use_relative_actions=True)
    edit(folder / PRE, lambda x: x["steps"][5].update(registry_name="delta_actions_processor"))
    policy = loaded(folder)
    torch.testing.assert_close(act(policy)[..., :7], act(loaded(original))[..., :7] + 1)  # the state is all ones
    policy.export(tmp_path / "out")
    assert json.loads((tmp_path / "out" / PRE).read_text())["steps"][5]["registry_name"] == "relative_actions_processor"


def test_an_export_names_its_cameras_and_no_path_or_repository_of_its_base(folder, tmp_path):
    private = {"pretrained_path": "/home/alice/a", "text_tokenizer_name": "/home/alice/b", "repo_id": "alice/c"}
    edit(folder / "config.json", lambda x: x.update(private))
    code = loaded(folder).export(tmp_path / "out").code
    assert "# 'observation.images.image2' takes the frames of 'images.wrist_image'" in code.splitlines()
    texts = "".join(path.read_text() for path in (tmp_path / "out").rglob("*.json"))
    assert "alice" not in texts and str(tmp_path) not in texts


@pytest.mark.skipif(not hasattr(transformers, "PI05Config"), reason="this transformers has no π0.5")
def test_an_old_pi05_can_have_the_padded_prompt_that_it_was_trained_on(tmp_path, caplog):
    folder = write_pi(tmp_path / "old", "pi05", statistics={}, chunk_size=1, num_inference_steps=1)
    edit(folder / "config.json", lambda x: x.pop("use_relative_actions"))
    say_once.cache_clear()
    padded, plain = (loaded(folder, name="pi05", pad_state=pads) for pads in (True, False))
    for policy, bins in (padded, ["255"] * 8 + ["128"] * 24), (plain, ["255"] * 8):
        act(policy)
        assert f"Task: a, State: {' '.join(bins)};\nAction: " in policy._prompts._known
    with pytest.raises(InputError, match="or pad_state"):
        plain.load_state_dict(trained_state(padded), strict=False)
    assert "pad_state" not in caplog.text
    built(folder, name="pi05")
    assert "set policy.pad_state=true" in caplog.text
    assert "its actions will differ" in padded.export(tmp_path / "out").code


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        (STATISTICS, None, f"has no {STATISTICS}"),
        ("model.safetensors", lambda x: x.pop("model.state_proj.bias"), "lacks embed_action_time.state_proj.bias"),
        ("model.safetensors", lambda x: x.update({"model.extra": torch.ones(1)}), "doesn't: model.extra"),
        ("config.json", lambda x: x.update(max_action_dim=16), r"action_in_proj.weight of shape \[16, 32\]"),
        ("config.json", lambda x: x.update(type="pi05"), "Set policy.name=pi05"),
        ("config.json", lambda x: x.update(use_visual_memory=True), "sets use_visual_memory"),
        ("config.json", lambda x: x.update(rtc_config={"enabled": True}), "sets rtc_config"),
        ("config.json", lambda x: x.update(chunk_size="many"), "config.json: chunk_size"),
        (PRE, lambda x: x["steps"].append({"class": "my.Crop"}), "has the step my.Crop"),
        (PRE, lambda x: x["steps"].pop(2), "must have the steps .'pi0_new_line_processor'"),
        (PRE, step(6, clip=True), "gives normalizer_processor the option clip"),
        (PRE, step(6, norm_map={"STATE": "LOG"}), "normalises observation.state by LOG"),
        (PRE, step(6, norm_map={"VISUAL": "MEAN_STD"}), "normalises images by MEAN_STD"),
        (PRE, lambda x: x["steps"][6].update(state_file="../stats"), "outside that folder"),
        (STATISTICS, lambda x: x.pop("action.std"), "lack action.std"),
    ],
)
def test_a_folder_that_is_partial_or_does_more_is_refused_by_name(folder, file, change, message):
    edit(folder / file, change) if change else (folder / file).unlink()
    with pytest.raises(InputError, match=message):
        built(folder)


def test_a_cut_off_download_is_refused(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-4])
    with pytest.raises(InputError, match="damaged or partly downloaded"):
        built(folder)


def test_a_published_model_that_lost_its_last_layers_is_refused():
    with pytest.raises(InputError, match=r"lacks model\.dit\.layers\.17\."):
        empty_model(LeRobotConfig(type="pi0"), shapes_of("pi0", replace(PUBLISHED, depth=17)), "")


def test_openpis_layout_is_refused_by_name(tmp_path):
    (assets := tmp_path / "physical-intelligence/libero").mkdir(parents=True)
    (assets / "norm_stats.json").write_text("{}")
    with pytest.raises(InputError, match="openpi's layout"):
        built(tmp_path)


def test_a_missing_tokenizer_can_be_named(original, folder):
    shutil.rmtree(folder / "tokenizer")
    with pytest.raises(InputError, match=r"policy\.tokenizer can name another"):
        built(folder)
    assert act(loaded(folder, tokenizer=str(original / "tokenizer"))).equal(act(loaded(original)))


def test_an_older_transformers_is_named(monkeypatch):
    older = type("transformers", (), {"__version__": transformers.__version__})
    monkeypatch.setattr("sapwood.control.policies.pi.weight_file.transformers", older)
    with pytest.raises(InputError, match=r"has no pi05 model.*transformers>=5\.27"):
        empty_model(LeRobotConfig(type="pi05"), {}, "")


@pytest.mark.parametrize(
    ("spaces", "options", "message"),
    [
        (replace(SPACES, observations={"state": (9,)}), {}, "state has 9 numbers, and the checkpoint's has 8"),
        (replace(SPACES, low=(0.0,), high=(1.0,)), {}, "action has 1 numbers, and the checkpoint's has 7"),
        (replace(SPACES, is_discrete=True), {}, "needs a state and continuous actions"),
        (SPACES, {"instruction": None}, "set policy.instruction"),
        (replace(SPACES, observations={"state": (8,), "instruction": (512,)}), {}, "remove policy.instruction"),
        (SPACES, {"chunk": 4}, "the model gives 3 actions"),
        (SPACES, {"lora_rank": 8}, "needs policy.vlm=lora"),
        (SPACES, {"pad_state": True}, "pad_state would be ignored"),
        (SPACES, {"expert": "frozen"}, "nothing would be trained"),
        (SPACES, {"cameras": {"top": "image"}}, "names top, and the environment has"),
        (SPACES, {"cameras": {"image": "top"}}, "names top, and the checkpoint has"),
        (SPACES, {"cameras": {"image": "image2", "wrist_image": "image2"}}, "two cameras"),
        (replace(SPACES, observations={**SPACES.observations, "images.top": FRAME}), {}, "none is left for images.top"),
        (replace(SPACES, observations={"state": (8,), "image": (28, 28, 1)}), {}, "takes RGB frames"),
    ],
)
def test_an_environment_or_option_that_does_not_fit_is_refused(original, spaces, options, message):
    with pytest.raises(InputError, match=message):
        built(original, spaces, **options)


def test_cloning_fewer_actions_than_are_denoised_is_refused(original):
    with pytest.raises(InputError, match=r"Set policy\.chunk and policy\.horizon"):
        built(original, chunk=2).imitate({}, torch.zeros(1, 2, 7), torch.Generator())


@pytest.mark.parametrize(
    ("slots", "chosen", "expected"),
    [
        (["image", "image2", "empty_camera_0"], None, {"image": "image", "wrist_image": "image2"}),
        (["empty_camera_0", "left", "image"], None, {"wrist_image": "left", "image": "image"}),
        (["base", "left", "right"], {"wrist_image": "right"}, {"image": "base", "wrist_image": "right"}),
        (["image"], {"image": None}, {"wrist_image": "image"}),
    ],
)
def test_cameras_go_where_they_are_told_then_by_name_then_by_order(slots, chosen, expected):
    matched = match_cameras(SPACES, [f"observation.images.{slot}" for slot in slots], {}, chosen)
    assert list(matched.items()) == [(f"images.{a}", f"observation.images.{b}") for a, b in expected.items()]
