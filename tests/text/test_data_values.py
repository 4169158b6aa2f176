"""How a row's values become prompts and answers, which side of the split they fall on, and how tasks are stored."""

import json
import pickle
import tracemalloc
import unicodedata
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from random import Random

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sapwood import EnvGroupBuilder, InputError, Task, get_reward, load_config
from sapwood.core.values import as_text
from sapwood.text import task_file
from sapwood.text.data.corpus import read_corpus
from sapwood.text.envs.dataset import DatasetEnv
from sapwood.text.split import chat_hash, chat_key, split_hash

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "It's late?"}]


def build(path, version=2, name="dataset", **options):
    config = {"env": {"name": name, "path": path, **options}, "data": {"version": version}}
    return EnvGroupBuilder.from_config(load_config(config))


@pytest.fixture
def parquet(tmp_path):
    def write(**columns):
        pq.write_table(pa.table(columns), path := tmp_path / "rows.parquet")
        return path

    return write


@pytest.fixture
def jsonl(tmp_path):
    def write(rows):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        (2.7, pa.float32(), "2.7"),
        (np.float16(0.3), pa.float16(), "0.3"),
        (0.00002, pa.float64(), "0.00002"),
        ([{"p": 0.7, "q": float("nan")}], pa.list_(pa.struct({"p": pa.float32(), "q": pa.float64()})), None),
        ([("k", 1.1)], pa.map_(pa.string(), pa.float32()), '{"k": 1.1}'),
        ("süß".encode(), pa.binary(), "süß"),
        (Decimal("0.00000012"), pa.decimal128(10, 8), "0.00000012"),
        (datetime(2031, 5, 6), pa.timestamp("ns"), "2031-05-06"),
        (datetime(2031, 5, 6, 7, 8, tzinfo=UTC), pa.timestamp("us", "UTC"), "2031-05-06 07:08:00+00:00"),
        ([date(2031, 5, 6)], pa.list_(pa.date32()), '["2031-05-06"]'),
        (timedelta(days=1, seconds=3610), pa.duration("ns"), "25:00:10"),
        (True, pa.bool_(), "true"),
    ],
    ids=str,
)
def test_a_value_is_the_same_text_in_a_template_an_answer_and_a_demonstration(parquet, value, kind, text):
    column, text = pa.array([value], kind), text or '[{"p": 0.7, "q": null}]'
    path = parquet(x=column, prompt=column, completion=column, answer=["a"])
    assert build(path, prompt="<{x}>").tasks[0].prompt == f"<{text}>"
    if not isinstance(value, list):
        (task,) = build(path, answer="{x}").tasks
        assert task.prompt == as_text(task.answer) == text
        assert get_reward("exact_match")(text, task.row)["reward"] == 1
        (task,) = build(path, name="supervised").tasks
        assert (task.messages[0]["content"], task.answer) == (text, text)


@pytest.mark.parametrize(
    ("answer", "reply"),
    [(3e-6, "3e-06"), (datetime(2031, 5, 6), "2031-05-06 00:00:00"), (timedelta(hours=26), "1 day, 2:00:00")],
)
def test_an_answer_still_matches_as_the_first_release_spelt_it(parquet, answer, reply):
    (task,) = build(parquet(prompt=["When?"], answer=[answer]), 1, choices=[reply, "never"]).tasks
    assert [get_reward("exact_match")(text, task.row)["reward"] for text in (reply, "never")] == [1, 0]


def test_messages_as_the_answer_are_refused_except_in_an_older_run(jsonl):
    path = jsonl([{"prompt": "Hi", "answer": CHAT}])
    assert build(path, 1, reward="token_f1").tasks[0].answer == CHAT
    with pytest.raises(InputError, match="the answer is a list of messages, and token_f1 compares with text"):
        build(path, reward="token_f1")


def test_numpy_s_and_pandas_values_are_written_as_plain_ones():
    values = [np.float32(0.3), np.array([[1.1]], "f4"), np.int8(3), np.bool_(False), np.datetime64("2031-05-06", "ns")]
    assert list(map(as_text, values)) == ["0.3", "[[1.1]]", "3", "false", "2031-05-06"]
    assert set(map(as_text, [np.nan, pandas.NaT, np.datetime64("NaT"), Decimal("NaN"), None])) == {""}


def test_nan_is_a_missing_value(parquet, jsonl):
    for path in (parquet(x=[np.nan], answer=["a"]), jsonl([{"x": np.nan, "answer": "a"}])):
        (task,) = build(path, prompt="<{x}>").tasks
        assert (task.prompt, task.row["x"]) == ("<>", None)
        with pytest.raises(InputError, match="there is no answer"):
            build(path, prompt="{answer}", answer="{x}")


def test_bytes_that_are_not_text_and_messages_inside_text_are_refused(parquet):
    path = parquet(blob=[b"\x89PNG"], chat=[CHAT], answer=["a"])
    with pytest.raises(InputError, match=r"row 1: env.prompt can't show \{blob\}: a value is 4 bytes"):
        build(path, prompt="See {blob}")
    with pytest.raises(InputError, match=r"can't show \{chat\}: a list of messages"):
        build(path, prompt="Reply to {chat}")


@pytest.mark.parametrize("cell", [CHAT, json.dumps(CHAT), repr(CHAT)], ids=["list", "json", "pandas"])
def test_a_list_of_messages_is_a_chat_however_its_cell_holds_it(jsonl, cell):
    path = jsonl([{"prompt": cell, "turns": cell, "answer": "a", "completion": "b"}])
    for builder in (build(path), build(path, prompt="{turns}"), build(path, name="supervised")):
        assert builder.tasks[0].messages == CHAT


