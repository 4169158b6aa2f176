"""`env.choices: auto` and `loop.balance_classes`, which both take a task's answer for its class."""

import json
from collections import Counter

import pytest
from toys import toy

import sapwood
from sapwood import EnvGroupBuilder, InputError
from sapwood.commands.export import export
from sapwood.commands.pinned_choices import pin_choices
from sapwood.commands.sweep import plan_sweep
from sapwood.config.saving import config_to_yaml
from sapwood.runs.account import Account
from sapwood.runs.saved_model import SavedModel
from sapwood.service.job_folder import JobFolder


def rows_of(answers, start="Question"):
    return [{"prompt": f"{start} {i}?", "answer": answer} for i, answer in enumerate(answers)]


def found(answers, **env):
    config = sapwood.load_config({"env": {"rows": rows_of(answers), "choices": "auto", **env}})
    config = pin_choices(config)
    EnvGroupBuilder.from_config(config)  # every answer passes the reward's own check, and the rows are still there
    return list(config.env.options["choices"])


def test_a_run_saves_the_real_list_for_all_that_comes_after(config_of, tmp_path):
    (tmp_path / "rows.csv").write_text(
        "prompt,answer\n" + "".join(f"Q{i},{'no' if i % 4 else '${a}'}\n" for i in range(12))
    )
    config = config_of("env.choices=auto", "loop.balance_classes=true", "loop.iterations=2")
    run = sapwood.train(config)
    assert run.saved_config()["env"]["choices"] == ["\\${a}", "no"]
    episodes = run.rollouts.read(2, "train")
    assert Counter(episode["task"] % 4 == 0 for episode in episodes) == {True: 6, False: 6}
    export(SavedModel.find(run.folder), tmp_path / "out", merge=False)
    assert json.loads((tmp_path / "out/sapwood.json").read_text())["prompting"]["choices"] == ["${a}", "no"]

    job = JobFolder(tmp_path, "job")
    job.write(config, ())
    assert job.prepare_command(run)[0] == "resume" and run.saved_config()["env"]["choices"] == ["\\${a}", "no"]
    assert not Account.of(sapwood.resume(run.folder, ["env.choices=auto", "loop.iterations=3"])).breaks

    (tmp_path / "config.yaml").write_text(config_to_yaml(config))
    grid = tmp_path / "config.yaml", ["seed=0,1", "loop.iterations=1"], tmp_path / "sweep"
    plan_sweep(*grid)[0].train(lambda _: None)
    assert [point.is_finished for point in plan_sweep(*grid)] == [True, False]


@pytest.mark.parametrize(
    ("answers", "choices"),
    [
        (["b", "C", "a", "b"], ["a", "b", "C"]),
        ([10, 2, "other", -1, 2], ["-1", "2", "10", "other"]),
        ([True, False], ["false", "true"]),
        ([["x", "y"], "z", ["x", ""]], ["x", "y", "z"]),
        (["billing", "Billing ", "Billing", "cafe\u0301", "café", "café"], ["Billing", "café"]),
    ],
)
def test_the_choices_are_the_distinct_answers_whatever_their_order(answers, choices):
    assert found(answers) == found(answers[::-1]) == choices


def test_spellings_are_merged_with_a_warning_and_a_test_file_may_use_another(caplog):
    assert found(["Yes", "yes", "yes", "1"], test_rows=rows_of(["YES", 1.0], "Other")) == ["1", "yes"]
    assert "'Yes' counts as 'yes'" in caplog.text


def test_one_number_in_two_spellings_gives_two_choices_and_a_warning(caplog):
    assert found(["0", "1", "10"]) == ["0", "1", "10"] and not caplog.text
    assert found(["1.0", "0", "1"]) == ["0", "1", "1.0"]
    assert "the answers '1' and '1.0', which become two choices" in caplog.text


