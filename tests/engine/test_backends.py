"""Each back end and fast path is really taken, and gives what plain `transformers` does."""

import logging
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import transformers
from tiny import STEM, sampled_data

import sapwood
from sapwood import Datum, SamplingClient, TrainingClient
from sapwood.engine.model.device import choose_device
from sapwood.engine.model.linear import BASE_OPS, AdaptedLinear, LinearOp
from sapwood.engine.model.probe import Probe
from sapwood.engine.tree.prefix_tree import Branch, Tree


@pytest.mark.parametrize(
    ("architecture", "settings", "name", "reason"),
    [
        ("llama", {}, "cpu", "matched the model's own code"),
        ("qwen3", {"dtype": "bfloat16"}, "cpu", "matched the model's own code"),
        ("qwen3", {"cuda_graphs": True}, "cpu", "matched the model's own code"),
        ("qwen3", {"fast_paths": False}, "tree", "model.fast_paths is false"),
        ("llama", {"target_device": torch.device("mps")}, "tree", "no faster one for mps"),
        ("sliding", {}, "cpu", "matched the model's own code"),
        ("qwen3_5", {}, "cpu", "matched the model's own code"),
        ("jamba", {"dtype": "bfloat16"}, "padded", "its recurrent layers are not"),
        ("llama", {"share_prefixes": False}, "padded", "model.share_prefixes is false"),
    ],
)
def test_a_back_end_is_chosen_at_load_with_its_reason(model_of, architecture, settings, name, reason):
    backend = model_of(architecture, **settings).backend
    assert backend.name == name and reason in backend.reason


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


@pytest.mark.parametrize(
    ("target", "fault", "name", "warning"),
    [
        ("layer_ops.swiglu", torch.mul, "cpu", "runs without fused layers"),
        ("cpu_attention.attend", lambda query, *_: (query, None), "tree", "runs without the cpu back end"),
        ("cpu_backend.matmul", lambda x, _: x @ x.T + 1, "tree", "runs without the CPU's kernels"),
        ("kernels.launch._runtime", lambda: 1 / 0, "tree", "runs without the CPU's kernels"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_not_used(
    model_of, monkeypatch, tmp_path, caplog, target, fault, name, warning
):
    monkeypatch.setattr(f"sapwood.engine.backends.cpu.{target}", fault)
    client = tiny.perturb(TrainingClient(model_of()))
    assert client.model.backend.name == name and warning in caplog.text
    tiny.assert_matches_plain(
        client, tiny.plain_model(client, tmp_path), sampled_data(client.sampler_for_next_update(2**24))
    )


@pytest.mark.parametrize("architecture", ["sliding", "qwen3_5"])
def test_the_tree_back_end_gives_what_plain_transformers_does(model_of, tmp_path, architecture):
    client = tiny.perturb(TrainingClient(model_of(architecture, fast_paths=False, token_budget=24), lora_rank=4))
    data = sampled_data(client.save_weights_and_get_sampling_client())
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), data)


def test_without_fast_paths_no_kernel_runs(config_of, monkeypatch):
    monkeypatch.setattr("sapwood.engine.backends.cpu.kernels.launch._runtime", lambda: 1 / 0)
    assert sapwood.train(config_of("model.fast_paths=false", "loop.iterations=1")).metrics()[0]["updates"] == 1


def test_a_run_logs_its_back_end_once(config_of, caplog):
    with caplog.at_level("INFO", "sapwood"):
        sapwood.train(config_of("loop.iterations=1"))
    assert caplog.text.count("runs on the cpu back end: it supports this architecture") == 1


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


@pytest.mark.parametrize(
    ("architecture", "dtype", "tokens", "factor", "agrees"),
    [
        ("qwen3_moe", "bfloat16", 1, -0.5, True),
        ("qwen3_moe", "bfloat16", 6, -0.5, False),
        ("qwen3_moe", "bfloat16", 1, 9.0, False),
        ("qwen3_moe", "bfloat16", 1, torch.nan, False),
        ("qwen3_moe", "float32", 1, -0.5, False),
        ("qwen3", "bfloat16", 1, -0.5, False),
    ],
)
def test_the_probe_excuses_a_token_that_rounding_sent_to_another_expert(
    folder_of, architecture, dtype, tokens, factor, agrees
):
    module = transformers.AutoModelForCausalLM.from_pretrained(folder_of(architecture), dtype=dtype)
    probe = Probe(module, module.model, tiny.make_tokenizer())
    ours = probe.hidden.clone()
    ours[0, :tokens] *= factor
    assert probe.agrees(ours, probe.hidden) == agrees


def test_loading_drops_only_the_advice_to_install_kernels_that_the_cuda_back_end_has(model_of):
    model_of("qwen3_5")
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    names = (
        "causal_conv1d_fn",
        "chunk_gated_delta_rule",
        "fused_recurrent_gated_delta_rule",
        "mamba_chunk_scan_combined",
    )
    records = [logging.makeLogRecord({"msg": f"`{name}` is falling back to its reference"}) for name in names]
    assert [bool(logger.filter(record)) for record in records] == [False, False, False, True]
