"""Whole training runs on a second device, against the CPU's. test_second_device.py runs these in their own process."""

import asyncio
import subprocess

import pytest
import second_device
import tiny
import tiny_vision
import torch
from control.tiny_openvla import OBSERVATIONS, openvla_policy, perturbed, write_openvla
from control.tiny_pi import write_pi
from cuda_stand_ins import use_delta_stand_in, use_flash_stand_in
from safetensors.torch import load_file
from second_device import DEVICE, StrayWaitError, state, waiting_only_in
from torch.utils._pytree import tree_map_only
from toys import toy

import sapwood
from sapwood import Model, SamplingClient, SamplingParams, TrainingClient
from sapwood.control import devices, learner
from sapwood.control.envs.vector_env import VectorEnv
from sapwood.control.rollout.buffer import RolloutBuffer
from sapwood.control.rollout.rollout_runner import RolloutRunner
from sapwood.engine.backends.cuda import (
    cuda_backend,
    decode_attention,
    decode_plan,
    flash_attention,
    kernel_checks,
    sized_decoder,
    trial,
)
from sapwood.engine.model import base_model, device
from sapwood.engine.sampler.scheduler import Scheduler
from sapwood.runs.diagnosis import History, diagnose
from sapwood.runs.saved_model import SavedModel
from sapwood.text.learner import TextLearner

STEM = list(range(3, 73))
IN_A_TEXT_STEP = (
    "to_host",  # each decoding step's tokens
    *("_total", "Passes._run_local"),  # a batch's results, after its last pass
    "TrainingClient.optim_step",  # the gradient's norm
)
IN_A_CONTROL_STEP = (
    # At each tick: observations in and actions out, both checked for NaN before a robot moves.
    *("RolloutRunner._set_observations", "RolloutRunner._update_episodes", "_require_finite", "VectorEnv.step"),
    "RolloutRunner._step",  # a copy to the device, only of actions that are on the host
    *("FlatAdam._reduce", "MinibatchTrainer._minibatches"),  # a gradient's norm, and an epoch's order
    *("RolloutBuffer._columns", "steps_taken", "_total", "MinibatchTrainer.run"),  # once for a batch, as are the next
    *("Scorer.column", "ControlLearner._inputs", "ControlLearner._optimise"),
)
IN_A_WORLD_MODEL = "ImaginedEnv.step", "inputs_of", "WorldModel.learn", "WorldModel._transitions", "WorldModel._fit"
IN_A_TOKEN_POLICY = (
    *("ActionTokenPolicy._sample", "TokenPolicy._prompts", "ActionTokenPolicy._score", "to_host"),
    *("Vision.embed", "Vision.processed", "Vision._encoded"),
    *("_decide_on", "Scorer.score", "FlatAdam.accumulate"),  # its rollouts are kept on the host
)


def forbid_other_waits(monkeypatch, owner, names, allowed):
    """Within these methods of a class."""

    def strict(method):
        def run(*given, **named):
            with waiting_only_in(*allowed):
                return method(*given, **named)

        return run

    for name in names:
        monkeypatch.setattr(owner, name, strict(getattr(owner, name)))


@pytest.fixture(autouse=True)
def on_the_device(monkeypatch, tmp_path):
    """`cuda` then names the second device. Another process can't open it, as with a card in exclusive mode."""

    def choose_device(name, choose=device.choose_device):
        return DEVICE if name in ("cuda", str(DEVICE)) else choose(name)

    use_flash_stand_in(monkeypatch)
    use_delta_stand_in(monkeypatch)
    for name in "_flash_forward", "_flash_backward":
        monkeypatch.setattr(flash_attention, name, second_device.as_kernel(getattr(flash_attention, name)))
    monkeypatch.setattr(device, "CUDA_TYPES", {DEVICE.type})
    for module in base_model, devices:
        monkeypatch.setattr(module, "choose_device", choose_device)
    monkeypatch.setattr(decode_plan, "TARGET_SPLITS", 4)  # each program takes the interpreter milliseconds
    monkeypatch.setattr(cuda_backend, "kernel_failure", lambda shape: None)
    with second_device.install(monkeypatch):
        yield


@pytest.fixture
def with_the_kernel_trial(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda_backend, "kernel_failure", trial.kernel_failure)
    monkeypatch.setattr(trial, "user_cache_path", lambda name: tmp_path)
    no_device = subprocess.CompletedProcess([], kernel_checks.NO_DEVICE)
    monkeypatch.setattr(trial.subprocess, "run", lambda *_, **__: no_device)


