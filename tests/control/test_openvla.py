"""The `openvla` policy: sampling, scoring, training, and the folders and options that it refuses."""

import json
import logging
import os
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from hashlib import sha256
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import torch
from control.tiny_openvla import OBSERVATIONS, SPACES, STATISTICS, openvla_policy, perturbed, write_openvla
from safetensors.torch import load_file, save_file
from servers import LoopbackServer
from toys import toy

import sapwood
from sapwood.commands.export import export
from sapwood.config.choice import PolicyChoice
from sapwood.control.envs.spaces import encode_instruction
from sapwood.control.notices import say_once
from sapwood.control.policies.base_policy import new_policy
from sapwood.control.policies.pretrained_policy import trained_state
from sapwood.runs.saved_model import SavedModel

slow = pytest.mark.slow
both_variants = pytest.mark.parametrize("variant", ["openvla", "oft"])
FIRST_SHARD = "model-00001-of-00002.safetensors"
GRPO = "loop.advantage=grpo", "loop.group_size=8"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_openvla(tmp_path_factory.mktemp("openvla"))


@pytest.fixture(scope="module")
def policies(folder):
    options = {"temperature": 1.6, "gripper": "binary_negated"}
    return {variant: perturbed(openvla_policy(folder, variant=variant, **options)) for variant in ("openvla", "oft")}


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def rows(*which):
    return {name: part[list(which)] for name, part in OBSERVATIONS.items()}


def unloaded(folder, spaces=SPACES, **options):
    given = {"name": "openvla", "model": str(folder), "unnorm_key": "libero_spatial"} | options
    return new_policy(PolicyChoice.parse(given), spaces)


def gradients(policy, observations, actions):
    logprobs, entropy, values = policy.default_forward(observations, actions)
    return torch.autograd.grad(logprobs.sum() + entropy.sum() + values.sum(), list(policy.parameters()))


@both_variants
def test_scoring_gives_the_sampled_logprobs_and_values(policies, variant):
    policy = policies[variant]
    actions, logprobs = policy.predict_action_batch(OBSERVATIONS, 1, torch.Generator().manual_seed(0))
    assert set(actions[..., 6].flatten().tolist()) <= {-1, 1}
    scores = policy.default_forward(rows(3, 1), actions[[3, 1]])
    torch.testing.assert_close(scores.logprobs, logprobs[[3, 1]])
    torch.testing.assert_close(scores.values, policy.recorded_values(actions)[[3, 1]])


@both_variants
def test_equal_rows_are_computed_once_and_any_cut_gives_the_gradient_of_separate_rows(policies, variant, monkeypatch):
    policy, order, seen = policies[variant], (0, 1, 0, 3), []
    actions, _ = policy.predict_action_batch(rows(*order), 1, torch.Generator().manual_seed(0))
    alone = [gradients(policy, rows(row), own[None]) for row, own in zip(order, actions, strict=True)]
    for module in policy.model.encoder.projector["fc1"], policy.model.decoder.layers[0]:
        forward = module.forward
        monkeypatch.setattr(module, "forward", lambda x, *more, f=forward: seen.append(len(x)) or f(x, *more))
    policy.default_forward(rows(0), actions[:1])
    policy.default_forward(rows(0, 0, 0), actions[[0, 0, 0]])
    assert seen[0] == 1 and seen[:2] == seen[2:]
    for budget in (1536, 3):  # 3 cuts through a frame's 4 patches
        monkeypatch.setattr(policy.model, "token_budget", budget)
        together = gradients(policy, rows(*order), actions)
        torch.testing.assert_close(together, tuple(map(sum, zip(*alone, strict=True))), atol=2e-4, rtol=1e-3)


