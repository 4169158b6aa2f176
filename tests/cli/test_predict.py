"""`sapwood predict`, against `eval`, plain `transformers` and the standard readers of each format."""

import csv
import json
import math
import os
import shutil
import signal
from datetime import date
from decimal import Decimal

import openpyxl
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import templates
import tiny
import torch
import transformers
from typer.testing import CliRunner

import sapwood
from sapwood import InputError
from sapwood.cli.main import app
from sapwood.commands.predict import job, labeller
from sapwood.commands.predict.journal import Journal
from sapwood.runs.saved_model import SavedModel
from sapwood.text import factories

SYSTEM = 'Sort it, as in {"a": 1}.'
AWKWARD = ["007", "1e5", "NA", "12345678901234567890123", 'two\nlines, "quoted"', "naïve 😀", "-5", "+44", "-", "'tis"]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_xlsx(path, lines):
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append(line)
    book.save(path)
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(newline="") as file:
        if path.suffix == ".jsonl":
            return list(map(json.loads, file))
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def predicted(model, source, name="out.jsonl", *flags):
    assert command("predict", model, source, "--out", source.with_name(name), *flags).exit_code == 0
    return read(source.with_name(name))


def tickets(count):
    return [{"id": f"{i:03}", "text": f"{i} {'ab'[i % 2] * 9}"} for i in range(count)]


@pytest.fixture(scope="module")
def run(folder_of, tmp_path_factory):
    """It has learnt to tell a from b. Its data is then deleted, since predict must not need that."""
    folder = tmp_path_factory.mktemp("predict")
    data = write_csv(folder / "rows.csv", [row | {"label": "yn"[i % 2]} for i, row in enumerate(tickets(40))])
    env = {"name": "dataset", "path": str(data), "prompt": "T: {text}", "answer": "{label}", "choices": ["y", "n"]}
    run = sapwood.train(
        {
            "output_dir": str(folder / "run"),
            "model": {"name": str(folder_of("llama")), "lora_rank": 4, "device": "cpu"},
            "env": env | {"system": SYSTEM.replace("{", "{{").replace("}", "}}")},
            "loop": {"iterations": 15, "batch_size": 4, "group_size": 6, "learning_rate": 5e-3},
            "eval": {"every_steps": 15},
        }
    )
    data.unlink()
    return run


def test_a_run_and_its_exports_agree_with_eval_and_with_plain_transformers(run, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "BATCH_ROWS", 16)
    source = write_csv(tmp_path / "new.csv", tickets(40))
    command("export", run.folder, tmp_path / "adapter")
    command("export", run.folder, tmp_path / "merged", "--merge")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")

    def chances(text):
        chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"T: {text}"}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        with torch.no_grad():
            logits = model(tokens).logits[0, -1, tokenizer.convert_tokens_to_ids(["y", "n"])]
        return dict(zip("yn", logits.softmax(0).tolist(), strict=True))

    expected = [chances(row["text"]) for row in tickets(40)]
    evaluated = {episode["task"]: episode["calls"][0]["text"] for episode in run.rollouts.read(15, "eval")}
    assert set(evaluated.values()) == {"y", "n"}
    for folder, name in ((run.folder, "a.csv"), (tmp_path / "adapter", "b.jsonl"), (tmp_path / "merged", "c.parquet")):
        rows = predicted(folder, source, name)
        assert list(rows[0]) == ["id", "text", "prediction", "probability"]
        assert [{"id": row["id"], "text": row["text"]} for row in rows] == tickets(40)
        assert {task: rows[task]["prediction"] for task in evaluated} == evaluated
        assert [row["prediction"] for row in rows] == [max(each, key=each.get) for each in expected]
        assert [float(x["probability"]) for x in rows] == pytest.approx([max(x.values()) for x in expected], abs=1e-4)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.jsonl", "out.parquet"])
def test_text_stays_text_and_only_a_table_quotes_formulas(run, tmp_path, caplog, name):
    formulas = ["=1+1", "@SUM(A1)", "-2+3", "+cmd"]
    source = write_csv(tmp_path / "new.csv", [{"text": text, "=id": text} for text in AWKWARD + formulas])
    rows = predicted(run.folder, source, name, "--choice", "=yes", "--choice", "=no")
    quote = "'" * name.endswith("sv")
    expected = AWKWARD + [quote + text for text in formulas]
    assert [row["text"] for row in rows] == [row[f"{quote}=id"] for row in rows] == expected
    assert {row["prediction"] for row in rows} <= {f"{quote}=yes", f"{quote}=no"}
    assert ("23 cells got a leading '" in caplog.text) == bool(quote)