def test_the_device_rejects_mixed_devices_float64_and_stray_reads():
    x = torch.ones(2, 2).to(DEVICE)
    for mixed in lambda: x @ torch.ones(2, 2), lambda: x.index_select(0, torch.tensor([0])):
        with pytest.raises(RuntimeError, match="two devices"):
            mixed()
    with pytest.raises(TypeError, match="float64"):
        x.double()
    for read in x.cpu, x.tolist, x.nonzero, x.sum().item, lambda: x[x > 0], lambda: x.new_tensor([1]):
        with waiting_only_in(), pytest.raises(StrayWaitError):
            read()


def trained(config_of, tmp_path, device, *overrides, **sections):
    run = sapwood.train(config_of(*overrides, f"model.device={device}", f"output_dir={tmp_path / device}", **sections))
    (file,) = SavedModel.find(run.folder).checkpoint.glob("*.safetensors")
    lines = [
        {name: x for name, x in line.items() if name != "step_seconds" and x is not None} for line in run.metrics()
    ]
    assert all(line["updates"] for line in lines)
    return lines, load_file(file)


def assert_same_run(ours, theirs):
    """Adam's first steps move a weight by the learning rate, whatever its gradient, so a few near 0 may differ."""
    assert ours[0] == [pytest.approx(line, rel=1e-3, abs=1e-4) for line in theirs[0]]
    differences = torch.cat([(x - theirs[1][name]).flatten() for name, x in ours[1].items()])
    assert (differences.abs() > 1e-5).float().mean() < 1e-3


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        (
            "qwen3",
            [
                "loop.beta_kl=0.1",
                "loop.loss=gspo",
                "env.choices=null",
                "sampling.max_new_tokens=4",
                "sampling.top_p=0.9",
            ],
        ),
        ("qwen3_5", ["model.lora_rank=0", "loop.advantage=gae", "loop.entropy_coef=0.01", "loop.learning_rate=1e-4"]),
    ],
)
def test_a_text_run_equals_the_cpus(config_of, folder_of, tmp_path, monkeypatch, caplog, architecture, overrides):
    (tmp_path / "score.py").write_text("def reward(completion, row):\n    return float(sum(completion.encode()) % 5)\n")
    overrides = *overrides, f"model.name={folder_of(architecture)}", f"env.reward={tmp_path / 'score.py'}:reward"
    overrides += "model.dtype=float32", "model.token_budget=24", "loop.iterations=2", "loop.group_size=3"
    expected = trained(config_of, tmp_path, "cpu", *overrides, "eval.every_steps=0")
    monkeypatch.setattr(cuda_backend, "supports_flash", lambda *_: architecture == "qwen3")  # else it needs bf16
    allowed = *IN_A_TEXT_STEP, *["TreePass.run"] * (architecture == "qwen3_5")  # transformers reads a hybrid's mask
    forbid_other_waits(monkeypatch, TextLearner, ["add_reference_and_values", "update"], allowed)
    forbid_other_waits(monkeypatch, Scheduler, ["_step"], allowed)
    with caplog.at_level("INFO"):
        assert_same_run(trained(config_of, tmp_path, "cuda", *overrides, "eval.every_steps=0"), expected)
    assert "runs on the cuda back end" in caplog.text and "without" not in caplog.text


PENDULUM = {"name": "gymnasium", "id": "Pendulum-v1"}
WORLD_MODEL = {"horizon": 4, "max_episode_steps": 6, "world_model": {"updates": 2, "real_batch_size": 2}}


