"""An update takes the sampler's matmul results where memory allows, and still checks them."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny
import torch
from tiny import PROMPTS, STEM, sampled_data

import sapwood
from sapwood import AdamParams, Image, InputError, TrainingClient
from sapwood.engine.backends.cpu.activation_reuse import ActivationReuse

ROOMY = 2**24
ROW_BYTES = 2 * (32 + 16 + 16 + 32 + 48 + 48 + 32) * 4
"""The results of the tiny Llama's linear layers for one token."""


@pytest.fixture
def reused(monkeypatch):
    """For each of the trainer's passes on the weights that were sampled, whether it took the sampler's results."""
    passes, replayer = [], ActivationReuse.replayer

    def noting(reuse, tree):
        passes.append((found := replayer(reuse, tree)) is not None)
        return found

    monkeypatch.setattr(ActivationReuse, "replayer", noting)
    return passes


@pytest.mark.parametrize(("architecture", "rank", "budget"), [("qwen3", 4, 999), ("wide", 0, 999), ("odd", 4, 16)])
def test_an_update_reuses_the_samplers_matmuls(model_of, tmp_path, reused, architecture, rank, budget):
    client = tiny.perturb(TrainingClient(model_of(architecture, token_budget=budget), lora_rank=rank), 0.02)
    plain, data = tiny.plain_model(client, tmp_path), sampled_data(client.sampler_for_next_update(ROOMY))
    client.forward(data, reference=True)
    assert not reused
    tiny.assert_matches_plain(client, plain, data[1:])
    assert sum(reused) >= (4 if budget == 16 else 1)


def test_a_batch_over_the_limit_reuses_the_tokens_that_fitted(model_of, tmp_path):
    client = tiny.perturb(TrainingClient(model_of(), lora_rank=4))
    data = sampled_data(client.sampler_for_next_update(80 * ROW_BYTES), [STEM], max_tokens=40)
    output = tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), data)
    assert [own.tolist() for own in output.reused] == [[True] * 22 + [False] * 18] * 2  # 37 + 2 x 21 nodes fitted


def test_memory_that_the_system_refuses_is_done_without(model_of, tmp_path, caplog, reused):
    client = tiny.perturb(TrainingClient(model_of(), lora_rank=4))
    data = sampled_data(client.sampler_for_next_update(2**60))
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), data)
    assert reused == [False] and "The system refused" in caplog.text


def test_matmuls_recorded_across_a_cleared_cache_are_still_right(model_of, tmp_path, reused):
    client = tiny.perturb(TrainingClient(model_of(), lora_rank=4))
    sampler, data = client.sampler_for_next_update(ROOMY), []
    for prompt in PROMPTS:
        data += sampled_data(sampler, [prompt])
        sampler.clear_cache()
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), data)
    assert reused == [True]


@pytest.mark.parametrize("case", ["stepped", "loaded", "no room", "cached before", "memory ran low"])
def test_matmuls_are_not_reused_where_they_do_not_apply(model_of, tmp_path, monkeypatch, caplog, reused, case):
    client = tiny.perturb(TrainingClient(model_of(), lora_rank=4))
    TrainingClient(client.model, lora_rank=4).save_state(tmp_path / "other")
    if case == "cached before":
        sampled_data(earlier := client.save_weights_and_get_sampling_client(), [STEM])
    if case == "memory ran low":
        monkeypatch.setenv("SAPWOOD_MEMORY_GB", "0.1")
    data = sampled_data(client.sampler_for_next_update(0 if case == "no room" else ROOMY))
    if case == "stepped":
        client.forward_backward([tiny.next_token_datum(STEM)], "cross_entropy")
        sampled_data(earlier := client.sampler_for_next_update(ROOMY))
        client.optim_step(AdamParams(learning_rate=0.01))
        sampled_data(earlier)
    if case == "loaded":
        client.load_state(tmp_path / "other")
    reused.clear()
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path / "now"), data)
    assert not any(reused) and caplog.text.count("Memory is nearly full") == (case == "memory ran low")


