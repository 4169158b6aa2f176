"""Compressed files, workbooks, shards and JSON tables give the rows that were written, or a message."""

import bz2
import gzip
import json
import lzma
import re
import zipfile
from datetime import date

import openpyxl
import pandas
import pyarrow
import pytest

from sapwood import InputError
from sapwood.config.choice import EnvChoice, RewardChoice
from sapwood.config.permissions import Permissions, restricted_to
from sapwood.text.data import excel_reader, readers, streams
from sapwood.text.envs.dataset import DatasetEnv

PAIRS = [("Où?", "Lyon"), ("Two\nlines", "yes"), ("Why", "no")]
FRAME = pandas.DataFrame(PAIRS, columns=["prompt", "answer"])
RECORDS = FRAME.to_dict("records")
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def read(path, **options):
    return [(task.prompt, task.answer) for task in DatasetEnv(path=path, **options).tasks()]


def refusal(message):
    return pytest.raises(InputError, match=re.escape(message))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_is_read_within_the_limit_on_its_unpacked_size(write, suffix, monkeypatch):
    compress = COMPRESSORS[suffix]
    assert read(write(f"a.tsv.{suffix}", compress(FRAME.to_csv(sep="\t").encode("utf-16")))) == PAIRS
    whole = compress(json.dumps(RECORDS).encode())
    assert read(write(f"a.JSON.{suffix}", whole)) == PAIRS
    for damaged in (whole[:-12], b"not compressed at all"):
        with refusal("can't read"):
            read(write(f"b.json.{suffix}", damaged))
    monkeypatch.setattr(streams, "MAX_FILE_BYTES", 2_000_000)
    with refusal("over the limit of 2 MB"):  # and not the fault in its first row
        read(write(f"c.csv.{suffix}", compress(b"prompt,answer\n" + b"x\n" * 1_100_000)))


def test_rows_are_limited(write, monkeypatch):
    monkeypatch.setattr(readers, "MAX_ROWS", 3)
    assert read(write("a.csv", FRAME.to_csv())) == PAIRS
    with refusal("over the limit of 3 rows"):
        read(write("a.csv", FRAME.to_csv() + "3,a,b\n"))


def test_a_table_s_overlong_line_is_refused_before_its_end(write, monkeypatch):
    monkeypatch.setattr(readers, "MAX_ROW_SIZE", 1_500_000)
    with refusal("has a line over the limit of 1,500,000 characters"):  # and not the NUL at its end
        read(write("a.csv.gz", gzip.compress(b"prompt,answer\n" + b"," * 4_000_000 + b"\0")))


def test_parquet_s_unpacked_size_counts_each_row_s_value_once(write, monkeypatch):
    monkeypatch.setattr(streams, "MAX_FILE_BYTES", 200_000)
    distinct = pandas.DataFrame({"prompt": [f"{i:030}" for i in range(3000)], "answer": "a"})
    assert read(write("a.parquet", distinct.astype("category").to_parquet()))[2999] == (f"{2999:030}", "a")
    repeated = pandas.DataFrame({"prompt": ["x" * 1000] * 250, "answer": "a"})
    for frame in (repeated, repeated.astype("category")):
        with refusal("over the limit of 0.2 MB"):
            read(write("a.parquet", frame.to_parquet()))
    faulty_first = pandas.DataFrame({"prompt": ["", *(f"{i:0100}" for i in range(3000))], "answer": "a"})
    with refusal("over the limit of 0.2 MB"):
        read(write("a.parquet", faulty_first.to_parquet()))


@pytest.mark.parametrize("size", [7, 16, 41])
def test_a_file_means_the_same_wherever_its_blocks_end(write, monkeypatch, size):
    monkeypatch.setattr(streams, "_BLOCK_BYTES", size)
    lines = FRAME.to_json(orient="records", lines=True, force_ascii=False)
    for name, text in {"a.csv": FRAME.to_csv(), "a.json": json.dumps(RECORDS, indent=1), "a.jsonl": lines}.items():
        assert read(write(name, text.replace("\n", "\r\n"))) == PAIRS
    with refusal("line 4: this is not utf-8"):
        read(write("a.jsonl", lines.encode() + b'{"prompt": "\xe9"}'))
    with refusal("line 4: this is not JSON"):
        read(write("a.jsonl", lines + "{]\n" + lines))


