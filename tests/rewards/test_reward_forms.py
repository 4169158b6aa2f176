"""Rewards written for TRL, verl and verifiers, and what each is called with."""

import asyncio
import json
import time
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path

import numpy as np
import pytest
import torch

from sapwood import InputError, ScriptedPolicy, SingleTurnEnv, Task, Traits, get_reward, register_reward, train
from sapwood.config.choice import RewardChoice
from sapwood.config.permissions import Permissions, Url, restricted_to
from sapwood.config.sections import ScoringConfig
from sapwood.core.reward_form import reward_form
from sapwood.core.score import Score
from sapwood.rewards.pending import PendingScore, settle
from sapwood.rewards.rollout import TrainerState, conversation
from sapwood.rewards.scorer import Scorer
from sapwood.text.data.row import Row
from sapwood.text.envs.answer_check import AnswerCheck
from sapwood.text.envs.column_check import refuse_missing_columns


def named(function, inline=True):
    """Registers a reward. An inline one needs no worker, and can write to the test's own lists."""
    register_reward(name := f"form_{id(function)}")(Traits(is_inline=inline)(function))
    return name


def scores(reward, completions, row=None, **config):
    async def run():
        scorer = Scorer(RewardChoice.parse(reward), ScoringConfig(**config))
        try:
            return await scorer.score_group([(text, row or {"prompt": "?"}) for text in completions])
        finally:
            await scorer.close()

    return asyncio.run(run())


def play(reward, task, reply="4"):
    class One(SingleTurnEnv):
        def tasks(self):
            return [task]

    async def run():
        await (env := One(RewardChoice.parse(reward), 0)).start(ScoringConfig())
        return await env.episode(task, ScriptedPolicy(lambda chat: reply), None)

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("parameters", "kind"),
    [
        *((old, "positional") for old in ("a, b", "completion, answer", "completions, answer", "*args, **kwargs")),
        ("solution_str, ground_truth, method='strict'", "positional"),
        ("completion, row, prompt=None, *, answer=1, **kwargs", "positional"),
        ("completions, row, **kwargs", "positional"),
        ("completion, example, **kwargs", "positional"),
        ("completion, task, **kwargs", "positional"),
        ("text, info, **kwargs", "positional"),
        ("completion, answer, /, **kwargs", "positional"),
        ("completion, answer, **kwargs", "named"),
        ("prompt, completion, answer", "named"),
        ("completion", "named"),
        ("data_source, solution_str, ground_truth, extra_info=None", "named"),
        ("solution_str, ground_truth, data_source=None, extra_info=None", "named"),
        ("solution_str, ground_truth, **kwargs", "named"),
        ("completions, answer, **kwargs", "group"),
        ("prompts, completions, **kwargs", "group"),
        ("completion_ids, **kwargs", "group"),
        ("*, completions, solution, **kwargs", "group"),
        ("states", "group"),
        ("data_sources, solution_strs, ground_truths, extra_infos", "group"),
        *((wrong, None) for wrong in ("", "**kwargs", "text", "a, b, c", "completion, row, extra", "completions, /")),
    ],
)
def test_a_signature_decides_the_form(parameters, kind):
    function = eval(f"lambda {parameters}: 0")
    assert getattr(reward_form(function), "kind", None) == kind
    if kind is None:
        with pytest.raises(InputError, match=r"(?s)must take \(completion, row\).*TRL.*verl.*verifiers"):
            RewardChoice.parse(named(function))


def test_two_plain_parameters_get_the_row_whatever_their_names_with_a_warning(caplog):
    assert scores(named(lambda completion, answer: answer["n"]), ["a"], {"n": 3})[0].reward == 3
    assert "To have `answer` passed by name" in caplog.text


def test_trls_form_gets_text_for_a_plain_prompt_and_messages_for_a_chat():
    seen = []
    reward = named(lambda prompts, completions, ticket_id, **kwargs: seen.append(locals().copy()) or [1])
    row, question = {"prompt": "2+2?", "Ticket ID": 7, "level": "easy"}, {"role": "user", "content": "2+2?"}
    for task in (Task("2+2?", row=row), Task([question], row=row), Task("2+2?", system="Add.", row=row)):
        assert play(reward, task).reward == 1
    plain, chat, with_system = seen
    assert (plain["prompts"], plain["completions"], plain["ticket_id"]) == (["2+2?"], ["4"], [7])
    assert plain["kwargs"]["level"] == ["easy"]
    assert "prompt" not in plain["kwargs"]
    assert (chat["prompts"], chat["completions"]) == ([[question]], [[{"role": "assistant", "content": "4"}]])
    assert with_system["prompts"] == [[{"role": "system", "content": "Add."}, question]]


def test_a_column_comes_before_verifiers_plural_of_the_same_name():
    reward = named(lambda completions, answers, **kwargs: [len(answers[0])])
    assert play(reward, Task("?", "four")).reward == 4
    assert play(reward, Task("?", "four", row={"answers": ["a", "b"]})).reward == 2


