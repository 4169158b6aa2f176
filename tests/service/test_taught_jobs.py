"""Submitted jobs that have a warm start or a teacher."""

import base64

import pytest
from servers import KEY, service
from typer.testing import CliRunner

from sapwood import InputError, RLJob, train
from sapwood.cli.main import app
from sapwood.config.permissions import Permissions
from sapwood.service.submission import Submission, accept

ROWS = b"prompt,answer\n" + b"".join(b"Question %d?,no\n" % i for i in range(8))


def submit(folder, sections, models=("some/model",), **granted):
    data = {"name": "rows.csv", "base64": base64.b64encode(ROWS).decode()}
    submission = Submission(config={"env": {"name": "dataset"}} | sections, data=data)
    return accept(submission, folder, Permissions(models, **granted), 10**6)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"teacher": {"name": "other/model"}}, "doesn't offer the model other/model"),
        ({"teacher": {"init_from": "runs/expert"}}, "--allow-files"),
        ({"warm_start": {"source": "samples", "batch_size": 4096, "group_size": 4096}}, "warm_start_episodes=N"),
        pytest.param({"teacher": {"hint": "{note}"}}, "teacher.hint needs {note}", marks=pytest.mark.slow),
        pytest.param({"warm_start": {"reply": "{note}"}}, "warm_start.reply needs {note}", marks=pytest.mark.slow),
    ],
)
def test_a_job_is_refused_before_it_is_queued(tmp_path, sections, message):
    with pytest.raises(InputError, match=message):
        submit(tmp_path, sections)


@pytest.mark.slow
def test_a_run_as_a_teacher_needs_its_base_model_to_be_offered(config_of, folder_of, tmp_path):
    sections = {"teacher": {"init_from": str(train(config_of("loop.iterations=1")).folder)}}
    with pytest.raises(InputError, match="doesn't offer the model"):
        submit(tmp_path, sections, files=True)
    base = str(folder_of("llama"))
    assert submit(tmp_path, sections, ("some/model", base), files=True).teacher.name == base


@pytest.mark.slow
def test_a_job_whose_steps_have_no_reward_shows_none(folder_of, tmp_path, monkeypatch):
    (tmp_path / "rows.csv").write_bytes(ROWS + b"Question 8?,yes\nQuestion 9?,yes\n")
    env = "env: {name: dataset, path: rows.csv, choices: auto}"
    (tmp_path / "job.yaml").write_text(f"{env}\nwarm_start: {{steps: 2}}\nloop: {{iterations: 0}}")
    monkeypatch.setenv("SAPWOOD_API_KEY", KEY)
    with service(tmp_path / "service", "--model", str(folder_of("llama"))) as served:
        (job := RLJob.from_config(tmp_path / "job.yaml", served.url)).submit()
        status = job.poll_until_complete(timeout=200, interval=0.2)
        listed = CliRunner().invoke(app, ["jobs", "list", "--server", served.url]).stdout
    assert (status["status"], status["progress"]["total_steps"], status["final_reward"]) == ("succeeded", 2, None)
    assert "2/2" in listed and "0.000" not in listed