@pytest.mark.parametrize(
    "text",
    [
        *(FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "table", "records")),
        json.dumps(FRAME.to_dict("list")),
        json.dumps({"name": "quiz", "tags": ["a"], "authors": [{"name": "A"}], "examples": RECORDS}),
        json.dumps({"test": RECORDS[:1], "train": RECORDS}),
        json.dumps({"data": FRAME.to_dict("list")}),
        json.dumps({"version": 2, "data": FRAME.to_dict()}),
        json.dumps({"dev": FRAME[:2].to_dict("list"), "train": FRAME.to_dict("list")}),
    ],
    ids=lambda text: text[:16],
)
def test_a_json_table_is_read_in_any_orientation(write, text):
    assert read(write("a.json", text)) == PAIRS


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"prompt": ["a", "b"], "answer": ["c"]}, "prompt and answer differ in rows"),
        ({"prompt": {"0": "a"}, "answer": {"1": "c"}}, "prompt and answer differ in rows"),
        ({"columns": ["prompt", "answer"], "data": [["a"]]}, "row 1 has 1 values, and there are 2 columns"),
        ({"easy": RECORDS, "hard": RECORDS}, "several tables (easy, hard). Name one in env.split"),
        ({"easy": FRAME.to_dict("list"), "hard": FRAME.to_dict("list")}, "several tables (easy, hard)"),
        ({"year": 2031, **FRAME.to_dict("list")}, "one row or a table of columns. If it is a table, remove year"),
        ({"prompt": "a", "answer": "b", "examples": RECORDS}, "both in the outer object and in those inside"),
        (PAIRS, "row 1: a row must be an object"),
    ],
)
def test_json_that_could_mean_two_things_is_refused(write, value, message):
    with refusal(message):
        read(write("a.json", json.dumps(value)))


@pytest.mark.parametrize(("value", "rows"), [({"data": RECORDS}, RECORDS), (RECORDS[0], RECORDS[:1])])
def test_json_is_read_with_no_column_asked_for(write, value, rows):
    assert [row for _, row in readers.read_rows(str(write("a.json", json.dumps(value))), [], "utf-8", "train")] == rows


def test_one_row_is_not_taken_for_a_table_and_a_split_names_an_array(write):
    chat = [{"role": "user", "content": "Hi"}]
    path = write("a.jsonl", json.dumps({"prompt": chat, "answer": ["a"]}))
    assert [task.prompt for task in DatasetEnv(path=path, reward=RewardChoice(name="token_f1")).tasks()] == [chat]
    assert read(write("a.json", json.dumps({"easy": RECORDS[:1], "hard": RECORDS})), split="hard") == PAIRS
    assert read(write("a.json", json.dumps({"train": RECORDS[:1], "hard": FRAME.to_dict()})), split="hard") == PAIRS
    with refusal("env.split would be ignored"):
        read(write("a.json", json.dumps(RECORDS)), split="hard")


@pytest.mark.parametrize(
    ("body", "prompts"),
    [
        ('"Hi," she said\t1\n"Quoted"\t2\n', ['"Hi," she said', '"Quoted"']),
        ('"Unclosed\t1\nplain\t2\n', ['"Unclosed', "plain"]),
        ('"Open\t1\nplain\t2\n"Again\t3\n', ['"Open', "plain", '"Again']),
        ('a 5" nail\t1\n', ['a 5" nail']),
        ('"Say ""no"""\t1\n"Two\nlines"\t2\n"A\ttab"\t3\n', ['Say "no"', "Two\nlines", "A\ttab"]),
    ],
)
def test_a_tsv_s_quotes_are_text_unless_a_spreadsheet_wrote_them(write, body, prompts):
    assert [prompt for prompt, _ in read(write("a.tsv", "prompt\tanswer\n" + body))] == prompts


