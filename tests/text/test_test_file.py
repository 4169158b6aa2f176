"""`env.test_path`: a separate file in place of the held-out split."""

import base64
import json
import shutil
from pathlib import Path

import PIL.Image
import pytest
import tiny

import sapwood
from sapwood import EnvGroupBuilder, InputError, Task
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.commands.check import check
from sapwood.commands.preview import task_lines
from sapwood.config.permissions import Permissions
from sapwood.net.server import ApiError
from sapwood.runs.account import Account
from sapwood.runs.conditions import Conditions
from sapwood.runs.held_out import inline_rewards
from sapwood.sdk.clients import _submission
from sapwood.service.submission import Submission, accept

TRAIN = [{"prompt": f"Question {i}?", "answer": "no"} for i in range(8)]
TEST = [{"prompt": f"Café {i}?", "answer": "yes"} for i in range(3)]
SIDES = [row["prompt"] for row in TRAIN], [row["prompt"] for row in TEST]


def write(path, rows, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [",".join(rows[0]), *(",".join(x.values()) for x in rows)] if path.suffix == ".csv" else None
    path.write_text("\n".join(lines or (json.dumps(x, ensure_ascii=False) for x in rows)) + "\n", encoding)
    return str(path)


def build(**env):
    return EnvGroupBuilder.from_config(sapwood.load_config({"env": {"name": "dataset", **env}}))


def sides(builder):
    return tuple(
        [builder.tasks[i].messages[-1]["content"] for i in sorted(x)] for x in (builder.training, builder.held_out)
    )


@pytest.fixture
def train(tmp_path):
    return write(tmp_path / "train.csv", TRAIN)


def test_a_run_trains_on_every_row_scores_the_test_file_and_follows_a_move(config_of, tmp_path, caplog):
    project = tmp_path / "project"
    path, test = write(project / "train.csv", TRAIN), write(project / "test.jsonl", [*TEST, TRAIN[5], TRAIN[2]])
    own = {"env.path": path, "env.test_path": test, "output_dir": str(project / "run"), "loop.batch_size": 4}
    run = sapwood.train(config_of(own, "loop.iterations=2"))
    assert {episode["task"] for step in (1, 2) for episode in run.rollouts.read(step, "train")} == set(range(8))
    assert set(inline_rewards(run, 2).rewards) == {8, 9, 10}
    note = (
        "2 of the 5 rows of test.jsonl (such as line 4) have the same prompt as a training row, and are left out of "
        "the scores."
    )
    assert note in caplog.messages and note in Account.of(run).notes

    shutil.move(project, moved := tmp_path / "moved")
    account = Account.of(sapwood.resume(moved / "run", ["loop.iterations=3"]))
    assert not account.breaks and account.latest["episodes"] == 3 and note in account.notes
    write(moved / "test.jsonl", TEST[:2])
    with pytest.raises(InputError, match=r"or env\.test_path have changed"):
        sapwood.resume(moved / "run", ["loop.iterations=4"])


@pytest.mark.parametrize("own", [{}, {"name": "agent", "function": "json:dumps"}])
def test_the_test_file_may_have_another_format_and_encoding(tmp_path, own):
    path = write(tmp_path / "train.csv", TRAIN, "cp1252")
    for test in (write(tmp_path / "a.jsonl", TEST), write(tmp_path / "b.csv", TEST, "cp1252")):
        assert sides(build(path=path, encoding="cp1252", test_path=test, **own)) == SIDES
    with pytest.raises(InputError, match=r"b\.csv.*set env\.test_encoding"):
        build(path=path, test_path=test, **own)
    assert sides(build(path=path, test_path=test, test_encoding="cp1252", **own)) == SIDES


def test_supervised_rows_lose_arrows_padding_only_in_the_file_that_has_it(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def chat(prompt, arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "tool_calls": [call]}]}

    pq.write_table(pa.Table.from_pylist([chat("b", {"x": 1}), chat("c", {"y": 2})]), tmp_path / "test.parquet")
    path = write(tmp_path / "train.jsonl", [chat("a", {"x": None})])
    builder = build(name="supervised", path=path, test_path=str(tmp_path / "test.parquet"))
    assert sides(builder) == (["a"], ["b", "c"])
    given = [task.row["reply"]["tool_calls"][0]["function"]["arguments"] for task in builder.tasks]
    assert [json.loads(x) if isinstance(x, str) else x for x in given] == [{"x": None}, {"x": 1}, {"y": 2}]