@pytest.mark.parametrize(
    "sections",
    [
        {"env": toy("Corridor"), "control": {"horizon": 5}},
        {"env": toy("Match", sees="both", does="box"), "policy": "cnn"},
        {"env": PENDULUM, "policy": "flow", "control": WORLD_MODEL},
        {"env": toy("Match", sees="image", does="box"), "policy": "flow", "control": {"expert_episodes": 4}},
        {"env": toy("Match", sees="image", does="box"), "policy": "tokens"},
    ],
    ids=["ppo", "images", "world_model", "cloning", "tokens"],
)
def test_a_control_run_equals_the_cpus(folder_of, tmp_path, monkeypatch, sections):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    allowed = IN_A_CONTROL_STEP + IN_A_WORLD_MODEL * (sections.get("control") is WORLD_MODEL)
    if sections.get("policy") == "tokens":
        allowed += IN_A_TOKEN_POLICY
        policy = {"name": "tokens", "model": str(folder_of("idefics3")), "instruction": "Go.", "image_size": 16}
        sections = sections | {"policy": policy | {"chunk": 1, "bins": 3}, "control": {"horizon": 2}}
    loop = {"iterations": 2, "batch_size": 2, "epochs": 1, "num_substeps": 2}

    def config_of(*overrides):
        return sapwood.load_config(
            {"loop": loop, "control": {"horizon": 4}, "eval": {"max_tasks": 2}} | sections, overrides
        )

    forbid_other_waits(monkeypatch, learner.ControlLearner, ["add_reference_and_values", "update"], allowed)
    forbid_other_waits(monkeypatch, RolloutRunner, ["_tick"], allowed)
    forbid_other_waits(monkeypatch, RolloutBuffer, ["trajectory"], allowed)
    step, sent = VectorEnv.step, []
    monkeypatch.setattr(VectorEnv, "step", lambda env, x, lengths: sent.append(x.is_cpu) or step(env, x, lengths))
    assert_same_run(*(trained(config_of, tmp_path, device) for device in ("cuda", "cpu")))
    assert (sent[0], sent[-1]) == (False, True)  # a simulator is given actions on model.device


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("pi05", ("control.horizon=3", "policy.vlm=lora", "loop.beta_kl=0.1")),
        ("pi0", ("loop={advantage: grpo, group_size: 4}",)),
        ("pi0", ("control.expert_episodes=4", "policy.vlm=full")),
    ],
    ids=["ppo", "grpo", "cloning"],
)
def test_a_run_of_pi0_with_its_rollouts_on_the_host_equals_the_cpus(tmp_path, monkeypatch, kind, method):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    monkeypatch.setattr(second_device, "HAS_FLOAT64", True)
    shape = {"cameras": ["observation.image"], "state_size": 2, "action_size": 2, "max_action_dim": 2, "chunk_size": 1}
    statistics = {"action": {"mean": [200.0] * 2, "std": [100.0] * 2}}
    folder = write_pi(tmp_path / kind, kind, statistics=statistics, normalization="MEAN_STD", **shape)
    sections = {
        "env": toy("Match", sees="both", does="box"),
        "policy": {"name": kind, "model": str(folder), "instruction": "open the drawer", "steps": 2},
        "loop": {"iterations": 2, "batch_size": 2, "epochs": 1, "num_substeps": 2},
        "control": {"micro_batch_size": 2},
        "eval": {"max_tasks": 2},
    }

    def config_of(*overrides):
        return sapwood.load_config(sections, [*method, *overrides])

    assert_same_run(*(trained(config_of, tmp_path, device) for device in ("cuda", "cpu")))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["openvla", "oft"])