def test_pandas_index_and_a_cells_padding_are_kept_but_the_prompt_is_as_in_training(run, tmp_path):
    (source := tmp_path / "new.csv").write_text(',text,,note\n0,aa ,x," b "\n1,aa,y,c\n')
    padded, plain = predicted(run.folder, source, "out.csv")
    assert list(padded.items())[:4] == [("", "0"), ("text", "aa "), ("Unnamed: 2", "x"), ("note", " b ")]
    assert float(padded["probability"]) == pytest.approx(float(plain["probability"]))


def test_a_sheets_columns_without_a_heading_are_kept(run, tmp_path):
    source = write_xlsx(tmp_path / "new.xlsx", [[None, "text"], [0, "aa"], [1, "bb", "a note"]])
    rows = [list(row.items())[:-2] for row in predicted(run.folder, source, "out.csv")]
    assert rows == [
        [("Unnamed: 0", "0"), ("text", "aa"), ("Unnamed: 2", "")],
        [("Unnamed: 0", "1"), ("text", "bb"), ("Unnamed: 2", "a note")],
    ]


def test_in_a_single_column_a_cell_like_the_heading_is_a_row(run, tmp_path):
    texts = ["aa", "Text", "text", "bb"]
    table = write_csv(tmp_path / "new.csv", [{"text": text} for text in texts])
    for source in (table, write_xlsx(tmp_path / "new.xlsx", [[text] for text in ("text", *texts)])):
        assert [row["text"] for row in predicted(run.folder, source, f"{source.name}.jsonl")] == texts


def test_typed_columns_keep_their_values(run, tmp_path):
    columns = {
        "text": pa.array(["a", "b"]).dictionary_encode(),
        "score": pa.array([0.1, math.inf], pa.float32()),
        "price": pa.array([Decimal("1.10"), None]),
        "day": pa.array([date(2024, 1, 2), None]),
        "blob": pa.array([b"\xff\0", b""]),
    }
    pq.write_table(table := pa.table(columns), source := tmp_path / "new.parquet")
    predicted(run.folder, source, "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").select(list(columns)).equals(table)
    with pytest.raises(InputError, match=r"row 1: blob holds bytes.*\.parquet"):
        predicted(run.folder, source, "out.csv")

    given = [
        {"text": "a", "id": 2**70, "mixed": 1, "wide": 2**53 + 1, "n": 1, "tags": ["x"], "meta": {}},
        {"text": "b", "id": 1, "mixed": "007", "wide": 0.5, "n": None, "tags": [], "late": True},
    ]
    source = write_jsonl(tmp_path / "new.jsonl", given)
    assert [dict(list(row.items())[:-2]) for row in predicted(run.folder, source)] == given
    first, second = (list(row.values())[:-2] for row in predicted(run.folder, source, "mixed.parquet"))
    assert first == ["a", str(2**70), "1", str(2**53 + 1), 1, ["x"], "{}", None]
    assert second == ["b", "1", "007", "0.5", None, [], None, True]


def test_a_bad_row_keeps_its_place_and_says_why(run, tmp_path, caplog):
    good = tickets(2)
    given = [good[0], {"id": "long", "text": "x" * 600}, {"id": "lacking"}, {"id": "cut", "text": "\ud83d"}, good[1]]
    rows = predicted(run.folder, write_jsonl(tmp_path / "new.jsonl", given))
    assert [row["id"] for row in rows] == [row["id"] for row in given]
    assert [row["prediction"] for row in rows] == ["y", None, None, None, "n"]
    for row, cause in zip(rows[1:4], ("context holds 512", "there is no text", "half of a character"), strict=True):
        assert cause in row["prediction_error"]
    assert rows[3]["text"] == "\ud83d"
    assert "Of 5 rows, 3 got no prediction" in caplog.text


