"""Each back end and fast path is really taken, and gives what plain `transformers` does."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import transformers

import sapwood
from sapwood import AdamParams, Datum, Image, SamplingClient, TrainingClient
from sapwood.engine.backends.cpu import cpu_linear
from sapwood.engine.backends.generic.blocks import plan_blocks
from sapwood.engine.model.device import choose_device
from sapwood.engine.model.linear import BASE_OPS, AdaptedLinear, LinearOp
from sapwood.engine.tree.prefix_tree import Branch, Tree

STEM = list(range(3, 40))
PROMPTS = [[*STEM, 7, 8], [*STEM, 7, 8], [*STEM, 9], [5, 6]]


def sampled_data(sampler, prompts=PROMPTS, max_tokens=6):
    samples = [tiny.sample(sampler, prompt, 2, seed=i, max_tokens=max_tokens) for i, prompt in enumerate(prompts)]
    data = [tiny.sample_datum(prompt, one) for prompt, some in zip(prompts, samples, strict=True) for one in some]
    return [replace(datum, weights=[0.1] * len(datum.target_tokens)) for datum in data]


@pytest.fixture
def forward_matmuls(monkeypatch):
    """How many of the MLP's base matmuls each forward with a gradient has computed."""
    counted, product = [], cpu_linear.cpu_matmul

    def counting(x, weight):
        if weight.shape[0] in (48, 320) and weight.is_contiguous() and not torch.is_inference_mode_enabled():
            counted.append(len(x))
        return product(x, weight)

    monkeypatch.setattr(cpu_linear, "cpu_matmul", counting)
    return counted


@pytest.mark.parametrize(
    ("architecture", "settings", "name", "reason"),
    [
        ("llama", {}, "cpu", "matched the model's own code"),
        ("qwen3", {"dtype": "bfloat16"}, "cpu", "matched the model's own code"),
        ("qwen3", {"cuda_graphs": True}, "cpu", "matched the model's own code"),
        ("qwen3", {"fast_paths": False}, "tree", "model.fast_paths is false"),
        ("llama", {"target_device": torch.device("mps")}, "tree", "no faster one for mps"),
        ("sliding", {}, "tree", "no sliding window"),
        ("qwen3_5", {}, "tree", "takes only Llama"),
        ("jamba", {"dtype": "bfloat16"}, "padded", "its recurrent layers are not"),
        ("llama", {"share_prefixes": False}, "padded", "model.share_prefixes is false"),
    ],
)
def test_a_back_end_is_chosen_at_load_with_its_reason(model_of, architecture, settings, name, reason):
    backend = model_of(architecture, **settings).backend
    assert backend.name == name and reason in backend.reason


def test_a_run_logs_its_back_end_once_and_reuses_activations(config_of, caplog, monkeypatch):
    known, apply = [], cpu_linear._LoraLinear.apply
    monkeypatch.setattr(cpu_linear._LoraLinear, "apply", lambda *given: known.append(given[6]) or apply(*given))
    with caplog.at_level("INFO", "sapwood"):
        sapwood.train(config_of("loop.iterations=1"))
    assert caplog.text.count("runs on the cpu back end: it supports this architecture") == 1
    assert sum(result is not None for result in known) == 2 * 7


class SavedStates(dict):
    """Each layer's keys and values so far, with their graph."""

    def extend(self, layer, key, value):
        earlier = self.get(layer, (key[:0], value[:0]))
        self[layer] = torch.cat([earlier[0], key]), torch.cat([earlier[1], value])
        return self[layer]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "differential"])
def test_a_pass_from_saved_layer_states_gives_the_whole_passs_result_and_gradient(model_of, architecture):
    client, tokens = tiny.perturb(TrainingClient(model_of(architecture), lora_rank=4)), np.array(STEM)
    backend, states, results = client.model.backend, SavedStates(), []
    segments = [Tree(tokens[start:stop], [Branch(np.arange(stop), start)]) for start, stop in ((0, 20), (20, 37))]
    for trees, given in ([backend.pack([tokens])], None), (segments, states):
        with client.model.using(client._weights):
            hidden = torch.cat([backend.forward(tree, {}, given) for tree in trees])
            results.append((hidden, torch.autograd.grad(hidden[-1, 0], list(client.parameters.values()))))
    assert len(states) == (4 if architecture == "differential" else 2)
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "differential"])
def test_a_recomputed_layer_asks_for_the_states_that_it_was_first_given(model_of, architecture):
    client, asked = TrainingClient(model_of(architecture, gradient_checkpointing=True), lora_rank=4), Counter()
    states = SimpleNamespace(extend=lambda layer, *tensors: asked.update([layer]) or tensors)
    with client.model.using(client._weights):
        client.model.backend.forward(client.model.backend.pack([np.array(STEM)]), {}, states).sum().backward()
    assert list(asked.values()) == [2] * (4 if architecture == "differential" else 2)


def test_kept_activations_are_freed_with_their_trainer(model_of):
    client = TrainingClient(model := model_of(), lora_rank=4)
    sampled_data(client.sampler_for_next_update(2**24))
    assert model.backend._reuse[1]._results
    del client
    assert not model.backend._reuse[1]._results


class Int8Linear(torch.nn.Linear):
    pass


class Int8(LinearOp):
    def base(self, layer, x, outputs):
        return x @ (layer.weight / 256).T


