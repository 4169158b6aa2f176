"""Each fast path is really taken, and gives what plain `transformers` does. So does a retry with less memory."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from sapwood import AdamParams, Datum, Image, SamplingClient, TrainingClient
from sapwood.engine.backends.cpu import merged_lora as fused
from sapwood.engine.backends.cuda import graphs
from sapwood.engine.backends.generic.blocks import plan_blocks
from sapwood.engine.model import linear
from sapwood.engine.tree.prefix_tree import Branch

STEM = list(range(3, 40))
PROMPTS = [[*STEM, 7, 8], [*STEM, 7, 8], [*STEM, 9], [5, 6]]


def sampled_data(sampler, prompts=PROMPTS, max_tokens=6):
    samples = [tiny.sample(sampler, prompt, 2, seed=i, max_tokens=max_tokens) for i, prompt in enumerate(prompts)]
    data = [tiny.sample_datum(prompt, one) for prompt, some in zip(prompts, samples, strict=True) for one in some]
    return [replace(datum, weights=[0.1] * len(datum.target_tokens)) for datum in data]


@pytest.fixture
def forward_products(monkeypatch):
    """How many of the MLP's base products each forward with a gradient has computed."""
    counted, product = [], linear.product

    def counting(x, weight):
        if weight.shape[0] in (48, 320) and weight.is_contiguous() and not torch.is_inference_mode_enabled():
            counted.append(len(x))
        return product(x, weight)

    monkeypatch.setattr(linear, "product", counting)
    return counted


@pytest.mark.parametrize(("architecture", "is_tuned"), [("llama", True), ("qwen3", True), ("sliding", False)])
def test_the_llama_family_takes_the_tuned_pass(model_of, architecture, is_tuned):
    assert model_of(architecture).is_tuned == is_tuned


def test_a_tuned_pass_that_disagrees_with_the_model_is_not_used(model_of, monkeypatch, tmp_path):
    monkeypatch.setattr("sapwood.engine.backends.llama_forward.silu", torch.tanh)
    client = tiny.perturb(TrainingClient(model_of()))
    assert client.model.shares_prefixes and not client.model.is_tuned
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), [tiny.next_token_datum(STEM)])


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("architecture", ["qwen3", "wide"])
def test_an_update_reuses_the_samplers_products(model_of, tmp_path, forward_products, architecture, rank):
    client = tiny.perturb(TrainingClient(model_of(architecture), lora_rank=rank), 0.02)
    plain, data = tiny.plain_model(client, tmp_path), sampled_data(client._recording_sampler())
    client.forward(data, reference=True)
    forward_products.clear()
    tiny.assert_matches_plain(client, plain, data[1:])
    assert not forward_products
    tiny.assert_matches_plain(client, plain, data)
    assert forward_products


def test_products_recorded_across_a_cleared_cache_are_still_right(model_of, tmp_path, forward_products):
    client = tiny.perturb(TrainingClient(model_of(), lora_rank=4))
    sampler, data = client._recording_sampler(), []
    for prompt in PROMPTS:
        data += sampled_data(sampler, [prompt])
        sampler.clear_cache()
    forward_products.clear()
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), data)
    assert not forward_products


@pytest.mark.parametrize("case", ["stepped", "loaded", "unsampled", "over the budget", "cached before"])
def test_products_are_not_reused_where_they_do_not_apply(model_of, tmp_path, forward_products, case):
    client = tiny.perturb(TrainingClient(model_of(token_budget=50 if case == "over the budget" else 999), lora_rank=4))
    TrainingClient(client.model, lora_rank=4).save_state(tmp_path / "other")
    if case == "cached before":
        sampled_data(earlier := client.save_weights_and_get_sampling_client(), [STEM])
    data = sampled_data(client._recording_sampler())
    if case == "stepped":
        client.forward_backward([tiny.next_token_datum(STEM)], "cross_entropy")
        sampled_data(earlier := client._recording_sampler())
        client.optim_step(AdamParams(learning_rate=0.01))
        sampled_data(earlier)
    if case == "loaded":
        client.load_state(tmp_path / "other")
    forward_products.clear()
    data += [tiny.next_token_datum([*STEM, 99, 98])] * (case == "unsampled")
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path / "now"), data)
    assert forward_products


@pytest.mark.parametrize("architecture", ["llama", "idefics3"])
def test_reused_products_are_right_across_turns_and_images(model_of, forward_products, architecture):
    client = tiny.perturb(TrainingClient(model_of(architecture), lora_rank=4))
    seen = [client.model.image_tokens(Image(tiny.picture(n))) if architecture != "llama" else [n + 3] for n in (0, 1)]
    sampler, prompts, data = client._recording_sampler(), [[5, *own, 6] for own in seen], []
    for _ in range(2):
        data += (turn := sampled_data(sampler, prompts, max_tokens=3))
        prompts = [[*datum.model_input, datum.target_tokens[-1], 9] for datum in turn]
    gradients = []
    for is_reused in (True, False):
        forward_products.clear()
        client.forward_backward(data, "cross_entropy")
        assert bool(forward_products) != is_reused
        gradients.append({name: x.grad for name, x in client.parameters.items()})
        client._optimizer.zero_grad()
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("architecture", "rank"), [("odd", 4), ("wide", 4), ("llama", 0)])
def test_a_long_decoding_merges_each_version_of_the_weights(model_of, monkeypatch, architecture, rank):
    client, merges, merged = TrainingClient(model_of(architecture), lora_rank=rank), [], fused._merged
    monkeypatch.setattr(fused, "_merged", lambda group: merges.append(group) or merged(group))
    for count in (1, 2):
        client.forward_backward([tiny.next_token_datum(STEM)], "cross_entropy")
        client.optim_step(AdamParams(learning_rate=0.01))
        samples = tiny.sample(sampler := client.save_weights_and_get_sampling_client(), STEM, 3, max_tokens=14, stop=())
        scored = client.forward([tiny.sample_datum(STEM, sample) for sample in samples]).logprobs
        torch.testing.assert_close(torch.stack(scored), torch.tensor([x.logprobs for x in samples]), atol=1e-4, rtol=0)
        assert (len(merges), sampler.version) == (8 * count, count)