def test_openvla_in_bf16_scores_what_it_sampled_and_keeps_its_graph_between_decisions(tmp_path, variant, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr(sized_decoder, "KEPT_CACHE_SHARE", 0)  # as for a 7B model, whose cache is never small
    folder, options = write_openvla(tmp_path), {"variant": variant, "resize": "lanczos", "center_crop": True}
    policy, plain = openvla_policy(folder, device=DEVICE, **options), perturbed(openvla_policy(folder, **options))
    seen, replays = {name: x[:2].to(DEVICE) for name, x in OBSERVATIONS.items()}, []
    for _ in range(2):  # the second with other weights
        before, generator = state.replays, torch.Generator(DEVICE).manual_seed(0)
        actions, logprobs = policy.predict_action_batch(seen, 1, generator)
        replays.append(state.replays - before)
        if len(replays) == 1:
            policy.load_state_dict(plain.state_dict())
    assert (policy.model.backend.name, policy.float_bits) == ("cuda", 16)
    assert replays == ([4, 6] if variant == "openvla" else [0, 0])

    ours = policy.default_forward(seen, actions)
    theirs = plain.default_forward({name: x.cpu() for name, x in seen.items()}, actions.cpu())
    for found in logprobs, ours.logprobs:
        torch.testing.assert_close(found.cpu(), theirs.logprobs, atol=0.3, rtol=0)
    gradients = []
    for own, scores in (policy, ours), (plain, theirs):
        found = torch.autograd.grad(scores.logprobs.sum() + scores.values.sum(), list(own.parameters()))
        gradients.append(torch.cat([x.cpu().flatten() for x in found]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


def test_in_bf16_a_decoding_step_is_one_replay_and_one_read_and_the_trainer_agrees(folder_of, with_the_kernel_trial):
    model = Model(folder_of("qwen3"), device="cuda", token_budget=48)
    assert (model.backend.name, model.dtype) == ("cuda", torch.bfloat16)
    client = tiny.perturb(TrainingClient(model, lora_rank=4, lora_head=True), 0.02)
    sampler, replays = client.save_weights_and_get_sampling_client(), state.replays
    kinds = {}, {"top_p": 0.9}, {"top_k": 5}, {"regex": "[^a]*"}

    async def sample():
        params = [SamplingParams(max_tokens=8, stop=(), seed=seed, **own) for seed, own in enumerate(kinds)]
        return await asyncio.gather(*(sampler.submit(STEM, own) for own in params))

    with waiting_only_in("to_host") as waits:
        samples = asyncio.run(sample())
    assert waits["to_host"] == 8 and state.replays - replays == 5  # a prefill, and two steps before the capture

    data = [tiny.sample_datum(STEM, one) for one in samples]
    with waiting_only_in(*IN_A_TEXT_STEP) as waits:
        output = client.forward_backward(data, lambda batch: -batch.logprobs)
    assert waits.total() == 2  # for two micro-batches, and a repeated one
    torch.testing.assert_close(output.logprobs, [torch.tensor(one.logprobs) for one in samples], atol=0.1, rtol=0)

    exact = tiny.perturb(TrainingClient(Model(model.name, device="cpu"), lora_rank=4, lora_head=True), 0.02)
    exact.forward_backward(data, lambda batch: -batch.logprobs)
    ours, theirs = (torch.cat([x.grad.cpu().flatten() for x in own.parameters.values()]) for own in (client, exact))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_in_bf16_images_get_the_cpus_logprobs(tmp_path, monkeypatch, family):
    """With graphs and FlashAttention, which Gemma 4's full layers go on using beside its bidirectional ones."""
    model = Model(tiny_vision.save_model(family, tmp_path), device="cuda", token_budget=48)
    assert (model.backend.name, model.dtype) == ("cuda", torch.bfloat16)
    with monkeypatch.context() as patch:  # Qwen's own code makes a tensor of scalars, which the stand-in can't read
        made = torch.tensor
        patch.setattr(torch, "tensor", lambda x, **named: made(tree_map_only(torch.Tensor, int, x), **named))
        prompt, replays = [1, *model.image_tokens(sapwood.Image(tiny.picture(0))), 5], state.replays
    samples = tiny.sample(SamplingClient(model), prompt, 2, max_tokens=6, stop=())
    assert state.replays > replays
    data = [tiny.sample_datum(prompt, one) for one in samples]
    exact = TrainingClient(Model(model.name, device="cpu")).forward(data).logprobs
    trained = TrainingClient(model).forward_backward(data, lambda batch: -batch.logprobs).logprobs
    for ours in trained, [torch.tensor(one.logprobs) for one in samples]:
        torch.testing.assert_close(ours, exact, atol=0.1, rtol=0)


def ignoring_the_last_tile(kernel):
    def launch(*arguments, **keywords):
        splits = arguments[6].clone()
        splits[3::5] = splits[3::5].clamp(max=448)
        return kernel(*arguments[:6], splits, *arguments[7:], **keywords)

    return launch


@pytest.mark.parametrize("wrong", [pytest.param("decoding attention", marks=pytest.mark.slow), "FlashAttention"])
def test_a_wrong_kernel_is_caught_at_load(folder_of, monkeypatch, caplog, with_the_kernel_trial, wrong):
    """Neither fault shows in a forward pass over a few tokens."""
    if wrong == "FlashAttention":
        backward = flash_attention._flash_backward
        monkeypatch.setattr(flash_attention, "_flash_backward", lambda *x, **y: [0.9 * z for z in backward(*x, **y)])
    else:
        monkeypatch.setattr(
            decode_attention.attend_splits, "run", ignoring_the_last_tile(decode_attention.attend_splits.run)
        )
    model = Model(folder_of("qwen3"), device="cuda")
    assert model.backend.name == "tree" and f"{wrong} differs from the plain path" in caplog.text
    assert "a stand-in, sm_80, torch" in caplog.text
    sampler = SamplingClient(model)
    assert tiny.sample(sampler, STEM, max_tokens=2)[0].tokens and sampler._scheduler.decoder.cache_bytes < 10**9


@pytest.mark.slow
def test_a_run_resumes_on_the_device(config_of, tmp_path):
    overrides = (
        "model.device=cuda",
        "eval.every_steps=0",
        "loop.iterations=1",
        "loop.batch_size=1",
        "loop.advantage=gae",
    )
    run = sapwood.resume(sapwood.train(config_of(*overrides)).folder, ["loop.iterations=2"])
    assert [(line["step"], line["float_bits"]) for line in run.metrics()] == [(1, 16), (2, 16)]
    assert "logprob_gap" not in [finding.rule for finding in diagnose(History.of(run))]


def test_a_model_to_be_sharded_has_its_kernels_tried_on_its_own_device(folder_of, monkeypatch):
    tried = []
    monkeypatch.setattr(cuda_backend, "kernel_failure", tried.append)
    model = Model(folder_of("qwen3"), device="cpu", dtype="bfloat16", cuda_graphs=True, target_device=DEVICE)
    assert model.backend.name == "cuda" and [shape.device for shape in tried] == [str(DEVICE)]
    model.module.to(DEVICE)
    model.device, data = DEVICE, [tiny.next_token_datum(STEM)]
    expected = TrainingClient(Model(model.name, device="cpu")).forward(data).logprobs
    output = TrainingClient(model).forward_backward(data, "cross_entropy")
    torch.testing.assert_close(output.logprobs, expected, atol=0.15, rtol=0)