def test_tool_calls_and_a_corpus_hold_no_value_in_python_s_spelling(parquet):
    call = {"function": {"name": "book", "arguments": {"day": date(2031, 5, 6), "price": Decimal("1.50")}}}
    chat = [CHAT[1] | {"tool_calls": None}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    (task,) = build(parquet(messages=[chat]), name="supervised").tasks
    assert task.row["reply"]["tool_calls"][0]["function"]["arguments"] == {"day": "2031-05-06", "price": "1.50"}
    corpus = read_corpus(parquet(text=[b"A fact"], question=["When?"], answer=[datetime(2031, 5, 6)]))
    assert (corpus.passages, corpus.questions[0].answers) == (["A fact"], ("2031-05-06",))


def respelt(text):
    return unicodedata.normalize("NFD", text).replace("\n", "\r\n")


ROWS = [{"prompt": f"Señal {i}\n한글?", "answer": "sí"} for i in range(40)]
RESPELT = [row | {"prompt": respelt(row["prompt"])} for row in ROWS]


@pytest.mark.parametrize("key", [None, lambda _, task: task.prompt, lambda _, task: json.dumps([task.prompt])])
def test_the_split_does_not_depend_on_spelling(jsonl, key):
    env = type("Keyed", (DatasetEnv,), {"split_key": key} if key else {})
    builder = EnvGroupBuilder(env(path=jsonl(ROWS + RESPELT)), batch_size=1, group_size=1)
    assert len(builder.held_out) == 20
    assert {i % 40 for i in builder.held_out}.isdisjoint(i % 40 for i in builder.training)


def test_the_default_split_key_is_json_with_sorted_keys():
    for messages in (
        CHAT,
        [{"role": "user", "content": respelt('é"\n\x7f')}],
        [{"role": "user", "name": respelt("é")}],
    ):
        assert chat_key(messages) == json.dumps(messages, sort_keys=True)
        assert chat_hash(messages) == split_hash(chat_key(messages))


def test_the_quick_hash_of_a_chat_is_the_plain_one_for_any_characters():
    rng, characters = Random(0), [*map(chr, range(256)), *"'\"\\" * 30, "\u0301", "\ud83d", "\U0001f333"]
    chats = [[{"role": "user", "content": "".join(rng.choices(characters, k=rng.randrange(9)))}] for _ in range(2000)]
    for messages in [], [{}], *chats:
        assert chat_hash(messages) == split_hash(json.dumps(messages, sort_keys=True))


def test_version_1_has_the_first_release_s_tasks_and_split(parquet):
    """The figures are what the first release gave for this file."""
    prompts = [row["prompt"] for row in RESPELT[:12]]
    odd = {"x": pa.array([0.1, np.nan] * 6, pa.float32()), "y": [b"a"] * 12, "z": [datetime(2031, 5, 6)] * 12}
    path, template = parquet(prompt=prompts, answer=[1e-9] * 12, **odd), "{prompt} {x} {y} {z} {answer}"
    old = build(path, 1, prompt=template)
    assert (old.held_out, old.fingerprint()[:16]) == ([2, 3, 10], "a53861b8d8686262")
    assert build(path, 1).split_hashes.tolist() == build(path, 2).split_hashes.tolist()


def test_a_task_left_out_of_evaluation_is_not_trained_on(jsonl):
    builder = build(jsonl(ROWS))
    held_out, training, fingerprint = builder.held_out, list(builder.training), builder.fingerprint()
    assert builder.leave_out_of_evaluation(builder.split_hashes[[*held_out[:3], *training]]) == 3
    assert builder.leave_out_of_evaluation([]) == 0
    assert (builder.held_out, builder.training, builder.fingerprint()) == (held_out[3:], training, fingerprint)


@pytest.mark.parametrize("extra", [1.5, date(2031, 5, 6)])
def test_stored_tasks_are_the_environment_s_and_any_change_is_noticed(parquet, monkeypatch, extra):
    monkeypatch.setattr(task_file, "_MEMORY_BYTES", 1000)
    columns = {"Prompt": list(map(str, range(150))), "answer": ["a"] * 150, "extra": [extra] * 150}
    builder = build(parquet(**columns))
    stored, listed = builder.tasks, builder.env.tasks()
    assert list(stored) == list(pickle.loads(pickle.dumps(stored))) == listed
    assert (stored[-1], stored[60:70:3], stored[64].row["prompt"]) == (listed[-1], listed[60:70:3], "64")
    assert build(parquet(**columns)).fingerprint() == builder.fingerprint()
    assert build(parquet(**columns | {"extra": [extra] * 149 + [None]})).fingerprint() != builder.fingerprint()


def test_the_digest_does_not_depend_on_an_object_s_address():
    tasks = [Task("Hi", row={"picture": object()}) for _ in range(2)]
    assert len({task_file.TaskFile([task]).digest.digest() for task in tasks}) == 1


def test_a_subclass_s_own_tasks_are_used(jsonl):
    class Fewer(DatasetEnv):
        def tasks(self):
            return super().tasks()[:5]

    assert len(EnvGroupBuilder(Fewer(path=jsonl(ROWS)), batch_size=1, group_size=1).tasks) == 5


def test_rows_are_not_held_in_memory(jsonl, monkeypatch):
    monkeypatch.setattr(task_file, "_MEMORY_BYTES", 1000)
    path = jsonl({"prompt": f"{i} " + "word " * 60, "answer": "a"} for i in range(5000))
    config = load_config({"env": {"name": "dataset", "path": path}})
    tracemalloc.start()
    try:
        builder = EnvGroupBuilder.from_config(config)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(builder.tasks) == 5000 and held < path.stat().st_size / 2
