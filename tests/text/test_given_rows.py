"""`env.rows` gives the tasks that the same rows give from a file."""

import json
import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tiny

import sapwood
from sapwood import EnvGroupBuilder, InputError, load_config

ROWS = [{"prompt": f"Question {i}?", "answer": "no"} for i in range(8)]


def builder(**env):
    return EnvGroupBuilder.from_config(load_config({"env": env}))


def assert_same_tasks(rows, path, **env):
    given, read = builder(rows=rows, **env), builder(path=path, **{"name": "dataset"} | env)
    assert list(given.tasks) == list(read.tasks)
    assert (given.held_out, given.fingerprint()) == (read.held_out, read.fingerprint())
    return list(given.tasks)


@pytest.mark.parametrize("kind", [list, tuple, pd.DataFrame, datasets.Dataset.from_list])
def test_each_kind_of_table_gives_the_tasks_and_split_of_a_csv(kind, tmp_path):
    pd.DataFrame(ROWS).to_csv(tmp_path / "rows.csv", index=False)
    assert len(assert_same_tasks(kind(ROWS), tmp_path / "rows.csv")) == 8


def test_a_data_frames_values_are_those_of_its_parquet_file(tmp_path):
    frame = pd.DataFrame(
        {
            "narrow": np.array([0.1, np.nan], "float32"),
            "masked": pd.array([0.3, None], "Float32"),
            "count": pd.array([1, None], "Int64"),
            "flag": pd.array([True, None], "boolean"),
            "text": ["é", None],
            "kind": pd.Categorical(["a", None]),
            "when": pd.to_datetime(["2031-05-06 07:08:00", None]),
            "took": pd.to_timedelta(["25:00:10", None]),
            "price": [Decimal("19.90"), None],
            "sizes": [np.array([1, 2]), np.array([3])],
        },
        index=pd.Index([7, 9], name="id"),
    )
    frame.to_parquet(tmp_path / "rows.parquet")
    prompt = "|".join(f"{{{name}}}" for name in ["id", *frame])
    tasks = assert_same_tasks(frame, tmp_path / "rows.parquet", prompt=prompt, answer="{id}")
    assert [x.prompt for x in tasks] == [
        "7|0.1|0.3|1|true|é|a|2031-05-06 07:08:00|25:00:10|19.90|[1, 2]",
        "9||||||||||[3]",
    ]


def test_an_unnamed_index_is_no_column_and_a_kept_one_is_not_doubled():
    frame = pd.DataFrame(ROWS).sample(frac=1, random_state=0)
    for rows in (frame, frame.set_index("prompt"), frame.set_index("prompt", drop=False)):
        assert [dict(task.row) for task in builder(rows=rows).tasks] == [ROWS[i] for i in frame.index]


def test_a_rewards_row_has_a_lists_values_with_their_types():
    kept = {
        "when": datetime(2031, 5, 6, 7, 8, tzinfo=UTC),
        "nested": {"day": date(2031, 5, 6), "at": [time(7, 8)], 3: b"\xff"},
        "took": timedelta(days=-1, microseconds=1),
        "huge": 10**30,
        "$sapwood": {"$sapwood": ["date", "no date"]},
        "lines": "a\r\nb\u2028c \ud83d",
    }
    given = {"n": np.int64(3), "x": np.float32(0.1), "pair": (1, float("nan")), "none": pd.NA, 5: np.str_("five")}
    changed = {"n": 3, "x": 0.1, "pair": [1, None], "none": None, "5": "five"}
    assert builder(rows=[ROWS[0] | kept | given], holdout=0).tasks[0].row == ROWS[0] | kept | changed


def test_a_data_set_gives_the_rows_that_it_shows(tmp_path):
    features = {"prompt": datasets.Value("string"), "x": datasets.Value("float32")}
    features["answer"] = datasets.ClassLabel(names=["no", "yes"])
    rows = [{"prompt": f"Q{i}", "x": i / 10, "answer": i % 2} for i in range(8)]
    table = datasets.Dataset.from_list(rows, datasets.Features(features)).select([5, 1, 2])
    table.to_parquet(tmp_path / "rows.parquet")
    tasks = assert_same_tasks(table.with_format("numpy"), tmp_path / "rows.parquet")
    assert [task.row for task in tasks] == [rows[5], rows[1], rows[2]]
    assert list(builder(rows=table.with_format(columns=["prompt", "answer"])).tasks[0].row) == ["prompt", "answer"]
    shouted = table.with_transform(lambda batch: {"prompt": [x + "!" for x in batch["prompt"]], "answer": batch["x"]})
    assert builder(rows=shouted).tasks[0].prompt == "Q5!"


def test_env_split_picks_from_a_dataset_dict():
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS[:3]))
    assert (len(builder(rows=splits).tasks), len(builder(rows=splits, split="test").tasks)) == (8, 3)
    with pytest.raises(InputError, match=r"no split dev. Set env.split to one of train, test"):
        builder(rows=splits, split="dev")


