import asyncio
import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, strategies as st

from sapwood import AdamParams, Datum, InputError, Model, SamplingClient, SamplingParams, SapwoodError, TrainingClient
from sapwood.core.token_set import TokenSet
from sapwood.engine.tree.tensors import pack_bits, unpack_bits

PROMPT = list(range(10, 40))


@pytest.fixture
def sampler(model_of):
    return SamplingClient(model_of())


def with_logits(model, values):
    """Gives the model the same logits everywhere: `values`, then minus infinity."""
    head = model.module.get_output_embeddings()
    head._parameters["weight"] = torch.zeros_like(head.weight)
    head._parameters["bias"] = torch.tensor([*values, *[-1e9] * (tiny.VOCAB - len(values))])
    return model


def test_sampler_policy_and_reference_all_apply_the_temperature(model_of):
    client = TrainingClient(with_logits(model_of(), [0.0, 1.0]))
    samples = tiny.sample(client.save_weights_and_get_sampling_client(), [5], 8, temperature=0.5, max_tokens=1)
    sampled = next(sample.logprobs[0] for sample in samples if sample.tokens == (1,))
    data = [Datum([5], [1], temperature=0.5)]
    scored = [client.forward(data, reference=reference).logprobs[0].item() for reference in (False, True)]
    assert [sampled, *scored] == pytest.approx([-0.1269] * 3, abs=1e-4)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_k": 3}, [0.526, 0.316, 0.158, 0]),
        ({"top_p": 0.75}, [0.625, 0.375, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
    ],
    ids=str,
)
def test_tokens_are_drawn_as_often_as_their_probability(model_of, params, expected):
    model = with_logits(model_of(), torch.tensor([0.5, 0.3, 0.15, 0.05]).log().tolist())
    samples = tiny.sample(SamplingClient(model), [5], 2000, max_tokens=1, **params)
    counts = Counter(sample.tokens[0] for sample in samples)
    assert set(counts) == {token for token, share in enumerate(expected) if share}
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(expected, abs=0.035)


def test_top_p_looks_past_its_first_guess(model_of, monkeypatch):
    monkeypatch.setattr("sapwood.engine.sampler.token_sampling.NUCLEUS_GUESS", 4)
    (sample,) = tiny.sample(SamplingClient(with_logits(model_of(), [0.0] * 100)), [5], top_p=0.505, max_tokens=1)
    assert len(sample.allowed[0]) == 51


def test_a_draw_that_rounds_to_one_does_not_take_the_last_token(model_of, monkeypatch):
    sampler = SamplingClient(with_logits(model_of(), [30.0] + [0.0] * (tiny.VOCAB - 1)))
    monkeypatch.setattr("random.Random.random", lambda self: 1 - 1e-9)
    assert tiny.sample(sampler, [5], max_tokens=1)[0].tokens == (0,)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(sampler):
    alone = tiny.sample_each(sampler, [PROMPT])[0]
    assert tiny.sample_each(sampler, [[4, 5], PROMPT[:7], PROMPT])[2].tokens == alone.tokens
    assert len({sample.tokens for sample in tiny.sample(sampler, PROMPT, 4)}) == 4


def test_each_distinct_token_is_computed_once_across_requests_and_turns(sampler):
    samples = tiny.sample(sampler, PROMPT, 4, stop=[])
    fed = {sample.tokens[:n] for sample in samples for n in range(1, 8)}
    assert sampler.tokens_computed == len(PROMPT) + len(fed)

    tiny.sample(sampler, [*PROMPT, *samples[0].tokens, 7, 8], max_tokens=1)
    tiny.sample(sampler, PROMPT, max_tokens=1)
    assert sampler.tokens_computed == len(PROMPT) + len(fed) + 3


def test_the_unshared_path_shares_nothing(model_of):
    sampler = SamplingClient(model_of(share_prefixes=False))
    tiny.sample(sampler, PROMPT, 4, stop=[])
    assert sampler.tokens_computed == 4 * (len(PROMPT) + 7)


def test_a_late_caller_joins_the_running_batch_and_a_cancelled_one_leaves(sampler):
    async def run():
        long = sampler.submit(PROMPT, SamplingParams(max_tokens=400, stop=[]))
        for _ in range(5):
            await asyncio.sleep(0)
        (short,) = await sampler.sample([4, 5], 1, SamplingParams(max_tokens=3, stop=[]))
        assert len(short.tokens) == 3
        assert not long.done()
        long.cancel()
        await sampler.sample([4, 6], 1, SamplingParams(max_tokens=100, stop=[]))

    asyncio.run(run())
    assert sampler.tokens_computed < 160


