import json
import os
import shutil

import numpy as np
import pytest
import templates
from resuming import outcome, stop_after

from sapwood import InputError, load_config, resume, train
from sapwood.algorithms.advantages import GroupRewards, best_of_group
from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import Turn
from sapwood.commands.check import check
from sapwood.commands.fit import fit_on_card
from sapwood.config.sections import ChatConfig
from sapwood.runs.run_folder import Run
from sapwood.text.demonstrations import Answers
from sapwood.text.envs.env import Task

WARM = ("warm_start.steps=3", "warm_start.batch_size=4")
WITH_KL = (*WARM, "loop.beta_kl=0.1", "checkpoint.every_steps=1", "checkpoint.keep_last=1", "eval.every_steps=2")


def weights(run, step):
    return (run.checkpoint_path(step) / "adapter_model.safetensors").read_bytes()


@pytest.mark.parametrize("source", ["answers", "samples"])
def test_a_warm_start_alone_teaches_the_answer(config_of, source):
    settings = ("warm_start.steps=12", "warm_start.batch_size=2", "warm_start.learning_rate=0.03", "loop.iterations=0")
    run = train(config_of(*settings, f"warm_start.source={source}", "eval.temperature=1", "eval.samples=32"))
    first, *_, last = run.evaluations()
    assert (last["global_step"], run.checkpoint_steps()[-1]) == (12, 12)
    assert first["reward_mean"] < 0.4 < 0.6 < last["reward_mean"]
    assert all(line["warm_start"] and (line["reward"] is None) == (source == "answers") for line in run.metrics())


def test_one_run_equals_a_warm_run_and_then_an_rl_run_from_it(config_of, tmp_path):
    whole = train(config_of(*WITH_KL, "loop.lr_schedule=linear"))
    warm = train(config_of(*WARM, "loop.iterations=0", f"output_dir={tmp_path}/warm"))
    later = ("loop.beta_kl=0.1", "loop.lr_schedule=linear", f"model.init_from={warm.folder}")
    rl = train(config_of(*later, f"output_dir={tmp_path}/rl"))
    assert whole.checkpoint_steps() == [3, 6]
    assert (weights(whole, 3), weights(whole, 6)) == (weights(warm, 3), weights(rl, 3))
    assert [row["global_step"] for row in whole.evaluations()] == [0, 2, 3, 4, 6]
    kls = [line["kl"] for line in whole.metrics()]
    assert kls[:4] == [None, None, None, 0]
    assert kls[-1] == rl.metrics()[-1]["kl"] != 0


@pytest.mark.parametrize("source", ["answers", pytest.param("samples", marks=pytest.mark.slow)])
def test_resuming_before_at_and_after_the_change_equals_an_unbroken_run(config_of, tmp_path, source):
    settings = (*WITH_KL, f"warm_start.source={source}")
    expected = outcome(train(config_of(*settings)))
    for step in (2, 3, 5):
        run = stop_after(config_of(*settings, f"output_dir={tmp_path}/{step}"), step)
        assert outcome(resume(run.folder)) == expected


@pytest.mark.slow
def test_a_warm_start_can_change_only_where_it_is_still_to_come(config_of):
    run = train(config_of(*WITH_KL, "loop.iterations=0"))
    resume(run.folder, ["warm_start.steps=4", "loop.iterations=1"])
    assert [line.get("warm_start") for line in run.metrics()] == [1, 1, 1, 1, None]
    for change in ("warm_start.steps=9", "warm_start.learning_rate=0.1", "warm_start=null"):
        with pytest.raises(InputError, match="already at step 5"):
            resume(run.folder, [change, "loop.iterations=9"])
    shutil.rmtree(run.checkpoint_path(4))
    with pytest.raises(InputError, match="the KL reference is the warm start's last checkpoint"):
        resume(run.folder, ["loop.iterations=2"])
    assert len(resume(run.folder, ["loop.iterations=2", "loop.beta_kl=0"]).metrics()) == 6


def test_no_held_out_task_is_imitated(config_of):
    from sapwood.text.setup import TextSetup

    config = config_of("warm_start.steps=3", "loop.iterations=0")
    builder, trained = TextSetup(config).builder, train(config).trained.until(3)
    assert [int(key) in trained for key in builder.split_hashes] == [i in builder.training for i in range(8)]


@pytest.mark.parametrize(
    ("rewards", "least", "expected"),
    [
        ([[0, 1, 1], [0, 0, 0], [1, 1, 1]], None, [[0, 3, 0], [0, 0, 0], [3, 0, 0]]),
        ([[1], [1]], None, [[1], [1]]),
        ([[-5, -1], [-5, -5]], None, [[0, 2], [0, 0]]),
        ([[0.1, 0], [0, 1]], 1, [[0, 0], [0, 2]]),
        ([[0, 0]], 0, [[2, 0]]),
    ],
)
def test_only_a_groups_best_episode_is_imitated_and_only_if_it_is_good(rewards, least, expected):
    groups = [GroupRewards(np.array(totals, float), []) for totals in rewards]
    assert [x.tolist() for x in best_of_group(groups, min_reward=least)] == expected


