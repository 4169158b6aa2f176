"""Results by class, tasks that never succeed, and how a run with a warm start or a teacher is read."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from evaluations import evaluation, rescored
from rich.cells import cell_len

import sapwood
from sapwood.cli.run_summary import print_account, print_breakdown
from sapwood.cli.terminal import out
from sapwood.runs.account import Account
from sapwood.runs.classes import NO_CHOICE
from sapwood.runs.diagnosis import History, diagnose
from sapwood.runs.metrics import RewardsByTask
from sapwood.runs.run_folder import Run
from sapwood.runs.unsolved import Unsolved

STORED = Path(__file__).parents[1] / "promises/format_1"
PETS = ("cat", "dog", "eel")


@pytest.fixture
def early_run(tmp_path):
    """Of the first release: two steps, and a rollout log with no answers."""
    return Run(shutil.copytree(next(STORED.glob("service/jobs/*/run")), tmp_path / "early"), 200)


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setattr(out, "_width", 80)
    return lambda: capsys.readouterr().out


def squeezed(text):
    return " ".join(text.split())


def confusion(*arguments, **options):
    return RewardsByTask.of(evaluation(*arguments, **options)).confusion


def test_recall_and_precision_are_as_worked_by_hand_with_two_samples_a_task():
    found = confusion(PETS, ("cat", "cat", "dog"), ("cat", "dog", "dog"), ("dog", "dog", "dog"), ("dog", "eel", "dog"))
    assert [(x.name, x.tasks, x.recall, x.precision, x.mistaken_for) for x in found.results] == [
        ("cat", 2, 1 / 4, 1.0, ("dog", 3)),
        ("dog", 2, 3 / 4, 3 / 6, ("eel", 1)),
        ("eel", 0, None, 0.0, None),
    ]


@pytest.mark.parametrize(
    ("choices", "answer", "reply", "cell"),
    [
        (PETS, " CAT ", "cat", ("cat", "cat")),
        (("1", "2"), 2.0, "1", ("2", "1")),
        (("1000", "2"), "$1,000", "1000", ("1000", "1000")),
        (("1.1", "1.10"), "1.10", "1.1", ("1.10", "1.1")),
        (("True", "False"), False, "False", ("False", "False")),
        (PETS, ["dog", "eel"], "eel", ("dog", "dog")),
        (PETS, "cat", "Is it a cat?\n</think>\n\ndog", ("cat", "dog")),
        (PETS, "cat", "<think>It could be a cat", ("cat", NO_CHOICE)),
        (("\n\ncat", "\n\ndog"), "dog", "\n\ncat", ("dog", "cat")),
    ],
)
def test_an_answer_and_a_reply_are_matched_to_choices_as_the_rewards_do(choices, answer, reply, cell):
    assert confusion(choices, (answer, reply)).counts == {cell: 1}


def test_there_are_no_classes_unless_tasks_share_choices_that_most_answers_are_among():
    assert confusion(None, ("cat", "cat")) is None
    assert confusion(PETS, (0, "cat"), (b"\xff", "cat"), ("cat", "cat")) is None
    assert confusion(PETS, (None, "cat"), ("cat", "dog"), ("cat", "cat")).left_out == 1
    own_choices = evaluation(PETS, ("cat", "cat")) + evaluation(("cat", "ant"), ("cat", "cat"))
    assert RewardsByTask.of(own_choices).confusion is None


@pytest.mark.parametrize("count", [2, 10, 77])
@pytest.mark.parametrize("stem", ["[b]balance_not_updated_after_cheque_or_cash_deposit\x1b_", "残高が更新されない" * 3])
def test_the_tables_fit_80_columns_and_tell_long_names_apart(printed, count, stem):
    names = [f"{stem}{n:02}" for n in range(count)]
    tasks = [(name, name) for name in names[:-1]] + [(names[-1], names[0])] * 3
    print_breakdown(evaluation(names, *tasks), evaluation(names, *((name, names[-1]) for name, _ in tasks)))
    text = printed()
    assert max(map(cell_len, text.splitlines())) <= 80 and "\x1b" not in text and stem[:3] in text
    assert re.search(rf"precision \S+{count - 1:02} 3 1.00 → 0.00 \S+ → none ↳ \S+00 \(3\)", squeezed(text))
    assert ("Confusion matrix" in text, "The commonest mistakes, of 3" in text) == (count < 77, count == 77)


def test_a_run_with_a_warm_start_is_told_in_two_parts_and_outlasts_its_rollout_log(config_of, tmp_path, printed):
    answers = ["YES", "yes", "No"]
    (tmp_path / "rows.csv").write_text("prompt,answer\n" + "".join(f"Q{i}?,{answers[i % 3]}\n" for i in range(24)))
    config = config_of("env.holdout=0.5", "loop.iterations=2", "warm_start={steps: 3, learning_rate: 0.03}")
    run = sapwood.train(config)
    logs = {step: run.rollouts.read(step, "eval") for step in (0, 3, 5)}
    shutil.rmtree(run.folder / "rollouts")
    print_account(run, account := Account.of(run))
    text, means = squeezed(printed()), {step: sum(e["reward"] for e in log) / 12 for step, log in logs.items()}
    assert (account.step, account.steps, account.rl_gain.mean) == (5, 5, pytest.approx(means[5] - means[3]))
    assert f"warm start alone (step 3) {means[3]:.3f}" in text and "gain from RL" in text

    said = [(e["answer"].lower(), e["calls"][0]["text"]) for e in logs[5]]
    assert account.confusions[0].counts == {pair: said.count(pair) for pair in said}
    never = [e for *earlier, e in zip(*logs.values(), strict=True) if not any(x["reward"] for x in (*earlier, e))]
    assert f"{len(never)} of 12 held-out tasks never succeeded, in 3 evaluations" in text
    assert f"Prompt Q{never[0]['task']}? answer {never[0]['answer']} reply at step 5 " in text


def test_an_early_run_shows_what_its_rollout_log_still_has(early_run, printed):
    print_account(early_run)
    assert "Class" not in printed() and Account.of(early_run).confusions is None

    rescored(early_run, {step: evaluation(("y", "n"), ("y", "y"), ("n", "y")) for step in (0, 1, 2)})
    early_run.task_texts_path.unlink()
    for path in (early_run.folder / "eval/tasks").iterdir():  # as the release before this one wrote them
        stored = json.loads(path.read_text())
        path.write_text(json.dumps({key: stored[key] for key in ("format_version", "rewards", "episodes")}))
    early_run.rollouts.path(0, "eval").unlink()
    after, before = (account := Account.of(early_run)).confusions
    assert (after.counts, before) == ({("y", "y"): 1, ("n", "y"): 1}, None)
    assert Unsolved.of(early_run, account).tasks[1].prompt == "Question 1?"

    shutil.rmtree(early_run.folder / "rollouts")
    print_account(early_run)
    assert "1 of 2 held-out tasks never got a reward above 0, in 3 evaluations. Its number is 1." in squeezed(printed())


@pytest.mark.parametrize(
    ("rewards", "bounds", "headline"),
    [
        ([[0, 0, 1], [0, 1, 0]], None, "1 of 3 held-out tasks never got a reward above 0"),
        ([[0, 0.9, 0.2], [0, 0.8, 0]], (0, 1), "1 of 3 held-out tasks never got a reward above 0"),
        ([[-1, -1, None], [-1, 1, None]], None, "1 of 2 held-out tasks never got a reward above -1"),
        ([[0, 0], [0, 0]], (0, 1), "2 of 2 held-out tasks never got a reward above 0"),
        ([[0, -5], [0, -5]], None, None),  # a cost, of which 0 is the best
        ([[0, 0], [0, 0]], None, None),
        ([[-2.3, 0.7], [-2.3, 1.9]], None, None),
    ],
)
def test_with_only_a_reward_a_failure_is_its_floor_if_that_is_known(early_run, rewards, bounds, headline):
    rescored(early_run, {2 * n: evaluation(None, *[(None, "x")] * len(x), rewards=x) for n, x in enumerate(rewards)})
    account = Account.of(early_run)
    account = replace(account, provenance=replace(account.provenance, bounds=bounds))
    account.history.lines.clear()
    found = Unsolved.of(early_run, account)
    assert (found and found.headline) == (headline and f"{headline}, in 2 evaluations.")


def test_with_a_custom_reward_a_success_is_the_right_choice_in_any_sample(early_run):
    tasks = [("cat", "dog", "cat"), ("cat", "dog", "eel"), ("dog", "dog", "dog")]
    rescored(early_run, {2: evaluation(PETS, *tasks, rewards=[-5, -1, 0])})
    assert list(Unsolved.of(early_run, Account.of(early_run)).tasks) == [1]


def test_an_excerpt_has_no_template_thinking_or_secret_and_none_is_kept_without_a_log(early_run, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "hush-hush-1234")
    prompt = "Sort the customer's message into one of these. " * 20 + "Card{}" + "\nBe brief." * 20
    groups = evaluation(None, ("a hush-hush-1234", "Hmm. " * 3000 + "</think>b"), ("b", "b"), prompt=prompt)
    text = Unsolved.of(early_run, Account.of(rescored(early_run, {2: groups}))).tasks[0]
    assert (text.prompt, text.answer, text.reply) == ("…Card0…", "a ${oc.env:SOME_API_KEY}", "b")
    assert "hush" not in early_run.task_texts_path.read_text()
    early_run.task_texts_path.unlink()
    assert not rescored(Run(early_run.folder, 0), {2: groups}).task_texts_path.exists()


def history(lines, scored=None, **sections):
    loop = {"iterations": 10, "batch_size": 8, "group_size": 4, "advantage": {"name": "grpo"}, "kl_target": None}
    rows = [{"global_step": step, "reward_low": None} for step in scored or ()]
    config = sections | {"loop": loop | sections.get("loop", {})}
    return History(config, lines, rows, scored_at=lambda step: RewardsByTask.of(scored[step]))


def findings(*arguments, **sections):
    return {finding.rule: str(finding) for finding in diagnose(history(*arguments, **sections))}


FLAT = {"reward": 0.0, "groups": 8, "groups_constant": 8, "updates": 0}
FINE = {"reward": 0.5, "groups": 8, "groups_constant": 2, "updates": 1}
IMITATED = {"reward": None, "updates": 1, "warm_start": 1}
WARM = {"steps": 6, "source": "answers"}


def test_a_class_is_stuck_if_it_is_next_to_never_the_reply_for_two_evaluations_or_at_the_end():
    def scored(hits, eels=10):
        return evaluation(PETS, *[("cat", "cat")] * 40, *[("eel", "eel")] * hits, *[("eel", "cat")] * (eels - hits))

    found = findings([FINE] * 8, {0: scored(0), 4: scored(0), 8: scored(1)})["stuck_class"]
    assert '"eel" is the answer to 10 of 50 held-out tasks, and almost never' in found
    assert "loop.balance_classes=true" in found and "warm_start.steps=200" in found
    assert not findings([FINE] * 8, {0: scored(0), 8: scored(0)})
    assert not findings([FINE] * 8, {4: scored(0), 8: scored(2)})
    assert not findings([FINE] * 10, {10: scored(0, eels=4)})
    assert findings([FINE] * 10, {5: scored(9), 10: scored(0)})

    only_warm = {"warm_start": WARM, "loop": {"iterations": 0, "balance_classes": True}}
    assert not findings([IMITATED] * 4, {2: scored(0), 4: scored(0)}, **only_warm)
    assert findings([IMITATED] * 6, {6: scored(0)}, **only_warm)["stuck_class"].endswith(". Raise warm_start.steps.")


def test_the_advice_for_no_signal_names_a_warm_start_only_where_one_could_be_added():
    assert re.search("warm_start.steps=200.*warm_start.source=samples", findings([FLAT] * 5)["no_signal"])
    assert "warm" not in findings([FLAT] * 5, control={})["no_signal"]
    found = findings([IMITATED] * 6 + [FLAT] * 5, warm_start=WARM)["no_signal"]
    assert "steps 7 to 11" in found and "loop.iterations=0" in found and "=200" not in found
    assert "nothing to imitate" in findings([FLAT] * 11, warm_start=WARM | {"source": "samples"})["no_signal"]


def test_rules_judge_only_rl_steps_and_a_teacher_is_a_signal():
    warm = [FLAT | {"top_reply": 1, "entropy": 3.0, "cut_off": 1}] * 6
    for steps in range(7):
        assert not findings(warm + [FINE | {"entropy": 0.01}] * steps, warm_start=WARM)
    taught = [FLAT | {"updates": 1}] * 5
    assert not findings(taught, teacher={"kl_coef": 1.0}) and findings(taught, teacher={"kl_coef": 0.0})
    assert "No update was made" in findings([FLAT] * 5, teacher={"kl_coef": 1.0})["no_signal"]


def test_the_summary_gives_the_kl_to_a_teacher_and_counts_idle_steps_by_phase(config_of, printed):
    warm = "warm_start={steps: 1, source: samples, batch_size: 2, min_reward: 2}"
    run = sapwood.train(config_of(warm, "teacher={hint: 'It is {answer}.'}", "loop.iterations=1"))
    print_account(run)
    text, (first, *_, last) = squeezed(printed()), run.evaluations()
    assert f"KL to the teacher (an episode) {first['teacher_kl']:z.3f} {last['teacher_kl']:z.3f}" in text
    assert "1 of 1 warm-start steps had nothing to imitate" in text and "no learning signal" not in text