def test_stray_quotes_never_merge_the_rows_of_a_tsv(write):
    with refusal("line 2: a quote opens here and closes on line 4"):
        read(write("a.tsv", 'prompt\tanswer\n"Open\t1\nplain\t2\na nail of 5"\t3\n'))
    with refusal("line 2: a quote opens here and closes on line 4"):
        read(write("a.tsv", 'prompt\tanswer\tnote\n"Open\t1\ta\nno note\t2\na nail of 5"\t3\tb\n'))
    with refusal("line 3: a quote is not closed"):
        read(write("a.tsv", 'prompt\tanswer\n"Say ""no"""\t1\n"Open\t2\n'))


@pytest.fixture
def workbook(tmp_path):
    def save(*rows, change=lambda sheet: None):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        change(book.active)
        book.save(path := tmp_path / "a.xlsx")
        return path

    return save


def test_a_workbook_s_cells_are_read_as_they_are_shown(workbook):
    def format_cells(sheet):
        sheet["A8"].number_format, sheet["A9"].number_format = "00000", "0.0%"

    values = [date(2031, 5, 6), 12.0, 0.1 + 0.7, True, 501, 0.125, " padded ", 1e15]
    path = workbook(["Prompt"], [], [" Prompt", "ANSWER"], *([x, 3.0] for x in values), [], [" "], change=format_cells)
    shown = ["2031-05-06", "12", "0.8", "true", "00501", "12.5%", "padded", "1000000000000000"]
    assert repr(read(path)) == repr([(text, 3) for text in shown])


def test_a_sheet_with_too_many_rows_is_refused_and_not_cut_short(workbook, monkeypatch):
    monkeypatch.setattr(excel_reader, "_MAX_SHEET_ROWS", 4)
    assert read(workbook(["prompt", "answer"], *PAIRS)) == PAIRS
    with refusal("over the limit of 4 rows"):
        read(workbook(["prompt", "answer"], [], *PAIRS))


def test_merged_cells_reach_each_of_their_rows(workbook):
    def merging(*ranges):
        return lambda sheet: list(map(sheet.merge_cells, ranges))

    rows = ["answer", "Question"], [None, "prompt", "level"], ["yes", "a", 1], [None, "b", 2]
    assert read(workbook(*rows, change=merging("A1:A2", "B1:C1", "A3:A4"))) == [("a", "yes"), ("b", "yes")]
    with refusal("row 2: the heading 'prompt' is merged over several columns"):
        read(workbook(["answer", "prompt"], ["yes", "a", "b"], change=merging("B1:C1")))


def test_a_formula_gives_its_saved_result(workbook, tmp_path):
    path = workbook(["prompt", "answer"], ["6 times 7", "=6*7"])
    with refusal("row 2: the formula in B2 has no saved result"):
        read(path)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"</f>(<v ?/>|<v></v>)", b"</f><v>42</v>", old.read(name)))
    assert read(tmp_path / "saved.xlsx") == [("6 times 7", 42)]
    with refusal("answer is the error #DIV/0!"):
        read(workbook(["prompt", "answer"], ["a", "#DIV/0!"]))


def test_a_sheet_is_chosen_by_its_columns_or_by_name(tmp_path, monkeypatch):
    def save(**sheets):
        with pandas.ExcelWriter(path := tmp_path / "a.xlsx") as writer:
            for title, frame in sheets.items():
                frame.to_excel(writer, sheet_name=title)
        return path

    assert read(save(Notes=pandas.DataFrame({"note": ["x"]}), Empty=pandas.DataFrame(), Quiz=FRAME)) == PAIRS
    with refusal("on several sheets (May, June). Name one in env.split"):
        read(path := save(May=FRAME[:1], June=FRAME))
    assert read(path, split="june") == PAIRS
    with refusal("has no column promt"):
        read(path, prompt="{promt}")
    monkeypatch.setattr(streams, "MAX_FILE_BYTES", path.stat().st_size)
    with refusal("over the limit"):
        read(path)