def test_a_base_that_is_not_a_dense_matrix_takes_an_adapter(model_of, monkeypatch, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained

    def quantised(*arguments, **options):
        module, report = load(*arguments, **options)
        for layer in (layer for layer in module.model.modules() if isinstance(layer, torch.nn.Linear)):
            layer.__class__ = Int8Linear
            layer.weight = torch.nn.Parameter((layer.weight * 256).round().clamp(-127, 127).char(), False)
        return module, report

    dense = tiny.perturb(TrainingClient(model_of(), lora_rank=4))
    monkeypatch.setitem(BASE_OPS, Int8Linear, Int8())
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", quantised)
    client = TrainingClient(model_of(), lora_rank=4)
    for name, layer in client.model.decoder.named_modules():
        if isinstance(layer, AdaptedLinear):
            dense.model.decoder.get_submodule(name).weight.copy_(layer.weight / 256)
    for name, parameter in client.parameters.items():
        parameter.data.copy_(dense.parameters[name])
    sampled, data = (sampled_data(x.sampler_for_next_update(2**24), max_tokens=12) for x in (client, dense))
    assert sampled == data
    ours, expected = (x.forward_backward(data, "cross_entropy").logprobs for x in (client, dense))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(tiny.take_gradients(client), tiny.take_gradients(dense), atol=1e-4, rtol=0)


def test_a_fast_forward_that_disagrees_with_the_model_is_not_used(model_of, monkeypatch, tmp_path):
    monkeypatch.setattr("sapwood.engine.backends.cpu.layer_ops.silu", torch.tanh)
    client = tiny.perturb(TrainingClient(model_of()))
    assert client.model.backend.name == "tree" and "didn't match" in client.model.backend.reason
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), [tiny.next_token_datum(STEM)])


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("architecture", ["qwen3", "wide"])
def test_an_update_reuses_the_samplers_matmuls(model_of, tmp_path, forward_matmuls, architecture, rank):
    client = tiny.perturb(TrainingClient(model_of(architecture), lora_rank=rank), 0.02)
    plain, data = tiny.plain_model(client, tmp_path), sampled_data(client.sampler_for_next_update(2**24))
    client.forward(data, reference=True)
    forward_matmuls.clear()
    tiny.assert_matches_plain(client, plain, data[1:])
    assert not forward_matmuls
    tiny.assert_matches_plain(client, plain, data)
    assert forward_matmuls


def test_matmuls_recorded_across_a_cleared_cache_are_still_right(model_of, tmp_path, forward_matmuls):
    client = tiny.perturb(TrainingClient(model_of(), lora_rank=4))
    sampler, data = client.sampler_for_next_update(2**24), []
    for prompt in PROMPTS:
        data += sampled_data(sampler, [prompt])
        sampler.clear_cache()
    forward_matmuls.clear()
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), data)
    assert not forward_matmuls


@pytest.mark.parametrize("case", ["stepped", "loaded", "unsampled", "over the budget", "cached before"])
def test_matmuls_are_not_reused_where_they_do_not_apply(model_of, tmp_path, forward_matmuls, case):
    client = tiny.perturb(TrainingClient(model_of(token_budget=50 if case == "over the budget" else 999), lora_rank=4))
    TrainingClient(client.model, lora_rank=4).save_state(tmp_path / "other")
    if case == "cached before":
        sampled_data(earlier := client.save_weights_and_get_sampling_client(), [STEM])
    data = sampled_data(client.sampler_for_next_update(2**24))
    if case == "stepped":
        client.forward_backward([tiny.next_token_datum(STEM)], "cross_entropy")
        sampled_data(earlier := client.sampler_for_next_update(2**24))
        client.optim_step(AdamParams(learning_rate=0.01))
        sampled_data(earlier)
    if case == "loaded":
        client.load_state(tmp_path / "other")
    forward_matmuls.clear()
    data += [tiny.next_token_datum([*STEM, 99, 98])] * (case == "unsampled")
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path / "now"), data)
    assert forward_matmuls


@pytest.mark.parametrize("architecture", ["llama", "idefics3"])
def test_reused_matmuls_are_right_across_turns_and_images(model_of, forward_matmuls, architecture):
    client = tiny.perturb(TrainingClient(model_of(architecture), lora_rank=4))
    seen = [client.model.image_tokens(Image(tiny.picture(n))) if architecture != "llama" else [n + 3] for n in (0, 1)]
    sampler, prompts, data = client.sampler_for_next_update(2**24), [[5, *own, 6] for own in seen], []
    for _ in range(2):
        data += (turn := sampled_data(sampler, prompts, max_tokens=3))
        prompts = [[*datum.model_input, datum.target_tokens[-1], 9] for datum in turn]
    gradients = []
    for is_reused in (True, False):
        forward_matmuls.clear()
        client.forward_backward(data, "cross_entropy")
        assert bool(forward_matmuls) != is_reused
        gradients.append({name: x.grad for name, x in client.parameters.items()})
        client._optimizer.zero_grad()
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("architecture", "rank"), [("odd", 4), ("wide", 4), ("llama", 0)])
def test_a_long_decoding_merges_each_version_of_the_weights(model_of, monkeypatch, architecture, rank):
    client, merges, merged = TrainingClient(model_of(architecture), lora_rank=rank), [], merged_lora._merged
    monkeypatch.setattr(merged_lora, "_merged", lambda group: merges.append(group) or merged(group))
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

    assert [(block.keys.shape, block.visible.shape) for block in blocks([64] * 32)] == [((16, 208), (16, 2, 128))]
    assert sum(block.keys.numel() for block in blocks([8000] + [10] * 31)) < 9000


def fail_above(monkeypatch, model, nodes):
    """Stands for a GPU that has room for so many nodes in a pass."""
    monkeypatch.setattr("sapwood.engine.model.device.CUDA_TYPES", {"cpu"})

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
    fail_above(monkeypatch, client.model, 200)  # the first micro-batch fits, and the second doesn't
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


def test_auto_takes_the_cpu_on_a_mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [choose_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]
