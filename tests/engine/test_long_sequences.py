"""Sequences that are cut into segments: what is computed, what is kept, and that every loss still sees whole datums."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from sapwood import Datum, SamplingClient, TrainingClient


def group(prompt, reply, count=8):
    rng = np.random.default_rng(0)
    stem, data = rng.integers(3, 200, prompt).tolist(), []
    for number in range(count):
        tokens = [3 + number, *rng.integers(3, 200, reply - 1).tolist()]
        positions = range(prompt - 1, prompt + reply - 1)
        data.append(Datum(stem + tokens[:-1], tokens, weights=[0.01] * reply, positions=positions))
    return data


def pass_sizes(model):
    """A list that gets each pass's number of nodes, and whether it has a graph."""
    passes = []
    model.decoder.layers[0].register_forward_hook(
        lambda layer, inputs, output: passes.append((output.shape[-2], torch.is_grad_enabled()))
    )
    return passes


@pytest.mark.parametrize("budget", ["auto", 1024])
@pytest.mark.parametrize(("prompt", "reply"), [(1000, 2000), (4000, 500)])
def test_a_long_group_trains_each_distinct_token_once_within_the_budget(model_of, prompt, reply, budget):
    passes = pass_sizes(model := model_of("long", token_budget=budget))
    output = TrainingClient(model).forward_backward(group(prompt, reply), "cross_entropy")
    assert output.tokens_computed == prompt + 8 * (reply - 1) == sum(size for size, trains in passes if trains)
    assert output.tokens_recomputed == sum(size for size, trains in passes if not trains)
    assert output.tokens_recomputed == prompt + 8 * max(0, reply - 1 - model.token_budget)
    assert max(passes)[0] <= model.token_budget


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_what_backward_keeps_beyond_the_states_does_not_grow_with_the_length(model_of, architecture):
    client, peaks = TrainingClient(model_of(architecture, token_budget=64)), []
    for length in (128, 512):
        passes = [set()]  # Holding each storage keeps a later one from taking its address and going uncounted.

        def record(x, passes=passes):
            passes[-1].add(x.untyped_storage())
            return x

        hook = client.model.decoder.register_forward_pre_hook(lambda *_, passes=passes: passes.append(set()))
        with torch.autograd.graph.saved_tensors_hooks(record, lambda x: x):
            client.forward_backward(group(1, length, 1), "cross_entropy")
        hook.remove()
        peaks.append(max(sum(storage.nbytes() for storage in saved) for saved in passes))
    keys_and_values = 2 * 2 * 16 * 4  # bytes a token: two layers of 16 each, or one of 32
    for_the_loss = 2 * 4  # two numbers a token
    assert peaks[1] - peaks[0] == (512 - 128) * (keys_and_values + for_the_loss)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt_oss", "gemma2"])
def test_a_long_prefix_is_attended_to_in_parts_with_the_same_results(model_of, monkeypatch, tmp_path, architecture):
    monkeypatch.setattr("sapwood.engine.backends.generic.blocks.MAX_KEYS", 50)
    client = tiny.perturb(TrainingClient(model_of(architecture, token_budget=150, fast_paths=False), lora_rank=0), 0.02)
    plain, data = tiny.plain_model(client, tmp_path), group(200, 20, 3)
    tiny.assert_matches_plain(client, plain, data)
    prompts = [datum.model_input for datum in data]
    samples = tiny.sample_each(client.save_weights_and_get_sampling_client(), prompts, temperature=0)
    assert [sample.tokens for sample in samples] == [tiny.plain_greedy(plain, prompt, 8) for prompt in prompts]


def whole_sequence_loss(batch):
    """Each token's loss depends on every other of its datum, and on the entropy and the critic."""
    totals = batch.logprobs.new_zeros(len(batch.datum.bincount())).index_add(0, batch.datum, batch.logprobs)
    batch.log("total", totals[batch.datum])
    return (totals[batch.datum] / 50).sin() * batch.values + batch.entropy * batch.logprobs / 100


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
@pytest.mark.parametrize("loss", ["gspo", "ppo", whole_sequence_loss, "custom"])
def test_a_loss_over_whole_sequences_is_the_same_however_they_are_cut(model_of, architecture, loss):
    client = tiny.perturb(TrainingClient(model_of(architecture), lora_rank=4, value_head=True), 0.02)
    data = [*group(9, 30, 3), tiny.next_token_datum(group(9, 30, 3)[0].model_input[:20])]  # one scores the prompt too
    old = client.forward(data).logprobs
    data = [
        replace(x, logprobs=(own + torch.linspace(-0.5, 0.4, len(own))).tolist(), advantages=[(-0.1) ** i] * len(own))
        for i, (x, own) in enumerate(zip(data, old, strict=True))
    ]
    results = []
    for client.model.token_budget in (1000, 25, 4):
        if loss == "custom":
            output = client.forward_backward_custom(data, lambda _, own: (own[0].mean() - own[2].mean()).sigmoid())
        else:
            options = {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2} if loss == "gspo" else None
            output = client.forward_backward(data, loss, options, entropy=True)
        results.append([output.loss, output.metrics, output.entropy, output.values, tiny.take_gradients(client)])
        assert bool(output.tokens_recomputed) == (client.model.token_budget < 1000)
    assert max(gradient.abs().max() for gradient in results[0][-1].values()) > 0.005
    torch.testing.assert_close(results[1:], [results[0]] * 2, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "nemotron_h"])
def test_a_long_prompt_is_scored_and_ranked_in_segments(model_of, architecture):
    prompt, found = group(50, 1)[0].model_input, []
    for budget in (1000, 7):
        sampler = SamplingClient(model := model_of(architecture, token_budget=budget))
        passes, ranked = pass_sizes(model), sampler.rank_prompt(prompt, 2)
        found += [asyncio.run(sampler.compute_logprobs(prompt))[1:], [token.logprob for token in ranked]]
        assert [token.id for token in ranked] == prompt[1:] and max(passes)[0] == min(budget, 49)
    torch.testing.assert_close(found[1:], [found[0]] * 3, atol=1e-4, rtol=0)