@pytest.mark.parametrize(
    ("answers", "env", "message"),
    [
        (["a", "A"], {}, "needs two different answers, and env.rows has only 'A'"),
        (list(range(30)), {}, "30 different answers among the 30"),
        (list(range(1001)) * 2, {}, "up to 1,000 different answers"),
        (["card lost", "card  lost"], {}, "differ only in spacing"),
        (["a", "b", None], {"reward": {"name": "regex", "pattern": "a"}}, "row 3: there is no answer"),
        (["a", {"b": 1}], {}, "row 2: the answer {'b': 1} is not text"),
        (["fees", "card"], {"test_rows": rows_of(["card", "fee"])}, "test_rows, row 2: no training row .* mean fees"),
        (["x"], {"choices": list(range(77))}, r"env.choices \(0, 1, .*, 11, and 65 more\)\. Correct the row"),
        (["a", "b"], {"choices": "Auto"}, r"env.choices: give a list, such as \[yes, no\], or auto"),
    ],
)
def test_answers_that_make_no_choices_are_refused(answers, env, message):
    with pytest.raises(InputError, match=message):
        found(answers, **env)


def builder_of(answers, *overrides, **env):
    config = {
        "env": {"rows": rows_of(answers), "holdout": 0, **env},
        "loop": {"balance_classes": True, "batch_size": 4},
    }
    return EnvGroupBuilder.from_config(sapwood.load_config(config, overrides))


def order(builder, steps, draw=0):
    return [group.index for step in steps for group in builder.training_groups(step, draw)]


ANSWERS = ["a"] * 20 + ["b", "B ", "b", "b", "b"] + ["c"]


@pytest.mark.parametrize("is_warm", [False, True])
def test_classes_take_turns_and_each_has_its_own_reshuffled_epochs(is_warm):
    builder = builder_of(ANSWERS).for_warm_start(10, 1) if is_warm else builder_of(ANSWERS)
    drawn = order(builder, range(1, 31))[:120]
    labels = [ANSWERS[i].strip().lower() for i in drawn]
    rounds = {tuple(labels[i : i + 3]) for i in range(0, 120, 3)}
    assert len(rounds) == 6 and all(sorted(each) == ["a", "b", "c"] for each in rounds)
    for members in (range(20), range(20, 25)):
        own = [i for i in drawn if i in members]
        epochs = [tuple(own[i : i + len(members)]) for i in range(0, 40, len(members))]
        assert all(sorted(epoch) == list(members) for epoch in epochs) and len(set(epochs)) > 1


def test_a_balanced_batch_depends_only_on_the_seed_the_step_and_the_draw():
    builder = builder_of(ANSWERS, holdout=0.3)
    whole = order(builder, range(1, 21))
    assert whole[-8:] == order(builder_of(ANSWERS, holdout=0.3), [19, 20])
    assert set(whole) == set(builder.training)
    assert order(builder_of(ANSWERS, "seed=1", holdout=0.3), range(1, 21)) != whole != order(builder, range(1, 21), 1)


def test_without_balance_the_order_is_that_of_earlier_releases():
    assert order(builder_of(ANSWERS[:6], "loop.balance_classes=false"), [1, 2, 3]) == [
        4,
        3,
        5,
        1,
        0,
        2,
        1,
        2,
        3,
        4,
        0,
        5,
    ]


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        (["a", "b", None, " "], "2 of the 4 training tasks have no answer"),
        (["a", "A"], "every training task has the same answer"),
        ([*range(19), 0], "the 20 training tasks have 19 different answers"),
    ],
)
def test_balance_is_refused_where_answers_are_not_classes(answers, cause):
    with pytest.raises(InputError, match=cause):
        builder_of(answers, reward={"name": "regex", "pattern": "a"})


@pytest.mark.parametrize(
    ("env", "cause"),
    [(toy("Corridor"), "a simulator's"), ({"name": "task_app", "url": "http://127.0.0.1:1"}, "task app")],
)
def test_balance_is_refused_with_the_config_where_tasks_have_no_answers(env, cause):
    with pytest.raises(InputError, match=f"loop.balance_classes .* {cause}"):
        sapwood.load_config({"env": env, "loop": {"balance_classes": True}})