@pytest.mark.parametrize("share", [True, False])
def test_a_small_cache_gives_the_same_samples_within_its_bound(model_of, share):
    prompts = [[*PROMPT[:10], *[i] * 10] for i in range(40, 52)]
    small = SamplingClient(model_of(kv_cache_gb=3e-5, share_prefixes=share))
    expected = [sample.tokens for sample in tiny.sample_each(SamplingClient(model_of()), prompts)]
    assert [sample.tokens for sample in tiny.sample_each(small, prompts)] == expected
    if share:
        assert 0 < sum(pool.nbytes for pool in small._scheduler.decoder.cache.pools.values()) <= 3e4
    with pytest.raises(InputError, match=r"up to 330 tokens, and the KV cache holds \d+"):
        tiny.sample(small, PROMPT, max_tokens=300)


@pytest.mark.parametrize("rank", [4, 0])
def test_no_cached_keys_outlive_their_weights(model_of, tmp_path, rank):
    client = TrainingClient(model_of(), lora_rank=rank)
    client.save_state(tmp_path)

    def check():
        sampler = client.save_weights_and_get_sampling_client()
        (sample,) = tiny.sample(sampler, PROMPT)
        recomputed = client.forward([tiny.sample_datum(PROMPT, sample)]).logprobs[0]
        assert sample.logprobs == pytest.approx(recomputed.tolist(), abs=1e-4)
        return sampler, sample

    def large_step(weight):
        client.forward_backward([tiny.next_token_datum(PROMPT, weight)], "cross_entropy")
        client.optim_step(AdamParams(learning_rate=0.03))

    old_sampler, before = check()
    large_step(1)
    assert check()[1].logprobs != pytest.approx(before.logprobs, abs=0.1)
    client.load_state(tmp_path)
    large_step(-1)  # version 1 again, with other weights
    check()
    old_sampler.clear_cache()
    assert tiny.sample(old_sampler, PROMPT)[0] == before


def test_adapters_on_one_model_sample_together_without_mixing(model_of):
    model = model_of()
    samplers = [SamplingClient(model), tiny.perturb(TrainingClient(model)).save_weights_and_get_sampling_client()]

    async def together():
        params = SamplingParams(temperature=0, max_tokens=8)
        return [samples[0].tokens for samples in await asyncio.gather(*(s.sample(PROMPT, 1, params) for s in samplers))]

    mixed = asyncio.run(together())
    samplers[0].clear_cache()
    assert mixed == [tiny.sample(sampler, PROMPT, temperature=0)[0].tokens for sampler in samplers]
    assert mixed[0] != mixed[1]


def test_a_completion_at_the_cap_says_length_and_gets_no_eos(sampler):
    (sample,) = tiny.sample(sampler, PROMPT, max_tokens=3, temperature=0)
    assert (sample.stop_reason, len(sample.tokens)) == ("length", 3)
    assert tiny.EOS not in sample.tokens


def test_only_eos_ids_are_taken_from_the_generation_config(folder_of, tmp_path, sampler):
    (free,) = tiny.sample(sampler, PROMPT)
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    settings = {"eos_token_id": [2, free.tokens[4]], "do_sample": True, "top_k": 1, "temperature": 0.1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    listed = SamplingClient(Model(folder, device="cpu"))
    (sample,) = tiny.sample(listed, PROMPT)
    assert (sample.tokens, sample.logprobs, sample.stop_reason) == (free.tokens[:5], free.logprobs[:5], "stop")
    assert tiny.sample(listed, PROMPT, stop=[])[0].tokens == free.tokens


def test_stop_tokens_and_strings_end_the_text_and_stay_in_the_tokens(sampler):
    decode = sampler.model.tokenizer.decode
    (sample,) = tiny.sample(sampler, PROMPT, regex="[a-c]{3}é<END>[a-c]{9}", stop="é<END>", max_tokens=30)
    assert (len(sample.text), sample.stop_reason) == (3, "stop")
    assert decode(sample.tokens) == sample.text + "é<END>"

    (free,) = tiny.sample(sampler, PROMPT)
    (sample,) = tiny.sample(sampler, PROMPT, stop=[free.tokens[2]])
    assert (sample.tokens, sample.text) == (free.tokens[:3], decode(free.tokens[:2]))


@pytest.mark.parametrize(
    ("params", "pattern"),
    [
        ({"choices": ["yes", 'n"o\\', "é.*"]}, r'yes|n"o\\|é\.\*'),
        ({"regex": "[0-9]{2}-[a-f]"}, "[0-9]{2}-[a-f]"),
        (
            {
                "json_schema": {
                    "type": "object",
                    "properties": {"urgent": {"type": "boolean"}},
                    "required": ["urgent"],
                    "additionalProperties": False,
                }
            },
            r'\{"urgent": (true|false)\}',
        ),
    ],
)
def test_constrained_text_obeys_its_grammar(sampler, params, pattern):
    samples = tiny.sample(sampler, PROMPT, 16, max_tokens=30, **params)
    assert all(re.fullmatch(pattern, sample.text) and sample.stop_reason == "stop" for sample in samples)
    assert len({sample.text for sample in samples}) > 1


def test_a_blocking_call_ends_a_wholly_forced_reply_where_an_awaited_one_does(sampler):
    (awaited,) = tiny.sample(sampler, PROMPT, choices=["only this"], max_tokens=4)
    (blocking,), _ = sampler.sample_now([PROMPT], [SamplingParams(choices=["only this"], max_tokens=4)], None)
    assert (blocking.tokens, blocking.text) == (awaited.tokens, "only")


def test_forced_tokens_have_probability_one_and_cost_no_pass(sampler):
    (sample,) = tiny.sample(sampler, PROMPT, choices=["only this"], max_tokens=20)
    assert (sample.text, set(sample.logprobs), sampler.tokens_computed) == ("only this", {0.0}, 0)


def test_a_prompt_beyond_the_context_is_refused_with_both_numbers(model_of):
    sampler = SamplingClient(model_of("short"))
    with pytest.raises(InputError, match=r"80 tokens.* 64"):
        tiny.sample(sampler, [5] * 80)
    (sample,) = tiny.sample(sampler, [5] * 60, max_tokens=100, stop=[])
    assert (len(sample.tokens), sample.stop_reason) == (4, "length")


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "empty"),
        ([5, 9999], {}, "token id 9999"),
        ("hello", {}, "list of token ids"),
        ([5], {"regex": "("}, "constraint is not valid"),
        ([5], {"regex": "a", "choices": ["a"]}, "only one"),
        ([5], {"max_tokens": 4.0}, "whole number"),
        ([5], {"stop": [9999]}, "token id 9999"),
        ([5], {"temperature": -1}, "temperature"),
    ],
)
def test_a_bad_request_is_refused_and_harms_no_other(sampler, prompt, params, message):
    with pytest.raises(InputError, match=message):
        tiny.sample(sampler, prompt, **params)
    assert tiny.sample(sampler, PROMPT)[0].tokens


