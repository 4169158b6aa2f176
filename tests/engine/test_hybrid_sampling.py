"""The sampler's cache of recurrent states, and batching where the tree can't be used."""

import asyncio

import pytest
import tiny
import torch
from hypothesis import given, settings, strategies as st

from sapwood import Model, SamplingClient, SamplingParams, TrainingClient
from sapwood.engine.backends.generic.tree_decoder import measure_states
from sapwood.engine.backends.padded.padded_decoder import Abilities

PROMPT = list(range(10, 40))


@pytest.mark.parametrize("budget", [1536, 7])
@pytest.mark.parametrize("architecture", ["qwen3_5", "lfm2", "nemotron_h", "gpt_oss"])
def test_each_distinct_token_is_computed_once_across_prompts_and_turns(model_of, architecture, budget):
    sampler = SamplingClient(model_of(architecture, token_budget=budget))
    prompts, fed = [[*PROMPT, question, 5] for question in (3, 3, 3, 4, 4)] + [PROMPT[:12]], set()
    for turn in range(3):

        async def run(prompts=prompts):
            calls = (sampler.submit(x, SamplingParams(max_tokens=4, seed=i, stop=())) for i, x in enumerate(prompts))
            return await asyncio.gather(*calls)

        chats = [[*prompt, *sample.tokens] for prompt, sample in zip(prompts, asyncio.run(run()), strict=True)]
        fed |= {tuple(chat[:n]) for chat in chats for n in range(1, len(chat))}
        assert sampler.tokens_computed == len(fed)
        prompts = [[*chat, 7, 8 + turn] for chat in chats]


def test_a_prompt_that_leaves_an_earlier_one_midway_computes_their_prefix_once_more(model_of):
    sampler, counts = SamplingClient(model_of("qwen3_5")), []
    for question in (3, 4, 5):
        tiny.sample(sampler, [*PROMPT, question, 9], max_tokens=1)
        counts.append(sampler.tokens_computed)
    assert counts == [32, 64, 66]


def test_decoding_keeps_one_state_for_each_request(model_of):
    sampler = SamplingClient(model_of("qwen3_5"))
    tiny.sample(sampler, PROMPT, 4, max_tokens=40, stop=())
    states = sampler._scheduler.decoder.cache.states
    assert len(states.rows) == 1 + 4 and max(map(len, states.pools.values())) <= 8


@pytest.fixture(scope="module")
def hybrid(folder_of):
    return tiny.perturb(TrainingClient(Model(folder_of("qwen3_5"), device="cpu"), lora_rank=4), 0.02)


_TURN = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 40), st.integers(0, 4)), min_size=1, max_size=6)


@settings(max_examples=25)
@given(turns=st.lists(_TURN, min_size=2, max_size=4), states=st.sampled_from([2, 3, 9, 99]), budget=st.integers(1, 20))
def test_samples_are_right_whatever_is_evicted(hybrid, turns, states, budget):
    """Each prompt is some earlier chat, cut anywhere and extended, in a cache with room for only a few states."""
    model, chats = hybrid.model, [[3, 4]]
    model.token_budget, sampler = budget, hybrid.save_weights_and_get_sampling_client()
    decoder = sampler._scheduler.decoder
    decoder.cache_bytes = 2 * states * measure_states(model.backend)[1]
    decoder.clear()
    for turn in turns:
        prompts = [
            chats[-1 - which % len(chats)][: 1 + min(cut, 12)] + [5 + cut % 2] * more for which, cut, more in turn
        ]
        samples = tiny.sample_each(sampler, prompts, max_tokens=3, stop=())
        scored = hybrid.forward(list(map(tiny.sample_datum, prompts, samples))).logprobs
        torch.testing.assert_close(scored, [torch.tensor(sample.logprobs) for sample in samples], atol=1e-4, rtol=0)
        chats += [[*prompt, *sample.tokens] for prompt, sample in zip(prompts, samples, strict=True)]
        assert decoder.cache.nbytes <= decoder.cache_bytes + decoder.state_bytes  # one more row is for padding


@pytest.mark.parametrize("architecture", ["llama", "sliding", "qwen3_5", "alibi", "mamba", "jamba"])
def test_the_unshared_path_decodes_prompts_of_any_lengths_as_one_batch(model_of, architecture):
    sampler, shapes = SamplingClient(model_of(architecture, share_prefixes=False, token_budget=80)), []
    sampler.model.decoder.register_forward_hook(lambda *given: shapes.append(given[2].last_hidden_state.shape[:2]))
    tiny.sample_each(sampler, [[3] * 40, [4, 5], [6] * 17], stop=())
    assert shapes == [(2, 40), (1, 40), *[(3, 1)] * 7]


@pytest.mark.parametrize(("joins", "pads"), [(False, True), (True, False)])
def test_a_model_that_lacks_an_ability_samples_the_same(model_of, joins, pads):
    prompts, found = [[3] * 20, [4, 5], [6] * 17], []
    for abilities in Abilities(True, True, True), Abilities(True, joins, pads):
        (model := model_of("alibi", token_budget=45)).backend._abilities = abilities
        found.append([sample.tokens for sample in tiny.sample_each(SamplingClient(model), prompts)])
    assert found[0] == found[1]


def test_a_model_whose_cache_is_wrong_for_a_batch_says_so(model_of, caplog):
    assert not model_of("rwkv").backend._abilities.batches and "one request at a time" in caplog.text


def test_padding_never_takes_a_batch_past_the_context(model_of, tmp_path):
    client = TrainingClient(model_of("gpt2", share_prefixes=False, max_seq_length=40))
    prompts, plain = [[3] * 38, [4, 5], [6] * 7], tiny.plain_model(client, tmp_path)
    samples = tiny.sample_each(client.save_weights_and_get_sampling_client(), prompts, temperature=0, max_tokens=20)
    assert [x.tokens for x in samples] == [tiny.plain_greedy(plain, x, min(20, 40 - len(x))) for x in prompts]
