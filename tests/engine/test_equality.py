"""The engine against plain `transformers` and PEFT. The `gpu` cases are the same checks on CUDA."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings, strategies as st

from sapwood import Datum, Model, TrainingClient

SHARED = ["llama", "qwen2", "qwen3", "gpt2", "sliding", "gemma2", "wide"]
HYBRID = ["qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "nemotron_h", "granitemoehybrid", "gpt_oss"]
UNSHARED = ["mamba", "jamba", "rwkv", "alibi"]
BUDGETS = st.integers(2, 12) | st.integers(13, 200) | st.just(2048)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@st.composite
def random_trees(draw):
    """Sequences that branch off each other at any depth, scored at any positions, with signed weights."""
    sequences, data = [[]], []
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    for _ in range(draw(st.integers(1, 7))):
        parent = draw(st.sampled_from(sequences))
        stem = parent[: draw(st.integers(0, len(parent)))]
        tokens = stem + rng.integers(0, 6, draw(st.sampled_from([0, 1, 3, 12, 140])) or int(not stem)).tolist()
        sequences.append(tokens := tokens[:400])
        positions = rng.integers(0, len(tokens), rng.integers(1, 6)).tolist()
        targets = rng.integers(0, tiny.VOCAB, len(positions)).tolist()
        sets = [{target, *rng.integers(0, tiny.VOCAB, rng.choice([2, 200])).tolist()} for target in targets]
        data.append(
            Datum(
                tokens,
                targets,
                weights=rng.uniform(-0.3, 0.3, len(targets)).tolist(),
                positions=positions,
                temperature=draw(st.sampled_from([1.0, 0.6])),
                allowed=draw(st.sampled_from([None, sets, [None, *sets[1:]]])),
            )
        )
    return data


@pytest.fixture(scope="module")
def pair(folder_of, tmp_path_factory):
    """A client with trained-looking weights, and the same weights in plain `transformers`."""

    @cache
    def make(architecture, device="cpu", rank=4, head=False, **model_settings):
        model = Model(folder_of(architecture), device=device, dtype="float32", **model_settings)
        client = tiny.perturb(TrainingClient(model, lora_rank=rank, lora_alpha=12, lora_head=head), 0.02)
        return client, tiny.plain_model(client, tmp_path_factory.mktemp("state"))

    return make


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("architecture", SHARED + HYBRID)
@settings(max_examples=10)
@given(data=random_trees(), budget=BUDGETS)
def test_tree_logprobs_and_gradients_equal_plain_transformers(pair, architecture, rank, device, data, budget):
    client, plain = pair(architecture, device, rank)
    assert client.model.backend.name == device
    client.model.token_budget = budget
    trained, scored = tiny.assert_matches_plain(client, plain, data), client.forward(data)
    torch.testing.assert_close(scored.logprobs, trained.logprobs, atol=1e-4, rtol=0)
    distinct = len({tuple(x.model_input[: n + 1]) for x in data for n in range(max(x.positions) + 1)})
    assert (trained.tokens_computed, scored.tokens_computed, scored.tokens_recomputed) == (distinct, distinct, 0)
    assert trained.tokens_recomputed < distinct


@pytest.mark.parametrize("device", DEVICES)
def test_every_length_is_right_at_the_edges_of_a_kernels_tiles(pair, device):
    client, plain = pair("llama", device)
    for length in (edge + step for edge in (2, 16, 32, 64, 96, 128, 192, 256) for step in (-1, 0, 1, 2)):
        tiny.assert_matches_plain(client, plain, [tiny.next_token_datum(list(range(3, 4 + length)), 0.01)])


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {"head": True},
        {"gradient_checkpointing": True},
        {"fast_paths": False},
        {"gradient_checkpointing": True, "rank": 0},
        {"gradient_checkpointing": True, "architecture": "qwen3_5"},
        {"gradient_checkpointing": True, "architecture": "granitemoehybrid", "rank": 0},
        {"gradient_checkpointing": True, "architecture": "differential"},
        {"share_prefixes": False},
        {"share_prefixes": False, "gradient_checkpointing": True},
    ],
    ids=str,
)
@settings(max_examples=8)
@given(data=random_trees(), budget=BUDGETS)
def test_options_change_no_result(pair, options, device, data, budget):
    client, plain = pair(**{"architecture": "llama", "device": device} | options)
    client.model.token_budget = budget
    tiny.assert_matches_plain(client, plain, data)


@pytest.mark.parametrize(("architecture", "rank"), [("mamba", 0), ("jamba", 4), ("alibi", 4)])
@settings(max_examples=4)
@given(data=random_trees())
def test_models_that_the_tree_cannot_express_are_still_right(pair, architecture, rank, data):
    tiny.assert_matches_plain(*pair(architecture, rank=rank), data)


@pytest.mark.parametrize("architecture", UNSHARED)
def test_the_padded_back_end_comes_with_a_notice(model_of, architecture, caplog):
    assert model_of(architecture).backend.name == "padded"
    assert "without prefix sharing" in caplog.text


def test_a_model_that_hides_its_recurrent_layers_is_caught_by_trial(model_of, monkeypatch, caplog):
    monkeypatch.setattr("sapwood.engine.backends.generic.tree_backend.TreeBackend._is_recurrent", False)
    assert model_of("lfm2").backend.name == "padded"
    assert "a trial on a small tree" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((name, {}) for name in SHARED + HYBRID),
        *((name, {"rank": 0}) for name in ("llama", *UNSHARED)),
        *((name, {"token_budget": 7}) for name in ("llama", "qwen3_5", "nemotron_h", "alibi", "mamba")),
        ("qwen3_5", {"kv_cache_gb": 2e-4}),
        ("llama", {"cuda_graphs": False}),
        ("llama", {"fast_paths": False}),
        ("llama", {"kv_cache_gb": 2e-4}),
        ("qwen3", {"rank": 0}),
        ("llama", {"share_prefixes": False}),
        ("sliding", {"share_prefixes": False}),
    ],
    ids=str,
)
def test_greedy_samples_equal_generate(pair, architecture, options, device):
    client, plain = pair(architecture, device, **options)
    stem = np.random.default_rng(0).integers(3, 200, 150).tolist()
    prompts = [stem, stem, stem[:20], [*stem[:9], 4, 5], [*stem[:9], 6, 7], [8]]
    samples = tiny.sample_each(client.save_weights_and_get_sampling_client(), prompts, temperature=0, max_tokens=12)
    assert [sample.tokens for sample in samples] == [tiny.plain_greedy(plain, prompt, 12) for prompt in prompts]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 0.5, "top_k": 5},
        {"temperature": 1.3, "top_p": 0.7},
        {"top_k": 20, "top_p": 0.8, "regex": "[a-z]{2}(--|==x)[0-9]+"},
        {"choices": ["yes", "no", "cat"]},
    ],
    ids=str,
)
def test_sampler_trainer_and_plain_transformers_give_one_logprob(pair, params, share, device):
    client, plain = pair("qwen3", device, share_prefixes=share)
    prompt = [5, 6, 7]
    samples = tiny.sample(client.save_weights_and_get_sampling_client(), prompt, 6, **params)
    data = [tiny.sample_datum(prompt, sample, params.get("temperature", 1.0)) for sample in samples]
    recorded = [torch.tensor(sample.logprobs) for sample in samples]
    torch.testing.assert_close(client.forward(data).logprobs, recorded, atol=1e-4, rtol=0)
    torch.testing.assert_close([tiny.plain_logprobs(plain, datum) for datum in data], recorded, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "sliding", "qwen3_5"])
def test_bf16_error_is_at_most_twice_that_of_plain_transformers(pair, folder_of, tmp_path, architecture, rank, device):
    rng = np.random.default_rng(0)
    stem = rng.integers(3, 200, 140).tolist()
    data = [tiny.next_token_datum(stem + rng.integers(3, 200, 30).tolist()) for _ in range(6)]
    model = Model(folder_of(architecture), device=device, dtype="bfloat16", token_budget=64)
    client = tiny.perturb(TrainingClient(model, lora_rank=rank, lora_alpha=12), 0.02)
    assert model.backend.name == device

    exact_logprobs, exact_gradients = tiny.plain_cross_entropy(pair(architecture, device, rank)[1], data)

    def errors(logprobs, gradients):
        differences = [(gradients[name].float() - exact).flatten() for name, exact in exact_gradients.items()]
        return (torch.cat(logprobs) - torch.cat(exact_logprobs)).norm(), torch.cat(differences).norm()

    theirs = errors(*tiny.plain_cross_entropy(tiny.plain_model(client, tmp_path, torch.bfloat16), data))
    ours = errors(client.forward_backward(data, "cross_entropy").logprobs, tiny.take_gradients(client))
    assert ours[0] <= 2 * theirs[0]
    assert ours[1] <= 2 * theirs[1]
