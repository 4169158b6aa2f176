"""Tool use and further roles, with scripted players and on a tiny model."""

import asyncio
import threading
from datetime import date
from statistics import fmean

import pytest
from pydantic import PositiveInt

import sapwood
from sapwood import Env, InputError, ScriptedPolicy, Task
from sapwood.chat.calls.call_format import FALLBACK
from sapwood.chat.turn import ToolCall
from sapwood.core.records import Episode, Score
from sapwood.training.step import collect_batch

HELLO = [{"role": "user", "content": "Hi"}]


def calls(*pairs):
    return FALLBACK.write([ToolCall(*pair) for pair in pairs])


def use(tools, *replies, **options):
    script = iter(replies)
    return asyncio.run(ScriptedPolicy(lambda chat: next(script)).use_tools(HELLO, tools, **options))


def results(transcript):
    return [message["content"] for message in transcript.messages if message["role"] == "tool"]


def test_a_turns_calls_run_side_by_side_and_come_back_in_order():
    both = threading.Barrier(2, timeout=20)

    def meet(name: str):
        both.wait()
        return {"name": name}

    played = use([meet], calls(("meet", '{"name": "a"}'), ("meet", '{"name": "b"}')), "Done")
    assert (results(played), played.answer, played.turns) == (['{"name": "a"}', '{"name": "b"}'], "Done", 2)


def test_a_tool_that_hangs_or_refuses_is_reported_to_the_model_and_the_turns_run_out():
    release = threading.Event()

    def hang():
        release.wait()

    async def refuse():
        raise InputError("not today")

    played = use([hang, refuse], calls(("hang", "{}")), calls(("refuse", "{}")), max_turns=2, timeout_seconds=0.05)
    release.set()
    assert results(played) == ['{"error": "hang took too long"}', '{"error": "not today"}']
    assert (played.answer, played.result, played.failed_calls) == (None, None, 2)


def test_arguments_that_are_cut_off_or_a_list_or_an_unknown_tool_run_nothing():
    ran = []

    def note(text: str):
        ran.append(text)

    played = use([note], calls(("note", '{"text": "a"}'))[:-20], calls(("note", '["a"]'), ("nope", "{}")), "Fine")
    assert (ran, played.failed_calls, played.answer) == ([], 3, "Fine")
    assert "not a whole, valid tool call" in played.messages[2]["content"]
    assert "JSON object" in results(played)[0] and "no tool nope" in results(played)[1]


def test_arguments_are_checked_against_the_annotations_and_converted():
    def book(day: date, seats: list[PositiveInt]):
        return f"{day.year} {seats}"

    asked = (("book", f'{{"day": "2030-01-02", "seats": [{seat}]}}') for seat in (1, 0))
    booked, refused = results(use([book], calls(*asked), "Done"))
    assert booked == "2030 [1]" and "seats.0: Input should be greater than 0" in refused


def test_of_several_guesses_in_one_turn_only_the_first_counts():
    def guess(n: int):
        return {"reward": n == 2}

    assert use([guess], calls(*(("guess", f'{{"n": {n}}}') for n in range(5)))).result == {"reward": False}


def test_an_empty_list_of_choices_is_refused():
    with pytest.raises(InputError, match="at least one string"):
        asyncio.run(ScriptedPolicy(lambda chat: "a").chat(HELLO, choices=[]))


class Looks(Env):
    def __init__(self, turns: int = 3, text: bool = False):
        self.turns, self.text = turns, text

    def tasks(self):
        return [Task("Look."), Task("Look again.")]

    async def episode(self, task, policy, rng):
        def look(left: bool):
            return "an observation " * 3

        def say(text: str):
            return text

        await policy.use_tools(task.messages, [say if self.text else look], required=True, max_turns=self.turns)
        return float(sum(sum(call.sample.tokens) for call in policy.calls))