@pytest.mark.parametrize("architecture", ["llama", "idefics3"])
def test_reused_matmuls_are_right_across_turns_and_images(model_of, reused, architecture):
    client = tiny.perturb(TrainingClient(model_of(architecture), lora_rank=4))
    seen = [client.model.image_tokens(Image(tiny.picture(n))) if architecture != "llama" else [n + 3] for n in (0, 1)]
    sampler, prompts, data = client.sampler_for_next_update(ROOMY), [[5, *own, 6] for own in seen], []
    for _ in range(2):
        data += (turn := sampled_data(sampler, prompts, max_tokens=3))
        prompts = [[*datum.model_input, datum.target_tokens[-1], 9] for datum in turn]
    gradients = []
    for _ in range(2):
        client.forward_backward(data, "cross_entropy")
        gradients.append({name: x.grad for name, x in client.parameters.items()})
        client._optimizer.zero_grad()
        client.sampler_for_next_update(ROOMY)
    assert reused == [True, False]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_kept_activations_are_freed_with_their_trainer(model_of):
    client = TrainingClient(model := model_of(), lora_rank=4)
    sampled_data(client.sampler_for_next_update(ROOMY))
    assert model.backend._reuse
    del client
    assert model.backend._reuse is None


def test_the_gap_shows_a_sampler_with_the_wrong_weights_though_its_results_are_reused(config_of, monkeypatch, reused):
    def wrong(client):
        weights = frozen(client)
        return replace(weights, tensors={name: x + 0.05 for name, x in weights.tensors.items()})

    frozen = TrainingClient.frozen_weights
    monkeypatch.setattr(TrainingClient, "frozen_weights", wrong)
    (line,) = sapwood.train(
        config_of("loop.iterations=1", "env.choices=null", "sampling.max_new_tokens=40", "loop.entropy_coef=0.1")
    ).metrics()
    assert reused == [True] and line["logprob_gap"] > 0.05 and line["logprob_gap_mean"] > line["logprob_gap"] / 4


def test_an_evaluation_keeps_no_activations(config_of, monkeypatch):
    keys, start = [], ActivationReuse.start
    monkeypatch.setattr(ActivationReuse, "start", lambda reuse, key: keys.append(key) or start(reuse, key))
    run = sapwood.train(config_of("env.holdout=0.5", "eval.every_steps=1"))
    assert len(run.evaluations()) == 4 and len(list(filter(None, keys))) == 3


def stored_limit(run):
    return json.loads((run.folder / "memory.json").read_text())["activation_cache_bytes"]


def test_a_run_chooses_its_limit_once_and_a_resume_keeps_it_while_it_fits(config_of, monkeypatch, caplog, reused):
    def with_spare(size):
        monkeypatch.setattr("sapwood.engine.backends.cpu.cpu_backend.CpuBackend.reusable_bytes", lambda backend: size)
        reused.clear()

    with_spare(0)
    run = sapwood.train(config_of("loop.iterations=1"))
    with_spare(2 * ROOMY)
    sapwood.resume(run.folder, ["loop.iterations=2"])
    assert (stored_limit(run), reused) == (0, [False])

    shutil.rmtree(run.folder)
    sapwood.train(config_of("loop.iterations=1"))
    with_spare(ROOMY)
    sapwood.resume(run.folder, ["loop.iterations=2"])
    assert (stored_limit(run), reused) == (ROOMY, [True]) and "now has room" not in caplog.text
    with_spare(2)
    sapwood.resume(run.folder, ["loop.iterations=3"])
    assert (stored_limit(run), reused) == (1, [False]) and "now has room" in caplog.text

    (run.folder / "memory.json").write_text("[")
    with pytest.raises(InputError, match=r"memory\.json is damaged"):
        sapwood.resume(run.folder, ["loop.iterations=4"])


def test_a_configured_limit_is_used_as_it_is(config_of, reused, tmp_path):
    run = sapwood.train(config_of("model.activation_cache_gb=0", "loop.iterations=1"))
    assert reused == [False] and not (run.folder / "memory.json").exists()
    with pytest.raises(InputError, match=r"activation_cache_gb is 1e\+06, and this machine has"):
        sapwood.train(config_of("model.activation_cache_gb=1000000", f"output_dir={tmp_path}/other"))
