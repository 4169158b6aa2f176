"""The policy handle and the lockstep, through the collector that uses them."""

import asyncio
import random
from functools import partial

import pytest
import tiny

from sapwood import Env, EnvGroupBuilder, LoopConfig, Task, TrainingClient, load_config
from sapwood.algorithms.credit import assign_advantages
from sapwood.chat.template import ChatTemplate
from sapwood.config.warm_start import Phase
from sapwood.text.collector import TextCollector
from sapwood.text.learner import TextLearner
from sapwood.text.rollout.lockstep import run_freely


class Scripted(Env):
    holdout = 0

    def __init__(self, play):
        self.play = play

    def tasks(self):
        return [Task("one"), Task("another")]

    async def episode(self, task, policy, rng):
        return await self.play(task.messages, policy, rng)


def collect(client, play, group_size=4):
    builder = EnvGroupBuilder(Scripted(play), batch_size=2, group_size=group_size)
    config = load_config({"env": "arithmetic", "sampling": {"max_new_tokens": 6}})
    collector = TextCollector(builder, ChatTemplate(client.model.tokenizer), config)
    return asyncio.run(collector.collect(client.save_weights_and_get_sampling_client(), 1, 0))


def two_turns(**first_turn):
    async def play(messages, policy, rng):
        reply = await policy.chat(messages, **first_turn)
        messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "and?"}]
        return (await policy.chat(messages)).tokens[0]

    return play


def trained_data(client, groups, monkeypatch):
    seen, forward_backward = [], client.forward_backward
    monkeypatch.setattr(
        client, "forward_backward", lambda data, loss, **more: seen.extend(data) or forward_backward(data, loss, **more)
    )
    learner = TextLearner(client, lambda _: Phase(LoopConfig()), 6, 0)
    metrics = learner.update(
        assign_advantages(learner.add_reference_and_values(groups, 1), LoopConfig(), 0), 1, 1e-3, 0
    )
    assert metrics["logprob_gap"] < 1e-4
    return seen


@pytest.fixture
def client(model_of):
    return tiny.perturb(TrainingClient(model_of()))


def test_results_do_not_depend_on_timing(client):
    async def dawdle(messages, policy, rng):
        for _ in range(rng.randint(1, 3)):
            await asyncio.sleep(random.random() / 50)
            reply = await policy.chat(messages)
            messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "go on"}]
            if reply.tokens[0] % 3 == 0:
                break
        await asyncio.sleep(random.random() / 50)
        return 1

    assert collect(client, dawdle) == collect(client, dawdle)


def test_a_group_has_one_start_state_and_a_sampling_stream_for_each_member(client):
    async def play(messages, policy, rng):
        await policy.chat(messages)
        return rng.random()

    groups = collect(client, play)
    assert [len({episode.score.reward for episode in group}) for group in groups] == [1, 1]
    assert groups[0][0].score != groups[1][0].score
    assert len({episode.calls[0].sample.tokens for group in groups for episode in group}) == 8


def test_the_next_turn_and_training_see_the_ids_that_were_sampled(client, monkeypatch):
    groups = collect(client, two_turns(regex="c(at|x)|ca[a-b]t?"), group_size=24)
    tokenizer = client.model.tokenizer
    split = [e for g in groups for e in g if e.calls[0].sample.text == "cat" and len(e.calls[0].sample.tokens) > 2]
    assert split
    assert len(tokenizer.encode("cat", add_special_tokens=False)) == 1
    inputs = [tuple(datum.model_input) for datum in trained_data(client, groups, monkeypatch)]
    for first, second in (episode.calls for episode in split):
        earlier = first.prompt + first.sample.tokens
        assert second.prompt[: len(earlier)] == earlier
        assert second.prompt + second.sample.tokens[:-1] in inputs


