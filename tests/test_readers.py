"""Whatever a reader is given, it reads it as it was meant or refuses it with a message. Protobuf is in test_tinker."""

import csv
import io
import json
from contextlib import suppress

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from hypothesis import given, settings, strategies as st

from sapwood import InputError, PlacementStrategy, load_config
from sapwood.chat.calls.call_format import FALLBACK
from sapwood.chat.turn import ToolCall
from sapwood.config.schema import Config
from sapwood.system.files import write_table
from sapwood.text.data import streams
from sapwood.text.envs.dataset import DatasetEnv

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(), x, max_size=3), max_leaves=6
)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])
CELLS = st.text("ab07 é字🙂,;|\t\"'=\\{}\n", min_size=1).map(lambda text: f"x{text}x")
KEYS = [path for path in Config.key_paths() if path not in ("env.name", "policy.name")] + ["env.reward", "env.count"]


def pieces(*parts):
    return st.lists(st.sampled_from(parts), max_size=14).map("".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


def read(path):
    return [(task.prompt, task.answer) for task in DatasetEnv(path=path).tasks()]


YAML = pieces(
    *(
        "env: arithmetic\n",
        "loop:",
        "model: ",
        "extends: ",
        "seed",
        ": ",
        "\n",
        "  ",
        "- ",
        "[",
        "]",
        "{",
        "}",
        ",",
        "~",
    ),
    *("&a ", "*a ", "<<", "!!int ", "!!set ", "!!binary ", "!!bool ", "!!timestamp ", "!!float ", "${", "???", "1.5"),
    *("x", '"', "\\0", "? ", "---\n", "true", "9" * 5000),
)
TOML = pieces(
    'env = "arithmetic"\n',
    "[loop]\n",
    "[[policy]]\n",
    "seed",
    " = ",
    "\n",
    "[",
    "]",
    "{",
    "}",
    ".",
    "nan",
    "1979-05-27",
    '"',
    "1",
    "[hyperparameters]\n",
    "batch_size",
)


@settings(max_examples=300)
@given(st.tuples(st.just("yaml"), YAML) | st.tuples(st.just("toml"), TOML))
def test_a_damaged_config_loads_or_is_refused(folder, case):
    (path := folder / f"config.{case[0]}").write_text(case[1])
    with suppress(InputError):
        assert load_config(path).env.name in ("arithmetic", "task_app")  # the second is meant by Synth's tables


@settings(max_examples=200)
@given(st.sampled_from(KEYS), VALUES.map(json.dumps) | YAML)
def test_any_value_of_any_key_loads_or_is_refused(key, value):
    with suppress(InputError):
        assert load_config({"env": "arithmetic"}, [f"{key}={value}"]).env.name


@given(
    CELLS.filter(lambda text: "${" not in text),
    st.floats(1e-9, 1),
    st.sampled_from(["yaml", "toml", "json"]),
    ENCODINGS,
    LINE_ENDS,
)
def test_a_config_means_the_same_however_it_is_saved(folder, stop, rate, suffix, encoding, line_end):
    config = {
        "env": "arithmetic",
        "output_dir": str(folder),
        "loop": {"learning_rate": rate},
        "sampling": {"stop": stop},
    }
    toml = f'env = "arithmetic"\noutput_dir = "{folder}"\n'
    toml += f"loop.learning_rate = {rate}\nsampling.stop = {json.dumps(stop, ensure_ascii=False)}\n"
    text = {"yaml": yaml.safe_dump(config, allow_unicode=True), "toml": toml, "json": json.dumps(config, indent=2)}[
        suffix
    ]
    (path := folder / f"config.{suffix}").write_bytes(text.replace("\n", line_end).encode(encoding))
    assert load_config(path) == load_config(config)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
    st.sampled_from([*",;\t|", "json", "jsonl", "parquet"]),
    ENCODINGS,
    LINE_ENDS,
    st.booleans(),
)
def test_rows_are_the_same_however_they_are_saved(folder, rows, form, encoding, line_end, is_fancy):
    records, text = [{"Prompt": prompt, "answer": answer} for prompt, answer in rows], io.StringIO()
    if form == "json":
        text.write(json.dumps({"data": records} if is_fancy else records, indent=1))
    elif form == "jsonl":
        text.writelines(json.dumps(record, ensure_ascii=is_fancy) + "\n\n" for record in records)
    elif form != "parquet":
        quoting = csv.QUOTE_ALL if is_fancy else csv.QUOTE_MINIMAL
        lines = [["An export"], []] * is_fancy + [["Prompt", "answer"], *rows]
        csv.writer(text, delimiter=form, lineterminator="\n", quoting=quoting).writerows(lines)
    path = folder / f"rows.{form if len(form) > 1 else 'csv'}"
    path.write_bytes(text.getvalue().replace("\n", line_end).encode(encoding))
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    try:
        assert read(path) == rows
    except InputError as error:  # with tabs, a cell of several lines can look just like rows with stray quotes
        assert form == "\t" and "each of those lines is a whole row" in str(error)