def test_shards_are_read_in_order_however_each_spells_its_columns(write, tmp_path):
    write("[x]/b.csv.gz", gzip.compress(b"ANSWER, Prompt\nno,Why\n"))
    write("[x]/a/1.csv", FRAME[:2].to_csv(index=False))
    for other in ("README.txt", "_SUCCESS", ".cache/old.csv", "dataset_info.json", "logo.png"):
        write(f"[x]/{other}", "junk")
    assert read(tmp_path / "[x]") == read(tmp_path / "[x]/**/*.csv*") == PAIRS
    write("[x]/c.csv", "prompt,answer\nWho,\n")
    with refusal("c.csv, line 2: there is no answer"):
        read(tmp_path / "[x]")
    write("[x]/c.csv", "prompt,answer,system\nWho,me,Hi\n")
    with refusal("c.csv has the column system, and a/1.csv has only prompt, answer"):
        read(tmp_path / "[x]")
    with refusal("has no data file"):
        read(tmp_path / "[x]/*.parquet")


def test_no_shard_is_left_out_in_silence(write, tmp_path, caplog):
    write("data/license.csv", FRAME[:2].to_csv())
    write("data/state.csv", FRAME[2:].to_csv())
    for other in ("README.md", "LICENSE", "state.json", "images/1.jpg"):
        write(f"data/{other}", "junk")
    folder = tmp_path / "data"
    assert read(folder) == PAIRS and not caplog.text
    write("data/more.xls", "junk")
    (folder / "others").symlink_to(write("elsewhere/a.csv", FRAME.to_csv()).parent)
    assert read(folder) == PAIRS and "not data files: 2, such as more.xls" in caplog.text
    (folder / "z.csv").symlink_to("moved.csv")
    with refusal("z.csv: No such file"):
        read(folder)


def test_a_partitioned_table_has_its_folders_as_columns(tmp_path):
    FRAME.to_parquet(tmp_path / "table", partition_cols=["answer"])
    assert sorted(read(tmp_path / "table")) == PAIRS


def test_a_folder_gives_one_split(write, tmp_path):
    for name, part in {"train-0": FRAME[:2], "train-1": FRAME[2:], "test-0": FRAME[:1]}.items():
        write(f"data/{name}.parquet", part.to_parquet())
    assert read(tmp_path) == PAIRS
    assert read(tmp_path, split="test") == read(tmp_path / "data/test*") == PAIRS[:1]
    with refusal("no file in"):
        read(tmp_path, split="validation")
    with refusal("would mix splits"):
        read(tmp_path / "data/*.parquet")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.csv", "extra.csv"], "would mix splits: extra.csv is of none"),
        (["test.csv"], "env.split is train, and no file"),
        (["easy/train.csv", "hard/train.csv"], "has train files in both"),
        (["rows.csv", "rows.json"], "several formats"),
    ],
)
def test_a_folder_whose_files_may_not_belong_together_is_refused(write, tmp_path, names, message):
    for name in names:
        write(name, FRAME.to_csv())
    with refusal(message):
        read(tmp_path)


@pytest.mark.parametrize("pattern", ["*.csv", "data.cs?", "../*/data.csv", "."])
def test_a_job_can_name_its_upload_and_no_glob_around_it(write, tmp_path, pattern):
    upload = write("data.csv", FRAME.to_csv())
    with restricted_to(Permissions([], uploads=[upload])):
        assert len(EnvChoice.parse({"name": "dataset", "path": str(upload)}).bind()().tasks()) == 3
        with refusal("--allow-files"):
            EnvChoice.parse({"name": "dataset", "path": f"{tmp_path}/{pattern}"})
