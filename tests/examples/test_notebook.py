"""Training in a real Jupyter kernel, and what it shows."""

import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import tiny
from nbclient import NotebookClient

import sapwood
from sapwood.runs.run_folder import Run

NOTEBOOK = Path(__file__).parents[2] / "examples/triage.ipynb"


def executed(notebook, folder, **options):
    """The outputs of each cell of code. The kernel's sockets are files."""
    client = NotebookClient(notebook, resources={"metadata": {"path": folder}}, timeout=300, **options)
    client.create_kernel_manager().transport = "ipc"
    return [cell.outputs for cell in client.execute().cells if cell.cell_type == "code"]


def shown(outputs):
    return [output["data"]["text/html"] for output in outputs if "data" in output]


@pytest.fixture(autouse=True)
def tiny_default_model(folder_of, tmp_path, monkeypatch):
    shutil.copytree(folder_of("llama"), tmp_path / tiny.REAL_MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))


def short_notebook():
    notebook = nbformat.read(NOTEBOOK, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    for cell in notebook.cells:
        cell.source = cell.source.replace('30, "batch_size": 16', '2, "batch_size": 2')
    return notebook


def test_the_notebook_trains_with_a_progress_bar_and_shows_its_run(tmp_path):
    notebook = short_notebook()
    notebook.cells = [
        cell for cell in notebook.cells if "\n!" not in cell.source
    ]  # each command takes seconds to start
    bar, summary = shown(executed(notebook, tmp_path)[1])
    (run,) = map(Run, Path("runs").iterdir())
    assert '<progress value="2" max="2"' in bar
    assert "Finished at step 2." in summary and '<img src="data:image/png;base64,' in summary
    assert ">Ticket: The shop " in summary
    assert f">{run.evaluations()[-1]['reward_mean']:.3f} (" in summary


@pytest.mark.slow
def test_the_whole_notebook_exports_a_model_that_labels_new_rows(tmp_path):
    executed(short_notebook(), tmp_path)
    labels = pd.read_csv(next(Path("runs").glob("*-model.csv")))
    assert len(labels) == 2 and set(labels["prediction"]) <= {"yes", "no"}


@pytest.mark.slow
def test_interrupting_the_kernel_saves_and_a_rerun_cell_resumes(tmp_path):
    cells = [
        """
import os, signal, sapwood
env = {"name": "arithmetic", "reward": lambda completion, row: len(completion)}
config = {"output_dir": "run", "env": env, "loop": {"iterations": 50, "batch_size": 2}, "eval": {"every_steps": 0}}
sapwood.train(config, on_step=lambda line: line["step"] == 2 and os.kill(os.getpid(), signal.SIGINT))
""",
        'sapwood.resume("run", {"env.reward": lambda completion, row: len(completion), "loop.iterations": 4})',
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    stopped, resumed = executed(notebook, tmp_path, allow_errors=True)
    assert stopped[-1]["ename"] == "KeyboardInterrupt"
    assert "Stopped, with step 2 saved. To go on: sapwood.resume(" in shown(stopped)[0]
    assert "Finished at step 4." in shown(resumed)[1]
    assert len(Run("run").provenance().periods) == 1


def test_a_runs_html_keeps_text_as_text_and_a_script_is_shown_nothing(capsys):
    rows = [{"prompt": f"<script>alert({n})</script>", "answer": "<b>"} for n in range(4)]
    env, loop = {"rows": rows, "choices": ["<b>", "<i>"]}, {"iterations": 1, "batch_size": 1}
    page = sapwood.train({"output_dir": "<run>", "env": env, "loop": loop})._repr_html_()
    assert "&lt;script&gt;alert(" in page and "&lt;run&gt;" in page
    assert not any(tag in page for tag in ("<script", "<run", "<i>"))
    assert capsys.readouterr().out == ""