@pytest.fixture
def train(config_of, folder_of, tmp_path):
    sapwood.register_env("looks")(Looks)

    def run(*overrides):
        usual = [f"model.name={folder_of('long')}", "loop.iterations=1", "loop.batch_size=1", "eval.every_steps=0"]
        return sapwood.train(config_of(*usual, f"output_dir={tmp_path / str(overrides)[2:-3]}x", *overrides))

    return run


def test_each_turn_continues_the_last_so_tokens_grow_linearly_and_sampler_and_trainer_agree(train, monkeypatch):
    from sapwood.engine.backends.generic.tree_decoder import TreeDecoder

    filled, fill = [], TreeDecoder.fill
    monkeypatch.setattr(TreeDecoder, "fill", lambda *given: (filled.append(len(given[1].tokens)), fill(*given)))
    trained, sampled = [], []
    for turns in (8, 16, 24):
        one = ["loop.group_size=1", "loop.advantage=raw", "sampling.max_new_tokens=20"]
        (line,) = train(f"env={{name: looks, turns: {turns}}}", *one).metrics()
        assert line["logprob_gap"] < 1e-3
        trained.append(line["tokens_computed"])
        sampled.append(sum(filled))
        filled.clear()
    assert sampled == trained  # the sampler computed no token twice
    assert trained[2] - trained[1] == pytest.approx(trained[1] - trained[0], abs=16)


def test_the_tokens_of_a_call_that_was_cut_off_are_still_trained(train):
    run = train("env={name: looks, text: true}", "sampling.max_new_tokens=14")
    assert run.metrics()[0]["cut_off"] > 0.5 and run.metrics()[0]["updates"] == 1
    assert all(episode["advantage"] is not None for episode in run.rollouts.read(1, "train"))


class Opposites(Env):
    """The first player is paid for "yes", and the second, far more, for "no"."""

    def tasks(self):
        return [Task(f"Round {i}") for i in range(5)]

    async def episode(self, task, policy, rng):
        first = await policy.chat([*task.messages, {"role": "user", "content": "A" * 9}], choices=["yes", "no"])
        second = await policy.role("second").chat([{"role": "system", "content": "?"}], choices=["up", "down"])
        policy.role("second").reward(100 * (second.text == "down"))
        return float(first.text == "yes")


def test_each_role_has_its_own_reward_and_advantages(config_of):
    sapwood.register_env("opposites")(Opposites)
    changes = ["loop.iterations=8", "loop.learning_rate=1e-2", "loop.advantage={name: grpo, scale_by_std: true}"]
    run = sapwood.train(config_of("env=opposites", "loop.group_size=8", *changes))
    episodes, first = run.rollouts.read(1, "train"), run.metrics()[0]
    for role, metric in ((None, "reward"), ("second", "reward_second")):
        own = [episode for episode in episodes if episode["role"] == role]
        assert len(own) == 16 and first[metric] == pytest.approx(fmean(episode["reward"] for episode in own))
        assert all((e["advantage"] > 0) == (e["reward"] > 0) for e in own if e["advantage"])
    last = run.evaluations()[-1]
    assert (last["episodes"], last["reward_mean"], last["reward_second"]) == (1, 1, 100)


def test_a_role_asked_of_a_role_belongs_to_the_episode():
    policy = ScriptedPolicy(lambda chat: "Hi")
    assert policy.role("a").role("b") is policy.role("b")


def test_a_surplus_game_is_masked_in_every_role():
    class Games:
        async def collect(self, policy, step, draw):
            rewards = [(0, 1), (0, 0)] if draw == 0 else [(0, 1), (0, 1)]
            return [tuple(Episode(0, Score(r), role=role) for r in pair) for pair in rewards for role in (None, "b")]

    groups = asyncio.run(collect_batch(sapwood.LoopConfig(batch_size=2, max_refills=1), Games(), None, 1))
    assert [group[0].masked for group in groups] == [False, False, True, True] * 2