def test_each_token_is_trained_once_in_its_own_context_when_the_template_drops_thinking(client, monkeypatch):
    client.model.tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    groups = collect(client, two_turns(regex="[a-z]{2}</think>[a-z]", max_tokens=20))
    calls = [call for group in groups for episode in group for call in episode.calls]
    assert not any("think" in client.model.tokenizer.decode(call.prompt) for call in calls)
    trained = [
        (tuple(datum.model_input[: position + 1]), target)
        for datum in trained_data(client, groups, monkeypatch)
        for position, target in zip(datum.positions, datum.target_tokens, strict=True)
    ]
    assert sorted(trained) == sorted(
        (c.prompt + c.sample.tokens[:i], c.sample.tokens[i]) for c in calls for i in c.free
    )


def test_an_episode_may_make_calls_side_by_side_or_none(client):
    async def play(messages, policy, rng):
        if messages[0]["content"] == "one":
            first, second = await asyncio.gather(policy.chat(messages), policy.chat(messages))
            return first.tokens != second.tokens
        return 0

    outcomes = {(len(episode.calls), episode.score.reward) for group in collect(client, play) for episode in group}
    assert outcomes == {(2, 1), (0, 0)}


def test_a_fault_of_the_engine_is_not_blamed_on_episodes(client, monkeypatch):
    monkeypatch.setattr("sapwood.engine.sampler.scheduler.sample_tokens", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        collect(client, two_turns())


def test_episodes_that_share_a_semaphore_finish_with_a_warning(client, monkeypatch, caplog):
    monkeypatch.setattr("sapwood.text.rollout.lockstep.STALL_SECONDS", 0.2)
    sandboxes = asyncio.Semaphore(3)

    async def play(messages, policy, rng):
        async with sandboxes:
            await policy.chat(messages)
        return 1

    assert [episode.score.reward for group in collect(client, play) for episode in group] == [1] * 8
    assert caplog.text.count("can't be repeated exactly") == 1


def test_free_episodes_start_sampling_together(monkeypatch):
    for name in "GATHER_SECONDS", "MOST_GATHER_SECONDS":
        monkeypatch.setattr(f"sapwood.text.rollout.lockstep.{name}", 3600)
    events = []

    class Sampler:
        async def submit(self, prompt, params, watcher):
            events.append("sampled")

    async def play(delay, complete):
        await asyncio.sleep(delay)
        events.append("asked")
        await complete([1], None, None)

    episodes = [partial(play, 0.01 * i) for i in range(8)]
    asyncio.run(asyncio.wait_for(run_freely(Sampler(), episodes), 60))
    assert events == ["asked"] * 8 + ["sampled"] * 8


def test_free_episodes_may_queue(client, monkeypatch):
    monkeypatch.setattr(Scripted, "in_lockstep", False)
    sandboxes = asyncio.Semaphore(3)

    async def play(messages, policy, rng):
        async with asyncio.timeout(60), sandboxes:
            await policy.chat(messages)
        return 1

    assert [episode.score.reward for group in collect(client, play) for episode in group] == [1] * 8


def test_a_choice_is_never_cut_short(client):
    choices = ["a positive review", "a negative review"]

    async def play(messages, policy, rng):
        return (await policy.chat(messages, choices=choices, stop=[" "])).text in choices

    assert {episode.score.reward for group in collect(client, play) for episode in group} == {1}


@pytest.mark.parametrize("observation", ["ok", "a much longer observation " * 5])
def test_turn_rewards_are_discounted_over_actions_however_long_the_observation(client, observation):
    async def play(messages, policy, rng):
        for turn_reward in (1, 0, 5):
            reply = await policy.chat(messages, regex="[0-9]")
            policy.reward(turn_reward)
            messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": observation}]
        return -3

    config = LoopConfig(advantage={"name": "raw", "gamma": 0.9})
    episode = assign_advantages(
        TextLearner(client, lambda _: Phase(config), 6, 0).add_reference_and_values(collect(client, play), 1), config, 0
    )[0][0]
    assert (episode.score.reward, episode.signals.rewards) == (3, (1, 0, 2))
    assert episode.advantages == pytest.approx([1 + 1.62, 1.8, 2])
