import json
import pickle
import re
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sapwood import EnvGroupBuilder, InputError, MathTask, get_env_cls, load_config

CLEAN = 'subject,body text,urgent\nDown,"It fails, again",yes\nCafé,"Two\nlines",no\n007,=1+1 {x},no\n'
EXPECTED = [("Down: It fails, again", "yes"), ("Café: Two\nlines", "no"), ("007: =1+1 {x}", "no")]
RECORDS = [
    {"subject": "Down", "body text": "It fails, again", "urgent": "yes"},
    {"subject": "Café", "body text": "Two\nlines", "urgent": "no"},
    {"subject": "007", "body text": "=1+1 {x}", "urgent": "no"},
]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
TEMPLATES = {"prompt": "{subject}: {body text}", "answer": "{urgent}", "choices": ["yes", "no"]}


def build(env, **sections):
    return EnvGroupBuilder.from_config(load_config({"env": env, **sections}))


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return build({"name": "dataset", "path": tmp_path / name, **options}).tasks

    return read


def separated_by(delimiter):
    return re.sub(",(?! )", delimiter, CLEAN)


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "clean.csv": CLEAN,
        "bom.csv": CLEAN.encode("utf-8-sig"),
        "unicode.txt": separated_by("\t").encode("utf-16"),
        "crlf.csv": CLEAN.replace("\n", "\r\n"),
        "semicolons.csv": separated_by(";"),
        "declared.csv": "sep=;\n" + separated_by(";"),
        "tabs.tsv": separated_by("\t"),
        "spaced.csv": separated_by(", "),
        "padded.csv": CLEAN.replace("Down,", " Down  ,"),
        "blank_rows.csv": "\n" + CLEAN.replace("yes\n", "yes\n\n,,\n  \n") + ",,\n\n",
        "title.csv": 'Tickets, "March" export\nsubject\n,,\n' + CLEAN,
        "header.csv": CLEAN.replace("subject,body text,urgent", " Subject ,BODY_TEXT,Urgent "),
        "spare_columns.csv": CLEAN.replace("urgent\n", "urgent,,\n").replace("yes\n", "yes,,\n"),
        "joined.csv": CLEAN.replace("yes\n", "yes\nsubject,body text,urgent\n"),
        "lines.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
        "lines.json": JSON_LINES,
        "array.json": json.dumps(RECORDS, indent=2),
        "wrapped.json": json.dumps({"data": RECORDS}),
    }.items(),
    ids=lambda value: value if len(value) < 20 else "",
)
def test_files_as_people_save_them_give_the_same_tasks(read, name, content):
    tasks = read(content, name, **TEMPLATES)
    assert [(task.prompt, task.answer) for task in tasks] == EXPECTED
    assert pickle.loads(pickle.dumps(tasks[0].row))["body text"] == "It fails, again"


def test_parquet_and_hub_data_sets_give_the_same_tasks(tmp_path, monkeypatch):
    (tmp_path / "owner/name").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "owner/name/train.parquet")
    monkeypatch.chdir(tmp_path)  # `datasets` takes a folder of that name before it asks the hub
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    for path in ("owner/name/train.parquet", "hf://owner/name"):
        tasks = build({"name": "dataset", "path": path, **TEMPLATES}).tasks
        assert [(task.prompt, task.answer) for task in tasks] == EXPECTED


def test_the_header_is_not_confused_with_a_title_or_with_data(read):
    tasks = read('prompt,"notes\n(optional)",answer\n"Columns:\nid, prompt, answer, date",,4\n')
    assert [(task.prompt, task.answer) for task in tasks] == [("Columns:\nid, prompt, answer, date", "4")]
    one_column = {"prompt": "{text}", "answer": "{text}"}
    assert [task.prompt for task in read("Text\n;\nid;text\n1;first\n", **one_column)] == ["first"]
    with pytest.raises(InputError, match="line 4: 3 cells under a header of 1"):
        read("text\nfirst\nsecond\nCall, text, or email\nOne, two, three\n", **one_column)