def test_broken_weights_raise_in_place_of_sampling_nonsense(model_of):
    with pytest.raises(SapwoodError, match="NaN"):
        tiny.sample(SamplingClient(with_logits(model_of(), [float("nan")])), PROMPT)


def test_compute_logprobs_scores_a_prompt(model_of, tmp_path):
    client = tiny.perturb(TrainingClient(model_of()))
    first, *rest = asyncio.run(client.save_weights_and_get_sampling_client().compute_logprobs(PROMPT))
    expected = tiny.plain_logprobs(tiny.plain_model(client, tmp_path), tiny.next_token_datum(PROMPT))
    assert first is None
    assert rest == pytest.approx(expected.tolist(), abs=1e-4)


def test_concurrent_calls_of_compute_logprobs_share_a_pass_and_agree_with_lone_ones(model_of):
    client, passes = SamplingClient(model_of()), []
    prompts = [PROMPT, PROMPT[:3], [*PROMPT, 5], PROMPT[::-1]]
    alone = [asyncio.run(client.compute_logprobs(prompt))[1:] for prompt in prompts]
    client.model.decoder.register_forward_hook(lambda *_: passes.append(1))

    async def together():
        return await asyncio.gather(*map(client.compute_logprobs, prompts))

    assert [scores[1:] for scores in asyncio.run(together())] == [pytest.approx(x, abs=1e-4) for x in alone]
    assert len(passes) == 1


def test_cancelled_calls_of_compute_logprobs_are_not_scored(model_of):
    client, passes = SamplingClient(model_of(token_budget=4)), []
    client.model.decoder.register_forward_hook(lambda *_: passes.append(1))

    async def first_only():
        calls = [asyncio.create_task(client.compute_logprobs([i, *PROMPT])) for i in range(20)]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        for call in calls:
            call.cancel()
        return await client.compute_logprobs(PROMPT)

    assert len(asyncio.run(first_only())) == len(PROMPT) and 16 <= len(passes) < 30  # 8 passes a call


def test_allowed_sets_are_packed():
    for ids in ([3, 40_000], range(1, 150_000)):
        packed = TokenSet.of(ids)
        assert list(packed) == list(ids)
        assert len(packed._packed) <= min(4 * len(ids), 150_000 / 8)


@given(st.sets(st.integers(0, 299), min_size=1) | st.sets(st.integers(0, 9), min_size=1), st.integers(300, 320))
def test_a_token_set_is_the_same_from_ids_and_from_bits(ids, width):
    mask, packed = np.isin(np.arange(width), list(ids)), TokenSet.of(ids)
    assert TokenSet.of_bits(np.packbits(mask)) == packed and packed.largest == max(ids)
    assert np.array_equal(packed.bits(width), np.packbits(mask))
    assert [token for token in range(-9, 400) if token in packed] == sorted(ids)
    bits = pack_bits(torch.from_numpy(mask)[None])
    assert np.array_equal(bits[0], np.packbits(mask)) and np.array_equal(unpack_bits(bits, width)[0], mask)
