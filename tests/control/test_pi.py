"""π0 and π0.5 give real lerobot's actions, and train. test_pi_folders.py has what they refuse."""

import json
import math
import os
import subprocess
from functools import cache
from itertools import accumulate
from pathlib import Path

import pytest
import torch
import transformers
from control import lerobot_pi
from control.lerobot_pi import ACTION_SIZE, CASES, ROWS, STATE_SIZE, TASKS
from control.tiny_pi import PUBLISHED, Size, shapes_of, write_pi
from safetensors.torch import load_file
from toys import toy

import sapwood
from sapwood.commands.export import export
from sapwood.config.choice import PolicyChoice
from sapwood.control.envs.spaces import encode_instruction
from sapwood.control.policies.base_policy import new_policy
from sapwood.control.policies.pi.lerobot_config import LeRobotConfig
from sapwood.control.policies.pi.weight_file import EXPERT_HEAD, VLM_HEAD, empty_model, transformers_name
from sapwood.control.policies.pretrained_policy import load_policy_on, trained_state
from sapwood.runs.saved_model import SavedModel

pytestmark = pytest.mark.skipif(not hasattr(transformers, "PI05Config"), reason="this transformers has no π0.5")
slow = pytest.mark.slow
LEROBOT = json.loads(Path(lerobot_pi.__file__).with_suffix(".json").read_text())
STATE, FRAMES, DEMONSTRATED = lerobot_pi.raw_inputs()
SEEN = {f"images.{name}": frames for name, frames in FRAMES.items()} | {
    "state": STATE,
    "instruction": torch.stack([torch.from_numpy(encode_instruction(task)) for task in TASKS]),
}
SPACES = sapwood.Spaces({name: x.shape[1:] for name, x in SEEN.items()}, (-1.0,) * ACTION_SIZE, (1.0,) * ACTION_SIZE)


def choice_of(folder, **options):
    kind = json.loads((folder / "config.json").read_text())["type"]
    return PolicyChoice.parse({"name": kind, "model": str(folder)} | options)


def loaded(folder, **options):
    return load_policy_on(torch.device("cpu"), choice_of(folder, **options), SPACES)


def seeded(seed=3):
    return torch.Generator().manual_seed(seed)


def rows_of(rows):
    return {name: part[rows] for name, part in SEEN.items()}


def perturbed(policy):
    with torch.no_grad():
        for number, parameter in enumerate(x for x in policy.parameters() if x.requires_grad):
            parameter.add_(0.03 * torch.randn(parameter.shape, generator=seeded(number)))
    return policy


def actions_of(policy):
    return policy.predict_action_batch(SEEN, 0, seeded()).actions[..., :ACTION_SIZE].flatten().tolist()


def assert_same_as_lerobot(policy, theirs):
    assert actions_of(policy) == pytest.approx(theirs["actions"], abs=1e-4)
    losses = -policy.imitate(SEEN, DEMONSTRATED, seeded()).logprobs.mean(1) / ACTION_SIZE
    assert losses.tolist() == pytest.approx(theirs["losses"], rel=1e-4)


@pytest.fixture(scope="module")
def case_folder(tmp_path_factory):
    return cache(lambda case: write_pi(tmp_path_factory.mktemp(case), **lerobot_pi.settings_of(case)))


@pytest.fixture(scope="module")
def policy_of(case_folder):
    return cache(lambda case: loaded(case_folder(case)))