def test_what_would_stop_the_job_is_refused_before_the_model_loads(run, tmp_path, monkeypatch):
    monkeypatch.setattr(factories, "load_model", lambda *_: pytest.fail("the model was loaded"))
    (tmp_path / "ragged.csv").write_text("id,text\n1,a\n2,b,c\n")
    (tmp_path / "latin.csv").write_bytes(b"text\ncaf\xe9\n")
    (tmp_path / "empty.csv").write_text("id,text\n")
    (tmp_path / "taken.csv").write_text("mine")
    good = write_csv(tmp_path / "good.csv", tickets(1))
    cases = [
        (write_csv(tmp_path / "a.csv", [{"txt": "a"}]), "out.csv", "no column text.*Did you mean txt.*--prompt"),
        (write_jsonl(tmp_path / "a.jsonl", [{"txt": "a"}] * 2), "out.csv", "no row of .* line 1: .*Did you mean txt"),
        (write_csv(tmp_path / "b.csv", [{"text": "a", "Prediction": "b"}]), "out.csv", "column Prediction.*--column"),
        (tmp_path / "ragged.csv", "out.csv", "line 3: 3 cells"),
        (tmp_path / "latin.csv", "out.csv", "or set --encoding"),
        (tmp_path / "empty.csv", "out.csv", "has no rows"),
        (good, "taken.csv", "already exists"),
        (good, "out.xlsx", "--out must end in"),
    ]
    for source, name, message in cases:
        with pytest.raises(InputError, match=message):
            predicted(run.folder, source, name)
    for flag, message in (("--split", "because FILE is a file"), ("--image-folder", "trained without images")):
        with pytest.raises(InputError, match=f"^{flag} would be ignored.*{message}"):
            predicted(run.folder, good, "out.csv", flag, tmp_path)
    assert (tmp_path / "taken.csv").read_text() == "mine"
    assert not [*tmp_path.glob("out.*"), *tmp_path.glob(".*")]


def test_a_labelled_file_is_labelled_again_under_another_name(run, tmp_path):
    predicted(run.folder, write_csv(tmp_path / "new.csv", tickets(2)), "first.csv")
    row = predicted(run.folder, tmp_path / "first.csv", "second.csv", "--column", "again")[0]
    assert list(row)[2:] == ["prediction", "probability", "again", "again_probability"]


def test_a_stopped_job_goes_on_and_refuses_changed_rows_or_settings(run, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "BATCH_ROWS", 8)
    source = write_csv(tmp_path / "new.csv", tickets(30))
    whole, add, predict, asked = (
        predicted(run.folder, source, "whole.jsonl"),
        Journal.add,
        labeller.Labeller.predict,
        [],
    )

    def add_and_interrupt(journal, *arguments):
        add(journal, *arguments)
        if journal.count == 11:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", add_and_interrupt)
        result = command("predict", run.folder, source, "--out", tmp_path / "out.jsonl")
    kept = len((journal := tmp_path / ".out.jsonl.progress").read_text().splitlines()) - 1
    assert (result.exit_code, 11 <= kept <= 16, (tmp_path / "out.jsonl").exists()) == (1, True, False)
    assert f"with {kept} of 30 rows kept" in result.stderr
    journal.write_text(journal.read_text() + '["cut sh')

    with pytest.raises(InputError, match="other weights or settings"):
        predicted(run.folder, source, "out.jsonl", "--system", "Other")
    with pytest.raises(InputError, match="changed at line 2"):
        predicted(run.folder, write_csv(tmp_path / "other.csv", tickets(30)[1:]))
    monkeypatch.setattr(labeller.Labeller, "predict", lambda *given: asked.append(given) or predict(*given))
    assert predicted(run.folder, source) == [row | {"probability": pytest.approx(row["probability"])} for row in whole]
    assert (len(asked), journal.exists()) == (30 - kept, False)


def test_an_export_with_no_stored_prompt_works_once_it_is_given_one(run, tmp_path):
    command("export", run.folder, tmp_path / "old")
    (tmp_path / "old/sapwood.json").unlink()
    source = write_csv(tmp_path / "new.csv", tickets(4))
    with pytest.raises(InputError, match=r"doesn't hold its prompt.*--prompt"):
        predicted(tmp_path / "old", source)
    flags = "--prompt", "T: {text}", "--system", 'Sort it, as in {{"a": 1}}.', "--choice", "y", "--choice", "n"
    given, stored = predicted(tmp_path / "old", source, "a.jsonl", *flags), predicted(run.folder, source)
    assert [row["probability"] for row in given] == pytest.approx([row["probability"] for row in stored], abs=1e-5)