@both_variants
def test_tokens_are_drawn_at_the_policys_temperature(folder, policies, variant):
    """At a temperature near 0 every draw is the likeliest token, and at a very high one all 256 are as likely."""
    cold, hot = (openvla_policy(folder, variant=variant, temperature=x) for x in (1e-5, 1e5))
    generator = torch.Generator().manual_seed(0)
    likeliest = cold.predict_action_batch(OBSERVATIONS, 0).actions
    assert torch.equal(cold.predict_action_batch(OBSERVATIONS, 1, generator).actions, likeliest)
    actions, logprobs = hot.predict_action_batch(OBSERVATIONS, 1, generator)
    assert (actions != likeliest)[..., 7:14].float().mean() > 0.9
    torch.testing.assert_close(logprobs, torch.full_like(logprobs, -7 * 5.54518), atol=1e-3, rtol=0)


def test_demonstrations_take_the_bins_of_upstreams_fine_tuning(folder, policies):
    """Bin i is from -1 + 2i/255 up. On LIBERO, -1 opens the gripper, which a data set writes as 1."""
    low, high = torch.tensor([STATISTICS["q01"], STATISTICS["q99"]])
    actions = (low + (high - low) * torch.tensor([-0.5, 0.001, 0.25, 0.5, 0.999, 2, 0])).repeat(2, 1, 1)
    actions[:, 0, 6] = torch.tensor([-1.0, 1.0])
    bins = torch.tensor([[[0, 0, 63, 127, 254, 255, 255]], [[0, 0, 63, 127, 254, 255, 127]]])
    plain = perturbed(openvla_policy(folder))
    expected = plain.default_forward(rows(0, 1), torch.cat([actions, bins, actions[..., :1]], 2)).logprobs
    torch.testing.assert_close(policies["openvla"].imitate(rows(0, 1), actions, None).logprobs, expected)
    assert policies["openvla"].bins.actions(bins)[:, 0, 6].tolist() == [-1, 1]


def test_only_the_chosen_camera_and_the_instruction_count(folder, policies):
    def logprobs(policy, **changes):
        return policy.predict_action_batch(OBSERVATIONS | changes, 0).logprobs

    first, wrist = openvla_policy(folder), openvla_policy(folder, camera="wrist_image")
    swapped = {"images.image": OBSERVATIONS["images.wrist_image"], "state": OBSERVATIONS["state"] + 1}
    assert torch.equal(logprobs(wrist), logprobs(first, **swapped))
    assert not torch.equal(logprobs(wrist), logprobs(first))

    silent = replace(SPACES, observations={"images.image": SPACES.observations["images.image"]})
    told = torch.from_numpy(encode_instruction("stop </s>")).expand(4, -1)
    assert torch.equal(
        logprobs(openvla_policy(folder, silent, instruction="Stop </s>")), logprobs(first, instruction=told)
    )
    assert 2 not in first._text("stop </s>")


def test_a_saved_policy_loads_only_with_its_own_base_variant_and_statistics(folder, policies, copy):
    state, tensors = trained_state(policies["oft"]), load_file(folder / FIRST_SHARD)
    assert {name.partition(".")[0] for name in state} == {"adapter", "value_head", "meaning"}
    tower = next(name for name in tensors if name.startswith("vision_backbone"))
    save_file(tensors | {tower: tensors[tower] + 1}, copy / FIRST_SHARD)
    openvla_policy(folder, variant="oft").load_state_dict(state)
    for change in ({"variant": "oft_rlinf"}, {"chunk": 4}, {"unnorm_key": "bridge_orig"}, {"model": str(copy)}):
        with pytest.raises(sapwood.InputError, match=r"another policy\.model, variant, chunk or unnorm_key"):
            openvla_policy(folder, **{"variant": "oft"} | change).load_state_dict(state)


def test_a_saved_policy_is_refused_once_its_statistics_have_been_edited(policies, copy):
    edit("dataset_statistics.json", libero_spatial_no_noops={"action": STATISTICS | {"q99": [1] * 7}})(copy)
    with pytest.raises(sapwood.InputError, match="or other statistics"):
        openvla_policy(copy).load_state_dict(trained_state(policies["openvla"]))


def test_a_fine_tuned_models_own_statistics_win_over_those_left_in_its_config(copy):
    """Upstream's evaluation replaces the config's with the file's, and only then tries the suffix."""
    edit("config.json", norm_stats={"libero_spatial": {"action": {"q01": [-9] * 7, "q99": [9] * 7}}})(copy)
    assert unloaded(copy).bins.table[:6, 0].tolist() == pytest.approx(STATISTICS["q01"][:6], abs=0.01)


