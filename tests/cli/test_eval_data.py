"""`sapwood eval --data`: a run's scores on another file."""

import pytest
from typer.testing import CliRunner

from sapwood import InputError, OfflineEvaluator, train
from sapwood.cli.main import app
from sapwood.runs.account import Account

NEW = [{"prompt": f"Query {i}?", "answer": "no" if i < 3 else "yes"} for i in range(5)]


def write(path, rows):
    path.write_text("prompt,answer\n" + "".join(f"{row['prompt']},{row['answer']}\n" for row in rows))
    return str(path)


def files_of(run):
    return {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()}


def test_all_rows_are_scored_but_those_trained_on_and_the_runs_own_scores_stay(config_of, tmp_path, caplog):
    run = train(config_of("loop={iterations: 12, learning_rate: 3e-3}", "eval.max_tasks=1", "checkpoint.every_steps=0"))
    before, scores = files_of(run), Account.of(run).scores
    own = [{"prompt": f"Question {i}?", "answer": "no"} for i in range(8)]  # six were trained on, and two held out
    result = CliRunner().invoke(app, ["eval", str(run.folder), "--data", write(tmp_path / "new.csv", NEW + own)])
    assert result.exit_code == 0 and "Scores on new.csv" in result.output
    assert "6 of the 13 rows of new.csv (such as line" in result.output + caplog.text
    lines = [line.split() for line in result.output.splitlines()]
    assert ["12", "0.714"] in [line[:2] for line in lines]  # it always says no, which is right for 5 of the 7
    assert ["yes", "·", "2"] in lines and ["no", "·", "5"] in lines
    assert "2 of 7 held-out tasks never succeeded, in 1 evaluation." in result.output and "Query 3?" in result.output

    after = files_of(run)
    assert {path: after[path] for path in before} == before
    assert sorted(path.suffix for path in after.keys() - before.keys()) == [".csv", ".png"]
    assert {path.parent for path in after.keys() - before.keys()} == {run.folder / "eval/data"}
    assert Account.of(run).scores == scores and not Account.of(run).notes[1:]


@pytest.mark.slow
def test_a_run_that_held_nothing_out_is_scored_on_a_file_or_on_rows(config_of, tmp_path):
    run = train(config_of("env.holdout=0", "loop.iterations=1"))
    with pytest.raises(InputError, match="Give it a file with --data"):
        OfflineEvaluator(run.folder)
    on_file, on_rows = (OfflineEvaluator(run.folder, data=x) for x in (write(tmp_path / "${a}.csv", NEW), NEW))
    assert on_file.evaluate() == (rows := on_rows.evaluate()) and [row["episodes"] for row in rows] == [5, 5]
    fewer = OfflineEvaluator(run.folder, ["eval.max_tasks=2"], data=tmp_path / "${a}.csv")
    assert fewer.evaluate()[0]["episodes"] == 2 and fewer.csv_path != on_file.csv_path
    with pytest.raises(InputError, match=r"env\.test_path would be ignored, because --data"):
        OfflineEvaluator(run.folder, ["env.test_path=other.csv"], data=NEW)
    with pytest.raises(InputError, match=r"line 2: the answer 'maybe' is not one of env\.choices"):
        OfflineEvaluator(run.folder, data=write(tmp_path / "odd.csv", [{"prompt": "a", "answer": "maybe"}]))


@pytest.mark.slow
def test_the_runs_own_test_file_gives_its_own_scores_and_an_earlier_runs_rows_are_left_out(config_of, tmp_path):
    first = train(config_of("env.holdout=0", "loop={iterations: 1, batch_size: 8}"))
    rows = [{"prompt": "Other?", "answer": "yes"}, {"prompt": "Question 1?", "answer": "no"}]
    paths = {"env.path": write(tmp_path / "second.csv", NEW), "env.test_path": write(tmp_path / "test.csv", rows)}
    run = train(config_of(paths, {"output_dir": str(tmp_path / "second"), "model.init_from": str(first.folder)}))
    evaluator = OfflineEvaluator(run.folder, data=paths["env.test_path"])
    assert evaluator.provenance.leak.startswith("1 of the 2 held-out tasks had been trained on")
    last = evaluator.evaluate()[-1]
    assert last["episodes"] == 1 and run.evaluations()[-1].items() <= last.items()


def test_an_environment_with_no_file_is_refused(config_of):
    run = train(config_of("env={name: arithmetic, count: 8}", "loop.iterations=1", "eval.every_steps=0"))
    with pytest.raises(InputError, match="its environment, arithmetic, has no test_path option"):
        OfflineEvaluator(run.folder, data=NEW)