def test_a_decoding_step_is_one_block_unless_lengths_differ_widely():
    def blocks(lengths):
        paths = [np.r_[row // 8 * 80 + np.arange(80), 9999 * (row + 1) + np.arange(n)] for row, n in enumerate(lengths)]
        return plan_blocks([Branch(path, len(path) - 1) for path in paths], torch.device("cpu"))

    assert [block.visible.shape for block in blocks([64] * 32)] == [(16, 2, 208)]
    assert sum(block.keys.numel() for block in blocks([8000] + [10] * 31)) < 9000


def test_graphs_are_captured_once_a_shape_and_again_when_the_cache_moves(model_of, monkeypatch):
    captured, sampler = [], SamplingClient(model_of(cuda_graphs=True))

    def capture(step, device):
        """As a real graph would, it goes on writing where the cache was."""
        decoder = sampler._scheduler.decoder
        captured.append(addresses := [pool.data_ptr() for pool in decoder._pools])

        def replay():
            assert addresses == [pool.data_ptr() for pool in decoder._pools]
            step()

        return replay

    monkeypatch.setattr(graphs, "capture", capture)
    plain = SamplingClient(model_of())
    for count, prompts in enumerate(([[5, 6], [7, 8], [9]], [STEM, STEM[::-1], STEM[5:]]), 1):
        ours, theirs = (tiny.sample_each(x, prompts, max_tokens=20, stop=()) for x in (sampler, plain))
        assert [sample.tokens for sample in ours] == [sample.tokens for sample in theirs]
        assert len(captured) == count


def test_graphs_are_refused_for_a_model_that_they_cannot_capture(model_of):
    with pytest.raises(ValueError, match="cuda_graphs needs"):
        model_of("gpt2", cuda_graphs=True)


@pytest.mark.parametrize("params", [{"top_k": 5}, {"top_p": 0.8}], ids=str)
def test_drawing_reads_from_the_device_as_often_for_many_rows_as_for_one(model_of, monkeypatch, params):
    sampler, reads = SamplingClient(model_of()), []
    for name in ("cpu", "item", "tolist", "__bool__", "__int__", "__float__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, read=read: reads.append(1) or read(x))
    counts = []
    for rows in (1, 16):
        reads.clear()
        tiny.sample(sampler, [rows, 6], rows, max_tokens=3, stop=(), **params)
        counts.append(len(reads))
    assert counts[0] == counts[1] > 0


def fail_above(monkeypatch, model, nodes):
    """Stands for a GPU that has room for so many nodes in a pass."""
    monkeypatch.setattr("sapwood.engine.trainer.passes.RETRIED_DEVICES", {"cpu"})

    def check(layer, inputs):
        if len(inputs[0]) > nodes:
            raise torch.OutOfMemoryError("out of memory")

    model.decoder.layers[-1].register_forward_pre_hook(check)


def test_running_out_of_memory_halves_the_budget_and_keeps_the_gradient_exact(model_of, monkeypatch, tmp_path, caplog):
    client = tiny.perturb(TrainingClient(model_of(token_budget=256), lora_rank=4))
    earlier = [tiny.next_token_datum([200, 201, 202])]
    data = [tiny.next_token_datum([3 + i] * length, 0.01) for i, length in enumerate([90, 90, 80, 70, 60])]
    data[0], data[1] = (tiny.next_token_datum([3] * 90 + [i] * 40, 0.01) for i in (8, 9))
    _, expected = tiny.plain_cross_entropy(tiny.plain_model(client, tmp_path), earlier + data)
    client.forward_backward(earlier, "cross_entropy")
    fail_above(monkeypatch, client.model, 200)  # the first piece fits, and the second doesn't
    client.forward_backward(data, "cross_entropy")
    torch.testing.assert_close(tiny.take_gradients(client), expected, atol=1e-4, rtol=0)
    assert client.model.token_budget == 128 and "token_budget=128" in caplog.text


def test_the_sampler_halves_the_budget_too(model_of, monkeypatch):
    sampler, prompt = SamplingClient(model_of(token_budget=256)), list(range(3, 203))
    expected = tiny.sample(SamplingClient(model_of()), prompt, 2)
    fail_above(monkeypatch, sampler.model, 100)
    assert [sample.tokens for sample in tiny.sample(sampler, prompt, 2)] == [sample.tokens for sample in expected]
    assert sampler.model.token_budget == 64


def test_halving_gives_up_when_nothing_fits(model_of, monkeypatch):
    client = TrainingClient(model_of())
    sampler = client.save_weights_and_get_sampling_client()
    fail_above(monkeypatch, client.model, 0)
    with pytest.raises(torch.OutOfMemoryError):
        client.forward_backward([Datum([3, 4], [5, 6], weights=[1, 1])], "cross_entropy")
    with pytest.raises(torch.OutOfMemoryError):
        tiny.sample(sampler, [3, 4])