def test_liberos_statistics_with_an_unconverted_gripper_get_a_warning(folder, caplog):
    say_once.cache_clear()
    unloaded(folder, gripper="binary_negated"), unloaded(folder, unnorm_key="bridge_orig")
    assert "policy.gripper" not in caplog.text
    unloaded(folder)
    assert "needs policy.gripper=binary_negated" in caplog.text


def edit(file, **changes):
    return lambda folder: (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))


def edit_weights(change):
    return lambda folder: save_file(change(load_file(folder / FIRST_SHARD)), folder / FIRST_SHARD)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: (x / "action_head--150000_checkpoint.pt").touch(), "L1 or diffusion action head.*no action prob"),
        (lambda x: (x / "proprio_projector--9_checkpoint.pt").touch(), "projector of the robot's state"),
        (lambda x: (x / FIRST_SHARD).unlink(), f"has no {FIRST_SHARD}"),
        (lambda x: os.truncate(x / FIRST_SHARD, 50_000), f"can't load {FIRST_SHARD}"),
        (lambda x: (x / "model.safetensors.index.json").unlink(), "has no weights"),
        (lambda x: (x / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda x: (x / "config.json").write_text("{"), "can't read config.json"),
        (edit_weights(lambda x: dict(list(x.items())[1:])), "not a whole OpenVLA: it has no weights for"),
        (edit_weights(lambda x: x | {"head.weight": torch.ones(1)}), "no place for, such as head.weight"),
        (edit_weights(lambda x: {name: x[name].char() for name in x}), "is I8 .* should be floats"),
        (edit("config.json", model_type="llama"), "model_type 'llama'"),
        (edit("config.json", text_config=3), "config.json of .* is not OpenVLA's"),
        (edit("config.json", vision_backbone_id="siglip-vit-so400m"), "vision_backbone_id 'siglip-vit-so400m'"),
        (edit("config.json", timm_model_args=[{"embed_dim": 32, "depth": 3}, {"depth": 3}]), "doesn't fit its config"),
        (edit("preprocessor_config.json", image_resize_strategy="letterbox"), "image_resize_strategy 'letterbox'"),
        (edit("dataset_statistics.json", libero_spatial={"action": {"q01": [0]}}), "finite q01 and q99"),
    ],
)
def test_a_folder_that_is_partial_or_of_another_kind_is_refused_before_any_weight_is_read(copy, damage, message):
    damage(copy)
    with pytest.raises(sapwood.InputError, match=message):
        unloaded(copy)


@pytest.mark.parametrize(
    ("spaces", "options", "message"),
    [
        (SPACES, {"unnorm_key": None}, "set policy.unnorm_key to one of .*bridge_orig"),
        (SPACES, {"unnorm_key": "bridge_orug"}, "Did you mean .?bridge_orig"),
        (SPACES, {"camera": "side"}, "cameras are image, wrist_image"),
        (SPACES, {"chunk": 8}, "one action at a time"),
        (SPACES, {"instruction": "Go."}, "remove policy.instruction"),
        (replace(SPACES, observations={"image": (8, 8, 3)}), {}, "Set policy.instruction"),
        (replace(SPACES, observations={"image": (8, 8, 1)}), {"instruction": "Go."}, "needs RGB frames"),
        (replace(SPACES, observations={"state": (8,)}), {}, "needs a camera"),
        (replace(SPACES, low=(0,), high=(1,)), {}, "have 7 numbers, and the environment takes 1"),
    ],
)
def test_an_environment_or_option_that_does_not_fit_is_refused(folder, spaces, options, message):
    with pytest.raises(sapwood.InputError, match=message):
        unloaded(folder, spaces, **options)