@pytest.fixture(scope="module")
def lerobot():
    if not (python := os.environ.get("SAPWOOD_TEST_LEROBOT_PYTHON")):
        pytest.skip("set SAPWOOD_TEST_LEROBOT_PYTHON to a Python that has lerobot[pi]: see docs/guides/pi0.md")

    def run(command, folder):
        arguments = [python, "-m", "control.lerobot_pi", command, folder]
        done = subprocess.run(arguments, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stderr.count("All keys loaded successfully") == len(list(folder.glob("*/config.json")))
        return json.loads(done.stdout)

    return run


@pytest.mark.parametrize("case", CASES)
def test_actions_and_cloning_losses_are_lerobots_stored_ones(policy_of, case):
    assert_same_as_lerobot(policy_of(case), LEROBOT[case])


@slow
def test_folders_written_by_lerobot_give_its_actions_and_exports_load_back(lerobot, tmp_path):
    theirs = lerobot("write", tmp_path / "written")
    for name, stored in LEROBOT.items():
        if name in CASES:
            assert theirs[name]["actions"] == pytest.approx(stored["actions"], abs=2e-5)
        else:
            assert theirs[name] == stored
    statistics = {"mean": 0.1, "std": 2.0, "min": -2.0, "max": 3.0}
    sizes = {"observation.state": STATE_SIZE, "action": ACTION_SIZE}
    stats = {key: {name: [x] * size for name, x in statistics.items()} for key, size in sizes.items()}
    (tmp_path / "stats.json").write_text(json.dumps(stats))
    ways = [{}, {"vlm": "lora", "expert": "lora", "steps": 2}, {"statistics": tmp_path / "stats.json"}, {"vlm": "full"}]
    trained = {}
    for case, options in zip(CASES, ways, strict=True):
        assert_same_as_lerobot(loaded(tmp_path / "written" / case), theirs[case])
        trained[case] = perturbed(loaded(tmp_path / "written" / case, **options))
        trained[case].export(tmp_path / "exported" / case)
    (tmp_path / "written").rename(tmp_path / "moved")
    for case, results in lerobot("act", tmp_path / "exported").items():
        assert results["actions"] != pytest.approx(theirs[case]["actions"], abs=0.01)
        assert_same_as_lerobot(trained.pop(case), results)
    assert not trained


@pytest.mark.parametrize("kind", ["pi0", "pi05"])
def test_at_the_published_size_each_parameter_is_one_of_lerobots(kind):
    theirs = shapes_of(kind, PUBLISHED)
    assert lerobot_pi.compact(theirs) == LEROBOT[f"{kind} shapes"]
    ours = {name: x.shape for name, x in empty_model(LeRobotConfig(type=kind), theirs, "").named_parameters()}
    renamed = {transformers_name(name): shape for name, shape in theirs.items()}
    assert len(renamed) == len(theirs)
    assert renamed == ours | {VLM_HEAD: (257152, 2048), EXPERT_HEAD: (257152, 1024)}


@pytest.mark.parametrize("case", ["pi0", "pi05"])
def test_scoring_gives_the_sampled_logprobs_and_values_in_any_batch(case_folder, case):
    policy, rows = perturbed(loaded(case_folder(case), chunk=3, vlm="lora")), [0, 1, 0, 2, 2, 1]
    actions, logprobs = policy.predict_action_batch(rows_of(rows), generator=seeded())
    assert logprobs.shape == (6, 3) and not actions[0, :, :ACTION_SIZE].allclose(actions[2, :, :ACTION_SIZE])
    for part in (slice(None), slice(1, 2), slice(2, 5)):
        scores = policy.default_forward(rows_of(rows[part]), actions[part])
        torch.testing.assert_close(scores.logprobs, logprobs[part], atol=1e-4, rtol=0)
        torch.testing.assert_close(scores.values, policy.recorded_values(actions[part]))


def test_the_noisy_step_is_flow_sde_as_rlinf_writes_it(policy_of, monkeypatch):
    policy, calls = policy_of("pi05"), []
    velocity = policy.network.velocity

    def recording(prefix, points, *times):
        calls.append((points, velocity(prefix, points, *times)))
        return calls[-1][1]

    monkeypatch.setattr(policy.network, "velocity", recording)
    actions, logprobs = policy.predict_action_batch(rows_of([0] * 24), generator=seeded())
    path = [x[..., :ACTION_SIZE] for x, _ in calls] + [policy.units.targets(actions[..., :ACTION_SIZE])]
    noisy_steps, errors = torch.zeros(24), []
    for step, (t, sigma) in enumerate([(1, 0.5 * math.sqrt(3)), (2 / 3, 0.5 * math.sqrt(2)), (1 / 3, 0.5 / 2**0.5)]):
        x, v, after, d = path[step], calls[step][1][..., :ACTION_SIZE], path[step + 1], 1 / 3
        is_noisy = (after - (x - d * v)).abs().amax((1, 2)) > 1e-4
        mean = (x - v * t) * (1 - t + d) + (x + v * (1 - t)) * (t - d - sigma**2 * d / (2 * t))
        expected = torch.distributions.Normal(mean, sigma * math.sqrt(d)).log_prob(after).sum(2)
        assert is_noisy.any()
        torch.testing.assert_close(logprobs[is_noisy], expected[is_noisy], atol=1e-3, rtol=0)
        noisy_steps += is_noisy
        errors.append(((after - mean) / (sigma * math.sqrt(d)))[is_noisy])
    assert noisy_steps.eq(1).all() and torch.cat(errors).std() == pytest.approx(1, abs=0.1)


def test_equal_rows_share_one_prefix_and_get_the_gradients_of_separate_rows(case_folder):
    policy, sizes = loaded(case_folder("pi0"), vlm="full"), []
    policy.network.model.vlm.vision_tower.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    seen = rows_of([0, 1, 0, 0])
    seen["images.side"][3] = seen["images.side"][3].flip(0)  # another frame with the same sum
    actions = policy.predict_action_batch(seen, generator=seeded()).actions
    parameters = list(policy.network.parameters())
    together = torch.autograd.grad(policy.default_forward(seen, actions).logprobs.sum(), parameters)
    assert sizes == [3 * len(FRAMES)] * 2
    alone = (policy.default_forward({n: x[[row]] for n, x in seen.items()}, actions[[row]]) for row in range(4))
    separate = torch.autograd.grad(sum(scores.logprobs.sum() for scores in alone), parameters)
    torch.testing.assert_close(together, separate, atol=1e-3, rtol=1e-3)


def test_in_bfloat16_only_frozen_layers_are_halved_and_the_footprint_counts_them(case_folder, policy_of):
    policy = loaded(case_folder("pi05"), dtype="bfloat16")
    frozen = {name: x for name, x in policy.named_parameters() if not x.requires_grad}
    trained = [x for x in policy.parameters() if x.requires_grad]
    assert {x.dtype for x in frozen.values()} == {torch.bfloat16} and {x.dtype for x in trained} == {torch.float32}
    assert all(".vlm." in name for name in frozen) and not any(".vlm." in name for name in trained_state(policy))
    footprint = new_policy(choice_of(case_folder("pi05")), SPACES).footprint()
    assert footprint.frozen_bytes == sum(x.nbytes for x in frozen.values())
    assert footprint.trained_parameters == sum(x.numel() for x in trained)
    assert actions_of(policy) == pytest.approx(actions_of(policy_of("pi05")), abs=0.05)
    actions, logprobs = policy.predict_action_batch(SEEN, generator=seeded())
    torch.testing.assert_close(policy.default_forward(SEEN, actions).logprobs, logprobs, atol=0.02, rtol=0)


def test_an_export_has_the_trained_actions_with_lora_merged(case_folder, policy_of, tmp_path):
    options = {"vlm": "lora", "chunk": 2, "horizon": 3, "steps": 2}
    trained = perturbed(loaded(case_folder("pi05"), **options))
    policy = new_policy(choice_of(case_folder("pi05"), **options), SPACES)
    policy.load_for_export()
    policy.load_state_dict(trained_state(trained), strict=False)
    policy.export(tmp_path)
    assert len(actions_of(trained)) == ROWS * 2 * ACTION_SIZE
    assert actions_of(loaded(tmp_path)) == pytest.approx(actions_of(trained), abs=1e-5)
    weights, start = load_file(tmp_path / "model.safetensors"), "model.paligemma_with_expert.paligemma"
    assert weights.keys() == load_file(case_folder("pi05") / "model.safetensors").keys()
    assert weights[f"{start}.lm_head.weight"].equal(weights[f"{start}.model.language_model.embed_tokens.weight"])


@pytest.fixture
def match_config(config_of, tmp_path):
    """One step that pays for saying the bit in its image."""

    def config(kind, *overrides):
        statistics = {"action": {"mean": [200.0] * 2, "std": [100.0] * 2}}
        shape = {"cameras": ["observation.image"], "state_size": 2, "action_size": 2, "max_action_dim": 2}
        folder = tmp_path / kind
        if not folder.exists():
            write_pi(folder, kind, statistics=statistics, normalization="MEAN_STD", chunk_size=1, **shape)
        policy = {"name": kind, "model": str(folder), "instruction": "open the drawer", "steps": 2}
        return config_of(*overrides, env=toy("Match", sees="both", does="box"), policy=policy)

    return config


def test_ppo_starts_each_update_at_a_ratio_of_one(match_config):
    run = sapwood.train(match_config("pi05", "control={horizon: 4, micro_batch_size: 3}", "loop.epochs=1"))
    steps = [row for row in run.metrics() if row["step"]]
    assert len(steps) == 2 and all(row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0 for row in steps)


@slow
@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("pi0", ("control.expert_episodes=64", "policy.vlm=full", "loop={iterations: 40, batch_size: 64}")),
        ("pi05", ("control.horizon=16", "policy.vlm=lora", "loop={iterations: 60, batch_size: 8}")),
    ],
    ids=["cloning", "ppo"],
)
def test_it_learns_to_act_on_what_it_sees_and_its_export_does_too(match_config, tmp_path, kind, method):
    settings = ("loop.learning_rate=2e-3", "eval={max_tasks: 100, every_steps: 100}")
    run = sapwood.train(match_config(kind, *method, *settings))
    before, *_, after = (row["success"] for row in run.evaluations())
    assert before < 0.7 and after > 0.9
    export(SavedModel.find(run.folder), tmp_path / "out", merge=False)
    again = (f"policy.model={tmp_path / 'out'}", f"output_dir={tmp_path / 'again'}", "loop.iterations=1")
    assert sapwood.train(match_config(kind, *settings, *again)).evaluations()[0]["success"] == after