def test_a_run_whose_prompts_are_made_by_code_is_refused(run, tmp_path, request):
    source = write_csv(tmp_path / "new.csv", tickets(1))
    config = shutil.copytree(run.folder, tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace("name: dataset", "name: /gone/env.py:Mine"))
    with pytest.raises(InputError, match=r"made by code.*--prompt"):
        predicted(config.parent, source)
    with pytest.raises(InputError, match="action policy"):
        predicted(request.path.parents[1] / "promises/format_1/control", source)


@pytest.mark.slow
def test_a_supervised_run_is_asked_in_each_form_of_its_data(config_of, tmp_path, monkeypatch):
    data = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": f"Q{i}", "completion": "no"} for i in range(8)])
    run = sapwood.train(config_of(f"env={{name: supervised, path: '{data}'}}", "loop={iterations: 1, group_size: 1}"))
    user, reply = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "secret"}
    forms = [{"prompt": "Q"}, {"prompt": "Q", "completion": "secret"}, {"instruction": "Q"}, {"messages": [user]}]
    forms += [{"messages": [user, reply]}, {"conversations": [{"from": "human", "value": "Q"}]}]
    rows = predicted(run.folder, write_jsonl(tmp_path / "new.jsonl", forms), "out.jsonl", "--max-tokens", 5)

    sampler = SavedModel.find(run.folder).sampler()
    prompt = sampler.model.tokenizer.apply_chat_template([user], add_generation_prompt=True)["input_ids"]
    (expected,) = tiny.sample(sampler, prompt, max_tokens=5, temperature=0)
    assert rows == [
        x | {"prediction": expected.text, "prediction_error": "the reply was cut off at 5 tokens"} for x in forms
    ]


def test_thinking_is_in_neither_the_prediction_nor_its_probability(config_of, tmp_path):
    folder = templates.save_model("qwen3", tmp_path / "model")
    settings = f"model.name={folder}", "env.choices=[y, n]", "sampling={max_new_tokens: 40, thinking_budget: 12}"
    data = write_csv(tmp_path / "rows.csv", [{"prompt": f"Q{i}", "answer": "n"} for i in range(4)])
    run = sapwood.train(config_of(*settings, "loop.iterations=1"))
    (episode,) = run.rollouts.read(1, "eval")
    thought, _, answer = episode["calls"][0]["text"].partition("</think>")
    row = predicted(run.folder, data)[episode["task"]]
    assert (bool(thought.strip()), row["prediction"]) == (True, answer.strip())
    assert 0.5 <= row["probability"] < 1  # the likelier of two. With the thought's tokens it would be near 0.


@pytest.mark.slow
def test_images_are_read_at_the_size_of_training(config_of, folder_of, tmp_path, monkeypatch):
    for number in range(8):
        PIL.Image.fromarray(tiny.picture(number)).save(tmp_path / f"{number}.png")
    data = write_csv(tmp_path / "rows.csv", [{"photo": f"{number}.png", "answer": "no"} for number in range(8)])
    own = f"model.name={folder_of('idefics3')}", "model.image_size=32", "env.image=photo", "env.prompt=Bright?"
    run = sapwood.train(config_of(*own, "loop.iterations=1"))
    command("export", run.folder, tmp_path / "merged", "--merge")
    (tmp_path / "7.png").unlink()
    from_run, from_export = predicted(run.folder, data), predicted(tmp_path / "merged", data, "export.jsonl")
    assert [row["probability"] for row in from_export] == pytest.approx([x["probability"] for x in from_run], abs=1e-4)
    assert len({row["probability"] for row in from_run}) == 8
    assert "7.png" in from_export[7]["prediction_error"]

    monkeypatch.setattr(Journal, "discard", lambda _: None)
    predicted(run.folder, data, "again.jsonl")
    data.with_name("again.jsonl").unlink()
    (other := tmp_path / "other").mkdir()
    shutil.copy(tmp_path / "0.png", other)
    with pytest.raises(InputError, match="other weights or settings"):
        predicted(run.folder, data, "again.jsonl", "--image-folder", other)