def test_a_folder_saved_by_the_other_variant_or_with_a_critic_gets_a_notice(copy, caplog):
    (copy / "modeling_prismatic.py").write_text("raise SystemExit(NUM_ACTIONS_CHUNK)")
    edit_weights(lambda x: x | {"value_head.mlp.0.weight": torch.ones(1)})(copy)
    with caplog.at_level(logging.INFO, "sapwood"):
        unloaded(copy, variant="oft")
        assert "value head of" in caplog.text and "saved with" not in caplog.text
        unloaded(copy)
    assert "saved with OpenVLA-OFT's code, and policy.variant is openvla" in caplog.text


@pytest.fixture(scope="module")
def match_folder(tmp_path_factory):
    return write_openvla(tmp_path_factory.mktemp("match"), action={"q01": [100, 100], "q99": [300, 300]})


@pytest.fixture
def match_config(config_of, match_folder):
    policy = {"name": "openvla", "model": str(match_folder), "unnorm_key": "libero_goal", "instruction": "Say it."}
    env = toy("Match", sees="image", does="box")
    return lambda *overrides: config_of("loop.epochs=1", *overrides, env=env, policy=policy | {"lora_rank": 4})


def test_ppo_starts_each_update_at_a_ratio_of_one_and_its_export_is_the_trained_policy(match_config, tmp_path):
    run = sapwood.train(
        config := match_config("control.horizon=3", "policy.temperature=1.6", "loop.learning_rate=1e-2")
    )
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in run.metrics())

    saved, out = SavedModel.find(run.folder), tmp_path / "out"
    assert "AutoModelForVision2Seq" in export(saved, out, merge=False)
    spaces = sapwood.Spaces({"image": (12, 10, 3)}, (100.0,) * 2, (300.0,) * 2)
    trained, merged = (
        openvla_policy(x, spaces, **config.policy.options | {"model": str(x)})
        for x in (config.policy.options["model"], out)
    )
    seen = {"image": OBSERVATIONS["images.image"][:, :12, :10]}
    before = trained.predict_action_batch(seen, 0).logprobs
    trained.load_state_dict(load_file(saved.checkpoint / "policy.safetensors"))
    after = trained.predict_action_batch(seen, 0).logprobs
    torch.testing.assert_close(merged.predict_action_batch(seen, 0).logprobs, after)
    assert (before - after).abs().max() > 1e-3


@slow
@pytest.mark.parametrize("method", [GRPO, ("control.expert_episodes=8",)], ids=["grpo", "cloning"])
@both_variants
def test_it_learns_to_act_on_what_it_sees(match_config, variant, method):
    sizes = "loop.iterations=40", "loop.batch_size=8", "loop.learning_rate=1e-2", "eval.max_tasks=16"
    run = sapwood.train(match_config(*method, *sizes, f"policy.variant={variant}", "policy.chunk=1"))
    assert run.evaluations()[0]["success"] < run.evaluations()[-1]["success"] == 1


@slow
@both_variants
def test_a_resumed_run_in_bfloat16_is_the_uninterrupted_one(match_config, tmp_path, variant):
    settings = *GRPO, f"policy.variant={variant}", "policy.dtype=bfloat16", "loop.beta_kl=0.1"
    whole = sapwood.train(match_config(*settings, "loop.iterations=4", f"output_dir={tmp_path / 'whole'}"))
    resumed = sapwood.resume(sapwood.train(match_config(*settings)).folder, ["loop.iterations=4"])
    weights = (load_file(SavedModel.find(run.folder).checkpoint / "policy.safetensors") for run in (whole, resumed))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert all(line["float_bits"] == 16 and line["logprob_gap"] < 0.1 for line in whole.metrics())


@slow
@pytest.mark.parametrize("kind", ["openvla", "oft", "tokens"])
def test_two_fsdp_ranks_give_the_one_process_run(match_config, config_of, folder_of, tmp_path, kind):
    """The ranks get different numbers of rows, and of distinct frames."""

    def trained(*overrides):
        settings = "control={horizon: 5, micro_batch_size: 2}", "loop.beta_kl=0.1", "loop.epochs=1", *overrides
        if kind != "tokens":
            return sapwood.train(match_config(f"policy.variant={kind}", *settings))
        policy = {"name": kind, "model": str(folder_of("idefics3")), "instruction": "Go.", "image_size": 16, "bins": 3}
        return sapwood.train(config_of(*settings, env=toy("Match", sees="image", does="box"), policy=policy))

    alone = trained(f"output_dir={tmp_path / 'alone'}")
    places = "cluster.component_placement.actor=0:0-1", "cluster.component_placement.rollout=0"
    sharded = trained("cluster.fsdp=true", *places)
    for name in ("reward", "grad_norm", "loss"):
        expected = [row[name] for row in alone.metrics()]
        assert [row[name] for row in sharded.metrics()] == pytest.approx(expected, rel=1e-3, abs=1e-6)