@slow
@pytest.mark.parametrize(("kind", "vlm"), [("pi0", "full"), ("pi05", "lora")])
def test_two_fsdp_ranks_give_the_one_process_run(match_config, tmp_path, kind, vlm):
    settings = f"policy.vlm={vlm}", "control={horizon: 5, micro_batch_size: 2}", "loop.beta_kl=0.1"
    alone = sapwood.train(match_config(kind, *settings, f"output_dir={tmp_path / 'alone'}"))
    cluster = "cluster.fsdp=true", "cluster.component_placement.actor=0:0-1", "cluster.component_placement.rollout=0"
    sharded = sapwood.train(match_config(kind, *settings, *cluster))
    for name in ("reward", "grad_norm", "loss"):
        expected = [row[name] for row in alone.metrics()]
        assert [row[name] for row in sharded.metrics()] == pytest.approx(expected, rel=1e-3)


@slow
@pytest.mark.parametrize(("kind", "vlm"), [("pi05", "frozen"), ("pi0", "lora"), ("pi0", "full")])
def test_the_footprint_bounds_what_a_row_allocates(tmp_path, kind, vlm):
    """At an eighth of the published widths, with prompts of the longest length."""
    size = Size(256, 2048, 128, 512, 18, 8, 32, 144, 538, 27, 112, 14)
    cameras = [f"observation.images.{name}" for name in FRAMES]
    policy = loaded(write_pi(tmp_path, kind, size, cameras=cameras, tokenizer_max_length=30), vlm=vlm, dtype="float32")

    def peak(work):
        with torch.profiler.profile(profile_memory=True) as profile:
            work()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))

    def peaks(rows):
        seen = rows_of(rows)
        actions = policy.predict_action_batch(seen).actions
        return peak(lambda: policy.predict_action_batch(seen)), peak(lambda: policy.default_forward(seen, actions))

    footprint = policy.footprint()
    estimates = footprint.sampling_bytes, footprint.training_bytes
    for estimate, fewer, more in zip(estimates, peaks([2]), peaks([0, 1, 2]), strict=True):
        assert 1 <= estimate / ((more - fewer) / 2) < 2