@pytest.mark.slow
def test_samples_that_all_fail_teach_nothing_and_the_run_says_why(config_of, caplog):
    run = train(config_of(*WARM, "warm_start.source=samples", "env.choices=null", "loop.iterations=0"))
    assert [(line["imitated"], line["updates"]) for line in run.metrics()] == [(0, 0)] * 3
    assert "no sample was good enough to imitate" in caplog.text


@pytest.mark.parametrize(
    ("answer", "choices", "reply"),
    [("YES ", ["yes", "no"], "yes"), (1.0, ["0", "1"], "1"), (["", "b", "a"], None, "b"), ("A", ["a", "A"], "A")],
)
def test_an_answer_becomes_the_reply_that_the_reward_accepts(config_of, answer, choices, reply):
    env = config_of(f"env.choices={json.dumps(choices)}").env.bind()()
    assert Answers(env, None).reply(Task("Q", answer)) == reply
    assert (
        Answers(config_of("env.choices=null").env.bind()(), "{a}={answer}").reply(Task("Q", 2, row={"a": 1})) == "1=2"
    )


@pytest.mark.parametrize("name", templates.EVERY_TEMPLATE)
@pytest.mark.parametrize("options", [{}, {"enable_thinking": True}])
def test_a_choice_is_taught_after_the_very_prompt_that_rl_samples_from(name, options):
    try:
        template = ChatTemplate(templates.tokenizer_for(name), config=ChatConfig(template_options=options))
    except InputError:
        pytest.skip("the template has no switch")
    turn = Turn([{"role": "user", "content": "Is it?"}], choices=["yes", "no"])
    prompt, (asked, tokens) = template.prepare(turn), template.answered(turn, "yes")
    assert list(asked) == list(prompt.tokens)
    assert tokens[-1] == prompt.end_token
    assert prompt.reader.completion(template.decode(tokens[:-1])).answer.strip() == "yes"


def test_answers_with_no_thinking_warn_a_model_that_thinks(caplog):
    from sapwood.chat.layout import warn_once

    turn, tokenizer = Turn([{"role": "user", "content": "2+2?"}]), templates.tokenizer_for("qwen3_5_think")
    warn_once.cache_clear()
    ChatTemplate(tokenizer).answered(turn, "<think>\nAdd.\n</think>\n\n4")
    ChatTemplate(tokenizer, config=ChatConfig(template_options={"enable_thinking": False})).answered(turn, "4")
    assert not caplog.text
    ChatTemplate(tokenizer).answered(turn, "4")
    assert "teach the model to skip it" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["loop.iterations=0"], "unless there is a warm_start"),
        (["warm_start.group_size=4"], "group_size would be ignored"),
        (["warm_start.source=samples", "warm_start.reply=x"], "reply would be ignored"),
        (["warm_start.source=teacher"], "set teacher.name or teacher.hint"),
        (["warm_start.reply='{solution}'"], "warm_start.reply needs {solution}"),
        (["warm_start.reply=maybe"], "'maybe' is not one of env.choices"),
    ],
)
def test_a_mistake_is_named_before_a_run_folder_is_made(config_of, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        train(config_of(*overrides))
    assert not Run(tmp_path / "run").exists()


def test_an_environment_with_no_answers_is_pointed_to_samples(config_of, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt\na\nb\n")
    with pytest.raises(InputError, match=r"no answer to imitate.*samples or teacher"):
        train(config_of(*WARM, "env.reward=zero"))
    with pytest.raises(InputError, match=r"Sums runs its own episodes.*samples or teacher"):
        train(load_config({"env": "sapwood.examples.tool_agent:Sums", "warm_start": {"steps": 1}}))
    with pytest.raises(InputError, match="warm_start would be ignored"):
        load_config({"env": {"name": "gymnasium", "id": "CartPole-v1"}, "warm_start": {"steps": 1}})


@pytest.mark.slow
def test_an_answer_too_long_for_the_context_is_counted_and_left_out(config_of, tmp_path):
    (tmp_path / "rows.csv").write_text(f"prompt,answer\na,no\nb,{'x' * 99}\n")
    settings = ("env.choices=null", "env.holdout=0", "model.max_seq_length=64", "loop.iterations=0")
    (line,) = train(config_of(*settings, "warm_start.steps=1", "warm_start.batch_size=2")).metrics()
    assert (line["imitated"], line["episodes_too_long"]) == (1, 1)


@pytest.mark.slow
def test_the_memory_estimate_counts_an_answer_longer_than_any_sample(config_of, tmp_path):
    (tmp_path / "rows.csv").write_text(f"prompt,answer\na,{'x' * 99}\n")
    replies = (fit_on_card(config_of("env.choices=null", *warm), 24).job.reply for warm in ((), WARM))
    assert list(replies) == [6, pytest.approx(100, abs=1)]


def test_check_counts_the_warm_start_in_its_estimate(config_of, tmp_path):
    result = check(config_of("warm_start.steps=100000"), 2)
    assert result.run_seconds > 100_000 * result.warm_step_seconds > 0
    assert not os.path.exists(tmp_path / "run")