@slow
@both_variants
def test_the_footprint_counts_the_weights_and_bounds_what_a_row_saves(tmp_path, variant):
    folder = write_openvla(tmp_path, "libero")
    footprint = unloaded(folder, variant=variant, lora_rank=2, dtype="float32").footprint()
    policy, saved = openvla_policy(folder, variant=variant), {}
    assert footprint.frozen_bytes == sum(x.nbytes for file in folder.glob("*tensors") for x in load_file(file).values())
    assert footprint.trained_parameters == sum(x.numel() for x in policy.parameters())

    def saved_bytes(*which):
        def keep(x):
            saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        saved.clear()
        actions, _ = policy.predict_action_batch(rows(*which), 0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            policy.default_forward(rows(*which), actions)
        return sum(saved.values())

    assert footprint.training_bytes / 4 < saved_bytes(0, 2) - saved_bytes(0) < footprint.training_bytes


@slow
@pytest.mark.parametrize("name", ["openvla_libero", "openvla_oft_libero"])
def test_a_starter_runs_on_a_stand_in_for_libero(folder, tmp_path, name):
    here = Path(__file__).parent
    runpy.run_path(str(here / "libero_stand_in.py"))["write"](package := tmp_path / "package")
    small = ["env.workers=1", "env.max_steps=9", "control.num_envs=2", "loop.batch_size=2", "loop.iterations=1"]
    small += f"env.assets={package / 'assets'}", "env.image_size=36"
    small += f"policy.model={folder}", "eval.max_tasks=2", f"output_dir={tmp_path / 'run'}"
    command = [sys.executable, "-m", "sapwood", "train", here.parents[1] / f"configs/control/{name}.yaml", *small]
    environment = os.environ | {"PYTHONPATH": str(package), "MUJOCO_GL": "osmesa", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (line,) = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert line["env_steps"] > 0


@slow
def test_from_the_hub_weights_are_checked_by_their_headers_and_downloaded_only_to_load(folder, tmp_path):
    downloads = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            name, span = self.path.partition("?")[0].rpartition("/")[2], self.headers["Range"]
            if "/tree/" in self.path:
                body = json.dumps(
                    [{"type": "file", "path": x, "size": 1, "oid": x} for x in os.listdir(folder)]
                ).encode()
            else:
                body = (folder / name).read_bytes()
                downloads.extend([name] * (self.command == "GET" and not span))
            if span:
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                body = body[first : last + 1]
            self.send_response(206 if span else 200)
            for header in {
                "ETag": f'"{sha256(name.encode()).hexdigest()}"',
                "X-Repo-Commit": "0" * 40,
                "Content-Length": len(body),
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    def run(url, code):
        """In a process of its own, since the hub's library reads its settings once."""
        settings = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_TOKEN": ""}
        settings |= {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "PYTHONPATH": str(Path(__file__).parents[1])}
        script = f"from control.test_openvla import *; print({code})"
        done = subprocess.run([sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    act = "openvla_policy('a/vla').predict_action_batch(OBSERVATIONS, 0).actions.tolist()"
    expected = openvla_policy(folder).predict_action_batch(OBSERVATIONS, 0).actions.tolist()
    with LoopbackServer(Hub) as hub:
        assert run(hub.url, "unloaded('a/vla').footprint().frozen_bytes") > 0
        assert "config.json" in downloads and FIRST_SHARD not in downloads
        assert run(hub.url, act) == expected
    assert run(hub.url, act) == expected  # from the cache, with the hub gone