def test_verls_form_reads_verls_rows_and_its_dict_is_logged():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0.0):
        right = solution_str == ground_truth
        return {"score": right + bonus, "acc": right, "pred": f"{data_source} {extra_info.get('index')}"}

    row = {"data_source": "gsm8k", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 9}, "bonus": 5}
    assert play(named(compute_score), Task("?", row=row)) == Score(1, {"acc": 1}, detail="pred: gsm8k 9")
    assert play({"name": named(compute_score), "bonus": 0.5}, Task("?", "4")).reward == 1.5
    with pytest.raises(InputError, match="takes `ground_truth`, and no row has such a column"):
        refuse_missing_columns(RewardChoice.parse(named(compute_score)), [Task("?")])


def test_a_function_that_calls_the_row_info_or_state_still_finds_its_columns():
    task = Task("?", row={"level": 2})
    assert play(named(lambda completion, info, **kwargs: info.get("level", 0)), task).reward == 2
    assert play(named(lambda completion, state, **kwargs: state.get("level", 0)), task).reward == 2


def test_verifiers_form_gets_its_arguments_and_keeps_a_parser_of_its_own():
    def reward(parser, completion, answer, prompt, info, state, task, level):
        assert (prompt[0]["content"], info, state["answer"], task, level) == ("?", {"k": 1}, "4", "sums", 2)
        return parser.parse_answer(completion) == answer

    class Own:
        def parse_answer(self, completion):
            return "never"

    task = Task([{"role": "user", "content": "?"}], "4", row={"info": '{"k": 1}', "task": "sums", "level": 2})
    assert play(named(reward), task, "<think>5?</think>4").reward == 1
    assert play(named(partial(reward, parser=Own())), task).reward == 0


def test_a_column_that_no_row_has_is_refused_before_the_model_loads(config_of, tmp_path):
    reward = named(lambda completions, answr, **kwargs: [0])
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=r"takes `answr`, and no row has such a column\. Did you mean answer\?"):
        train(config_of(f"env.reward=[exact_match, {reward}]", f"model.name={tmp_path / 'empty'}"))


@pytest.mark.parametrize(
    "result",
    [np.array([1, 2]), np.array([[1.0], [2.0]]), torch.tensor([1.0, 2.0], requires_grad=True), (np.float32(1), 2)],
)
def test_a_groups_result_may_be_an_array(result):
    assert scores(named(lambda completions: result), "ab") == [Score(1.0), Score(2.0)]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1], "one value for each of the 2 completions, not 1"),
        (np.array(1.0), "as a list or an array"),
        ({"reward": [1, 2]}, "as a list or an array"),
        (np.ones((2, 2)), "must be a number"),
    ],
)
def test_a_wrong_result_says_what_was_wanted(result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scores(named(lambda completions: result), "ab")


def test_text_in_a_result_is_kept_as_the_detail():
    result = {"reward": np.array([2]), "ok": np.True_, "guess": np.str_("7"), "tried": [1, 2]}
    assert Score.of(result) == Score(2, {"ok": 1}, detail="guess: 7\ntried: [1, 2]")
    assert Score.of({"reward": None, "why": "no answer"}).detail == "the reward was None\nwhy: no answer"


def test_a_none_drops_a_group_function_from_a_sum_but_ours_leaves_the_sum_with_none():
    first = {"name": named(lambda completions, **kwargs: [1, None, None]), "weight": 2, "label": "first"}
    second = {"name": named(lambda completions, **kwargs: np.array([10, 10, np.nan])), "label": "second"}
    both, one, neither = scores([first, second], "abc")
    assert (both.reward, one.reward, one.metrics, neither.failure) == (12, 10, {"reward_second": 10}, "unscored")
    ours = named(lambda completion, row: None if completion == "a" else 100)
    assert [score.reward for score in scores([first, ours], "abc")] == [None, 100, 100]


def test_a_worker_runs_an_async_unhashable_instance_with_the_timeout_once_for_each_episode():
    @dataclass
    class Sleeper:
        worth: float

        async def __call__(self, completions, **kwargs):
            time.sleep(sum(map(float, completions)))
            return [self.worth] * len(completions)

    reward = named(Sleeper(3), inline=False)
    assert [score.reward for score in scores(reward, ["0.02"] * 20, timeout_seconds=0.3)] == [3] * 20
    late = scores(reward, ["0", "99"], timeout_seconds=0.1)
    assert {score.detail for score in late} == {
        "the reward took over 0.2 s (scoring.timeout_seconds for each of 2 episodes)"
    }


def test_a_function_for_chats_that_is_given_text_is_told_how_to_get_messages():
    (score,) = scores(named(lambda completions: [len(x[0]["content"]) for x in completions], inline=False), ["ab"])
    assert "annotate the parameter" in score.detail

    def annotated(completions: list[list[dict]]):
        return [len(x[0]["content"]) for x in completions]

    assert scores(named(annotated), ["ab"]) == [Score(2)]


def test_a_failed_member_is_left_out_of_its_groups_call():
    scorer = Scorer(RewardChoice(name=named(lambda completions: [len(completions)] * 2)), ScoringConfig())
    pending, failed = PendingScore(scorer=scorer, episode=("a", Row())), Score(None, failure="too_long")
    settled = asyncio.run(settle([pending, failed, replace(pending, metrics={"own": 1})], TrainerState()))
    assert settled == [Score(2), failed, Score(2, {"own": 1})]


def test_a_run_calls_a_group_function_once_for_each_group_and_logs_what_it_gives(config_of, tmp_path):
    (tmp_path / "own.py").write_text("""
def share(prompts, completions, completion_ids, answer, trainer_state, log_metric, log_extra, **kwargs):
    assert len(set(prompts)) == 1 and answer == ["no"] * len(completions)
    log_metric("size", len(completions))
    log_metric("done", trainer_state.global_step)
    log_extra("ids", completion_ids)
    return [completions.count(text) / len(completions) for text in completions]
""")
    run = train(config_of(f"env.reward=[exact_match, '{tmp_path}/own.py:share']", "loop.iterations=2"))
    assert [(line["size"], line["done"]) for line in run.metrics()] == [(6, 0), (6, 1)]
    assert {(line["size"], line["done"]) for line in run.evaluations()} == {(1, 2)}
    episodes = run.rollouts.read(2, "train")
    for episode in episodes:
        (call,), group = episode["calls"], [x["calls"][0]["text"] for x in episodes if x["group"] == episode["group"]]
        assert episode["reward"] == pytest.approx((call["text"] == "no") + group.count(call["text"]) / 6)
        assert episode["detail"] == f"reward_share:\n  ids: {json.dumps(call['tokens'])}"


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        ("exact_match", ["four", 4.0, None], ["Four", "4"], ["five", ""]),
        ("exact_match", np.array(["a", "b"]), ["b"], ["ab"]),
        ("number_match", [2, "-2"], ["-2", "2.0"], ["3"]),
        ("math", ["2", "So #### 3"], [r"\boxed{3}"], [r"\boxed{2} or \boxed{3}", "4"]),
        ("token_f1", ("the cat", "a dog"), ["dog"], ["cow"]),
    ],
)
def test_any_of_a_list_of_answers_is_right(reward, answer, right, wrong):
    AnswerCheck(RewardChoice(name=reward), None)(answer)
    found = [get_reward(reward)(reply, {"answer": answer})["correct"] for reply in right + wrong]
    assert found == [1] * len(right) + [0] * len(wrong)