def test_a_source_with_splits_gives_its_test_split_or_the_one_that_is_named(tmp_path, monkeypatch):
    datasets, openpyxl = pytest.importorskip("datasets"), pytest.importorskip("openpyxl")
    splits, book = {"train": TRAIN, "test": TEST, "dev": TEST[:1]}, openpyxl.Workbook()
    for name, rows in splits.items():
        write(tmp_path / f"shards/{name}.csv", rows)
        sheet = book.create_sheet(name)
        for cells in (rows[0], *(row.values() for row in rows)):
            sheet.append(list(cells))
    book.save(tmp_path / "all.xlsx")
    (tmp_path / "all.json").write_text(json.dumps(splits))
    whole = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    monkeypatch.setattr(datasets, "load_dataset", lambda _, split: whole[split])
    for path in (*(str(tmp_path / name) for name in ("shards", "all.xlsx", "all.json")), "hf://a/b"):
        assert sides(build(path=path, test_path=path)) == SIDES
        assert sides(build(path=path, test_split="dev")) == (SIDES[0], ["Café 0?"])
    assert sides(build(rows=whole, test_split="test")) == sides(build(rows=whole, test_rows=whole)) == SIDES
    assert sides(build(rows=TRAIN, test_path=str(tmp_path / "shards/de*.csv")))[1] == ["Café 0?"]


def test_rows_from_python_are_kept_with_the_run(config_of, tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(TEST)
    run = sapwood.train(
        config_of({"env.rows": TRAIN, "env.test_rows": frame, "env.choices": None}, "loop.iterations=1")
    )
    env = run.saved_config()["env"]
    assert Path(env["test_path"]).parent == run.folder
    assert sides(build(path=env["path"], test_path=env["test_path"])) == SIDES


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"test_path": "test.csv", "holdout": 0.1}, r"env\.holdout would be ignored, because env\.test_path"),
        ({"test_path": "test.csv", "test_split": "dev"}, r"env\.test_split would be ignored, because env\.test_path"),
        ({"test_path": "none.csv"}, r"can't read .*none\.csv"),
        ({"test_path": "blank.csv"}, r"blank\.csv, line 2: there is no answer"),
        ({"test_path": "other.csv"}, r"other\.csv has no column prompt .* same columns as the training rows"),
        ({"test_encoding": "cp1252"}, r"there is no env\.test_path"),
        ({"test_path": "test.csv", "test_image_folder": "."}, r"env\.test_image_folder would be ignored"),
        ({"test_rows": [{"prompt": "a"}]}, r"env\.test_rows, row 1: there is no answer"),
        ({"test_rows": []}, r"env\.test_rows is empty"),
        ({"test_rows": TEST, "test_path": "test.csv"}, r"env\.test_rows and env\.test_path both"),
    ],
)
def test_a_fault_names_the_test_file_or_its_key(train, tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "test.csv", TEST)
    write(tmp_path / "blank.csv", [{"prompt": "a", "answer": ""}])
    write(tmp_path / "other.csv", [{"text": "a", "answer": "no"}])
    with pytest.raises(InputError, match=message):
        build(path=train, **keys)


def test_a_subclass_that_would_train_on_the_test_file_is_refused(train):
    class Rewriting(sapwood.get_env_cls("dataset")):
        def tasks(self):
            return [Task(task.prompt.upper(), task.answer) for task in super().tasks()]

    with pytest.raises(InputError, match="must keep `held_out`"):
        EnvGroupBuilder(Rewriting(path=train, test_path=train), batch_size=1, group_size=1)


def test_the_user_is_told_of_every_row_that_is_repeated_or_not_scored(train, tmp_path):
    builder = build(path=train, test_path=write(tmp_path / "test.csv", [TEST[0], TRAIN[0], *TEST[1:]]))
    assert builder.notes_on_test_file(2) == [
        "1 of the 4 rows of test.csv (line 3) has the same prompt as a training row, and is left out of the scores.",
        "Only 2 rows of test.csv are scored. Set eval.max_tasks=3 to score them all.",
    ]
    assert len(builder.notes_on_test_file(3)) == 1
    lines = list(task_lines(builder, False))
    assert [line["held_out"] for line in lines] == [False] * 8 + [True] * 4
    assert [i for i, line in enumerate(lines) if line.get("also_in_training")] == [9]

    same = build(path=train, test_path=train)
    assert len(same.held_out) == 8 and same.notes_on_test_file(8)[0].startswith("Every row of train.csv is also")