@pytest.mark.parametrize("kind", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_chats_with_calls_are_learnt_as_from_json_lines(kind, tmp_path):
    def chat(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return [{"role": "user", "content": str(arguments)}, {"role": "assistant", "content": "", "tool_calls": [call]}]

    rows = [{"messages": chat({"a": 1})}, {"messages": chat({"b": "x"})}]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    given, read = builder(name="supervised", rows=kind(rows)), builder(name="supervised", path=path)
    assert [task.row for task in given.tasks] == [task.row for task in read.tasks]
    assert given.tasks[1].row["reply"]["tool_calls"][0]["function"]["arguments"] == {"b": "x"}


def test_images_are_pillows_arrays_a_data_sets_or_paths_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PIL.Image.fromarray(pixels := tiny.picture(0)).save("0.png")
    in_files = datasets.Dataset.from_list([ROWS[0] | {"photo": str(tmp_path / "0.png")}])
    cells = (pixels, PIL.Image.fromarray(pixels), sapwood.Image("0.png"), "0.png", Path("0.png"), [pixels])
    for rows in (*([ROWS[0] | {"photo": cell}] for cell in cells), in_files.cast_column("photo", datasets.Image())):
        (image,) = builder(rows=rows, image="photo").tasks[0].messages[0]["images"]
        assert np.array_equal(image.pixels(), pixels)


def test_rows_are_not_settings():
    rows = [{"prompt": f"${{oc.env:HOME}} {i} {'x' * 200}", "answer": "???"} for i in range(10_000)]
    tasks = builder(rows=rows).tasks
    assert (len(tasks), tasks[-1].prompt, tasks[-1].answer) == (10_000, rows[-1]["prompt"], "???")


def test_the_rows_file_lasts_as_long_as_the_config():
    config = load_config({"env": {"rows": ROWS}}).model_copy(update={"seed": 1})
    assert (path := Path(config.env.options["path"])).exists()
    del config
    assert not path.parent.exists()


def test_rows_replace_the_path_of_a_file_that_is_extended_or_overridden(tmp_path):
    (file := tmp_path / "base.yaml").write_text("env: {name: dataset, path: gone.csv, prompt: 'Say: {prompt}'}")
    for config in (load_config({"extends": file, "env": {"rows": ROWS}}), load_config(file, {"env.rows": ROWS})):
        assert EnvGroupBuilder.from_config(config).tasks[0].prompt == "Say: Question 0?"


def test_an_environments_own_rows_option_is_still_its_own():
    class Grid(sapwood.Env):
        def __init__(self, rows: list[int], path: str = ""):
            pass

        tasks = episode = None

    config = load_config({"seed": 4, "env": {"name": Grid, "rows": [1, "${seed}"], "path": "a"}})
    assert config.env.options == {"rows": [1, 4], "path": "a"}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"rows": []}, "env.rows is empty"),
        ({"rows": pd.DataFrame()}, "env.rows is empty"),
        ({"rows": ["Why?"]}, "env.rows, row 1: a row must be a dict"),
        ({"rows": [*ROWS, {"prompt": ""}]}, "env.rows, row 9: the prompt is empty"),
        ({"rows": [{"prompt": "a", "ok": {1}}]}, "env.rows, row 1, column ok: a set can't be kept"),
        ({"rows": "rows.csv"}, "A file goes in env.path"),
        ({"rows": {"prompt": ["a"]}}, "pandas.DataFrame(columns)"),
        ({"rows": iter(ROWS)}, "Give list(rows)"),
        ({"rows": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}, "rows.take("),
        ({"rows": pd.DataFrame([[1, 2]], columns=["a", "a"])}, "the column 'a' twice"),
        ({"rows": pd.DataFrame({"a": [1]}, pd.Index([2], name="a"))}, "an index and a column that differ"),
        ({"rows": ROWS, "path": "rows.csv"}, "Keep one"),
        ({"rows": ROWS, "split": "test"}, "env.split would be ignored"),
        ({"rows": ROWS, "encoding": "cp1252"}, "env.encoding would be ignored"),
        ({"rows": ROWS, "name": "arithmetic"}, "arithmetic has no path option"),
        ({"rows": ROWS, "name": "datset"}, "Did you mean dataset"),
    ],
)
def test_what_is_not_usable_rows_is_refused_with_the_fix(env, message):
    with pytest.raises(InputError, match=re.escape(message)):
        builder(**env)


def test_a_config_file_is_told_to_use_a_path(tmp_path):
    (file := tmp_path / "c.yaml").write_text("env: {rows: [{prompt: a}]}")
    with pytest.raises(InputError, match=r"save the rows in a file, and name that in env.path"):
        load_config(file)