def test_a_list_of_answers_is_checked():
    check = AnswerCheck(RewardChoice(name="exact_match"), ["yes", "no"])
    check(["y", "yes"])
    for answer, message in ((["y"], "not one of env.choices"), ([], "no answer"), ([["yes"]], "list of those")):
        with pytest.raises(InputError, match=message):
            check(answer)
    with pytest.raises(InputError, match="is not a number"):
        AnswerCheck(RewardChoice(name="number_match"), None)([1, "one"])


def test_an_adapter_gets_the_row_though_it_shows_the_signature_of_what_it_wraps():
    def batched(completions, answer, **kwargs):
        return [text == wanted for text, wanted in zip(completions, answer, strict=True)]

    adapter = wraps(batched)(lambda completion, row: batched([completion], [row["answer"]])[0])
    decorated = wraps(batched)(lambda *args, **kwargs: batched(*args, **kwargs))
    for reward in (adapter, decorated):
        assert [score.reward for score in scores(named(reward), "ab", {"prompt": "?", "answer": "b"})] == [0, 1]


def test_a_reward_called_by_name_has_its_options_checked_and_its_paths_located(tmp_path, monkeypatch):
    def reward(completion, answer: "Unknown", *, table: Path, limit: int = 1, url: Url | None = None, **kwargs):  # noqa: F821
        return 0

    monkeypatch.chdir(tmp_path)
    given = {"name": named(reward), "table": "a.csv", "limit": "3"}
    assert RewardChoice.parse(given).options == {"table": tmp_path / "a.csv", "limit": 3}
    for option, flag in (({"table": "a.csv"}, "--allow-files"), ({"url": "http://judge.invalid"}, "--allow-host")):
        with restricted_to(Permissions([])), pytest.raises(InputError, match=flag):
            RewardChoice.parse({"name": given["name"], **option})


def test_a_judge_is_shown_the_messages_that_a_reward_put_in_the_row():
    def reward(completion, row):
        row.messages = [{"role": "user", "content": "Shorter."}]
        return [message["content"] for message in conversation(completion, row)] == ["Shorter.", "4"]

    assert play(named(reward), Task("A long question?")).reward == 1


def test_a_subclass_may_have_its_own_score_reply_and_an_answer_that_cant_be_pickled():
    class Own(SingleTurnEnv):
        def tasks(self):
            return [Task("?", answer=lambda text: True)]

        def score_reply(self, text):
            return 0

    async def run():
        env = Own(RewardChoice(name=named(lambda completion, row: len(completion), inline=False)), 0, ["a", "bb"])
        await env.start(ScoringConfig())
        try:
            return await env.best_constant_reward(env.tasks())
        finally:
            await env.close()

    assert asyncio.run(run()) == 2