def test_a_copy_in_another_case_or_spacing_is_reported_and_still_scored(train, tmp_path):
    copies = [{"prompt": prompt, "answer": "no"} for prompt in ("QUESTION 1?", "Question 2?", "Question \t 3?")]
    builder = build(path=train, test_path=write(tmp_path / "test.jsonl", [TEST[0], *copies]))
    assert sorted(builder.held_out) == [8, 9, 11]
    assert builder.notes_on_test_file(9)[1].startswith(
        "2 of the 4 rows of test.jsonl (such as line 2) have the same prompt as a training row apart from case or"
    )
    assert [i for i, line in enumerate(task_lines(builder, False)) if line.get("similar_to_training")] == [9, 11]


def test_check_reports_the_test_file_as_the_run_would(config_of, train, tmp_path, caplog):
    rows = [TRAIN[0], *({"prompt": f"Q{i}", "answer": "no"} for i in range(70))]  # check itself scores only 64
    check(config_of({"env.path": train, "env.test_path": write(tmp_path / "test.csv", rows)}, "eval.max_tasks=66"), 1)
    assert "1 of the 71 rows of test.csv (line 2) has the same prompt" in caplog.text
    assert "Only 66 rows of test.csv are scored" in caplog.text


def test_scores_on_one_test_file_compare_whatever_it_is_called(config_of, tmp_path):
    configs = [
        config_of({"env.test_path": write(tmp_path / "a.csv", TEST)}),
        config_of(
            {"env.test_path": write(tmp_path / "b.csv", TEST, "cp1252"), "env.test_encoding": "cp1252"}, "env.holdout=0"
        ),
    ]
    first, second = (Conditions.of(x, EnvGroupBuilder.from_config(x).fingerprint()) for x in configs)
    assert first.differences(second) == []


def test_each_files_images_are_beside_it_on_a_cluster_too(config_of, tmp_path):
    for name, numbers in (("train", (0, 1)), ("test", (2, 1))):
        write(tmp_path / name / "rows.csv", [{"photo": f"{i}.png", "answer": "no"} for i in range(2)])
        for i, number in enumerate(numbers):
            PIL.Image.fromarray(tiny.picture(number)).save(tmp_path / name / f"{i}.png")
    paths = {"env.path": str(tmp_path / "train/rows.csv"), "env.test_path": str(tmp_path / "test/rows.csv")}
    config = config_of(paths, "env.image=photo", "env.prompt=Bright?", "cluster.address=local")
    builder = EnvGroupBuilder.from_config(config)
    assert (builder.held_out, builder.repeated) == ([2], [3])
    assert builder.tasks[2].messages[0]["images"] == [sapwood.Image(tmp_path / "test/0.png")]

    sent, root = WorkerConfig.of(config, None), tmp_path / "worker"
    for file in sent.files:
        (copy := root / file.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    assert Path(sent.config(root).env.options["test_path"]).is_relative_to(root)
    assert EnvGroupBuilder.from_config(sent.config(root)).fingerprint() == builder.fingerprint()


def test_a_job_uploads_its_test_file_and_may_name_no_other(train, tmp_path):
    env = {"name": "dataset", "path": train, "test_path": write(tmp_path / "mine.jsonl", TEST)}
    body, allowed = _submission({"env": env}, [], False), Permissions(["model"])
    config = accept(Submission(**body), tmp_path / "job", allowed, 1000)
    assert config.env.options["test_path"] == str(tmp_path / "job/test_data.jsonl")
    assert sides(EnvGroupBuilder.from_config(config)) == SIDES
    with pytest.raises(InputError, match="--allow-files"):
        accept(Submission(**body | {"test_data": None}), tmp_path / "job", allowed, 1000)
    with pytest.raises(ApiError, match="together"):
        accept(Submission(**body), tmp_path / "job", allowed, Path(train).stat().st_size + 1)
    broken = {"name": "mine.jsonl", "base64": base64.b64encode(b'{"prompt": "a"}').decode()}
    with pytest.raises(InputError, match=r"^mine\.jsonl, line 1: there is no answer"):
        accept(Submission(**body | {"test_data": broken}), tmp_path / "job", allowed, 1000)