@settings(max_examples=300)
@given(
    st.sampled_from(["csv", "jsonl"]),
    pieces("prompt,answer\n", '{"prompt": ', '"answer": ', '{"messages": ', *'{}[]",;\n\0x1', "null", "NaN", "\\ud800")
    | st.dictionaries(st.sampled_from(["prompt", "messages", "answer"]), VALUES).map(json.dumps),
)
def test_damaged_rows_are_read_or_refused(folder, suffix, text):
    (path := folder / f"rows.{suffix}").write_text(text)
    with suppress(InputError):
        assert all(prompt and answer is not None for prompt, answer in read(path))


@settings(max_examples=300)
@given(pieces("all", "per_node", *"0123-:, ٣", "0-3", "99999"))
def test_a_placement_is_refused_or_gives_every_process_some_resource(text):
    with suppress(InputError):
        processes = PlacementStrategy.parse(text).place([2, 2], "cpu")
        assert processes and all(processes)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=3))
def test_a_placement_puts_its_processes_where_it_says(segments):
    written, expected = [], []
    for first, resources, each in segments:
        written.append(f"{first}-{first + resources - 1}:{len(expected)}-{len(expected) + resources * each - 1}")
        expected += [[resource] for resource in range(first, first + resources) for _ in range(each)]
    assert list(map(list, PlacementStrategy.parse(", ".join(written)).place([12], "cpu"))) == expected


ARGUMENTS = st.dictionaries(st.text(), VALUES | st.just("}\n</tool_call>"), max_size=2).map(json.dumps)


@given(st.lists(st.tuples(st.sampled_from(["look", "a.b-c"]), ARGUMENTS), min_size=1, max_size=3), st.floats(0, 1))
def test_tool_calls_are_read_as_written_and_a_cut_one_is_never_made(calls, share):
    text = FALLBACK.write([ToolCall(*call) for call in calls])
    rest, whole = FALLBACK.read(f"Well. {text}")
    assert (rest, [(call.name, call.arguments) for call in whole]) == ("Well. ", calls)
    made = [(call.name, call.arguments) for call in FALLBACK.read(text[: int(share * len(text))])[1]]
    assert made == calls[: len(made)]


@given(st.lists(pieces(*"=+-@\t\r'\", \na"), min_size=1, max_size=3, unique=True))
def test_no_cell_that_we_write_is_a_formula(folder, texts):
    write_table(folder / "table.csv", [dict(zip(texts, reversed(texts), strict=True))])
    with (folder / "table.csv").open(newline="") as file:
        header, row = csv.reader(file)
    assert not any(cell.startswith(tuple("=+-@\t\r")) for cell in header + row)
    assert [cell.removeprefix("'") for cell in header + row] == texts + texts[::-1]


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("web.toml", "env =\xa0'arithmetic'", "no-break space"),
        ("deep.yaml", "env: " + "[" * 70 + "]" * 70, "64 levels"),
        ("deeper.yaml", "env: " + "{a: " * 2000, "64 levels"),
        ("deep.toml", "env = " + "[" * 5000, "64 levels"),
        ("circle.yaml", "env: &a [*a]", "64 levels"),
        ("aliases.yaml", BOMB, "1,500,000 characters"),
        ("large.yaml", 9 * 10**6, "limit of 8 MB"),
        ("large.csv", 10**9 + 1, "limit of 1,000 MB"),
        ("deep.json", '{"prompt": "a", "answer": "b", "c": ' + "[" * 70 + "]" * 70 + "}", "line 1: the row is nested"),
        ("deeper.jsonl", "[" * 10**5, "64 levels"),
        ("cell.csv", "messages,answer\n" + "[" * 70 + "]" * 70 + ",a", "line 2: messages is nested"),
        ("prompt.csv", f"prompt,answer\n{'a' * 4_000_001},b", "line 2: the prompt is over the limit of 4,000,000"),
        ("row.jsonl", json.dumps({"prompt": "a", "b": "c" * 32_000_000}), "line 1: the row is over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[:10] else "",
)
def test_a_refusal_names_its_cause(tmp_path, name, text, message):
    with (path := tmp_path / name).open("w") as file:
        file.truncate(text) if isinstance(text, int) else file.write(text)
    with pytest.raises(InputError, match=message):
        load_config(path) if name.endswith("ml") else read(path)


def test_parquet_is_measured_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_FILE_BYTES", 50_000)
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": ["a" * 1000] * 100, "answer": ["b"] * 100}), tmp_path / "rows.parquet"
    )
    assert (tmp_path / "rows.parquet").stat().st_size < 50_000
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path / "rows.parquet")