def test_another_encoding_is_refused_until_it_is_named(read):
    with pytest.raises(InputError, match=r"line 3: this is not utf-8 text.*env\.encoding"):
        read(CLEAN.encode("cp1252"), **TEMPLATES)
    assert read(CLEAN.encode("cp1252"), encoding="cp1252", **TEMPLATES)[1].prompt == EXPECTED[1][0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN + "a,b,c,no\n", "line 6: 4 cells under a header of 3. Put quotes"),
        ("a.csv", CLEAN.replace("urgent", "urgent,") + "a,b,no,c\n", "line 6: 4 cells under a header of 3"),
        ("a.jsonl", JSON_LINES.replace("Down", r"\ud83d"), "line 1: the prompt holds half of a character"),
        ("a.csv", CLEAN + "Total: 3\n", "line 6: 1 cells under a header of 3"),
        ("a.csv", CLEAN + 'a,"b,no\nc,d,no\n', "line 6: a quote is not closed"),
        ("a.csv", CLEAN + "a,b,maybe\n", "line 6: the answer 'maybe' is not one of env.choices (yes, no)"),
        ("a.csv", CLEAN + "a,b,\n", "line 6: there is no answer"),
        ("a.csv", CLEAN.replace("urgent", "urgnet"), "no column urgent in its header (line 1?). Did you mean urgnet?"),
        ("a.csv", CLEAN.replace("urgent", "urgent,Urgent"), "the column 'urgent' twice"),
        ("a.csv", "subject,body text,urgent\n", "has no rows"),
        ("a.csv", "\n", "is empty"),
        ("a.jsonl", JSON_LINES + "{'a': 1}\n", "line 4: this is not JSON"),
        ("a.jsonl", JSON_LINES + '{"subject": "a"}\n', "line 4: env.prompt needs {body text}"),
        ("a.json", "[1]", "row 1: a row must be an object"),
        ("a.parquet", "junk", "as Parquet"),
        ("a.xlsx", "junk", "as an Excel workbook"),
        ("a.xls", "junk", "must be a .csv"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_faulty_file_is_refused_with_the_row_and_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(content, name, **TEMPLATES)


def test_rows_reach_the_task_unchanged(read):
    records = [
        {"prompt": "a", "answer": "007", "meta": {"tags": ["x"]}},
        {"prompt": "b", "answer": 7, "meta": {"level": {"n": 1.5}}, "extra": None},
    ]
    for options in ({}, {"answer": "{answer}"}):
        tasks = read(json.dumps(records), "rows.json", **options)
        assert [task.row for task in tasks] == records
        assert [task.answer for task in tasks] == ["007", 7]


def test_a_row_may_be_a_chat_and_a_template_may_reach_nested_fields(read):
    chat = [{"role": "user", "content": "Hi"}]
    line = json.dumps({"messages": chat, "meta": {"n": 4}})
    (task,) = read(line, "rows.jsonl", system="Be {{brief}}", answer="{meta.n}")
    assert (task.messages, task.answer) == ([{"role": "system", "content": "Be {brief}"}, *chat], 4)
    with pytest.raises(InputError, match="there is no __class__"):
        read(line, "rows.jsonl", answer="{meta.__class__}")


@pytest.mark.parametrize("prompt", ["no field", "{subject", 'Reply as {"a": 1} {subject}', "{}"])
def test_a_faulty_template_is_refused(read, prompt):
    with pytest.raises(InputError, match=r"env\.prompt"):
        read(CLEAN, **TEMPLATES | {"prompt": prompt})


def test_no_held_out_sum_is_trained_on_in_either_order():
    builder = build("arithmetic")

    def pairs(indices):
        return {frozenset((builder.tasks[i].row["a"], builder.tasks[i].row["b"])) for i in indices}

    assert pairs(builder.held_out).isdisjoint(pairs(builder.training))
    assert len(builder.held_out) == pytest.approx(250, abs=10)
    assert all(int(task.answer) == task.row["a"] + task.row["b"] for task in builder.tasks)


def test_a_repeated_prompt_stays_on_one_side_and_the_split_ignores_the_seed():
    env = {"name": "math_tasks", "tasks": [{"prompt": f"{i % 10}+0", "answer": i % 10} for i in range(30)]}
    builder = build(env)
    assert len(builder.held_out) == 6
    assert {i % 10 for i in builder.held_out}.isdisjoint(i % 10 for i in builder.training)
    assert build(env, seed=5).held_out == builder.held_out


def test_each_pass_uses_every_training_task_once():
    env = get_env_cls("math_tasks")(tasks=[MathTask(f"{i}+0", i) for i in range(5)], holdout=0)
    builder = EnvGroupBuilder(env, batch_size=2, group_size=2)
    order = [group.index for step in range(1, 11) for group in builder.training_groups(step)]
    assert all(Counter(order[start : start + 5]) == Counter(range(5)) for start in range(0, 20, 5))
    assert order[:5] != order[5:10]


def test_a_role_is_read_whatever_its_case_and_an_unknown_one_is_refused(read):
    def line(role):
        return json.dumps({"messages": [{"role": role, "content": "Hi"}], "answer": 1})

    assert read(line(" USER "), "rows.jsonl")[0].messages == [{"role": "user", "content": "Hi"}]
    with pytest.raises(InputError, match="line 1: turn 1 of messages has the unknown role 'human'"):
        read(line("human"), "rows.jsonl")


def test_a_further_draw_brings_other_tasks_and_streams():
    builder = build("arithmetic")
    first, second = ({group.index for group in builder.training_groups(1, draw)} for draw in (0, 1))
    assert first.isdisjoint(second)


def test_a_math_task_needs_a_numeric_answer():
    with pytest.raises(InputError, match=r"env\.tasks\.0: the answer 'x' is not a number"):
        build({"name": "math_tasks", "tasks": [{"prompt": "a", "answer": "x"}]})
