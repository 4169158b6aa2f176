"""What a release stored opens, whole, in every later one. scripts/format_fixture.py wrote these samples."""

import shutil
from pathlib import Path

import pytest
import tinker
import torch
from format_fixture import MADE_IN
from peft import PeftModel
from servers import KEY, service
from tinker import types
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import sapwood
from sapwood.cli.main import app
from sapwood.config.saving import saved_form
from sapwood.runs.conditions import settings_digest
from sapwood.runs.run_folder import Run
from sapwood.text.envs.arithmetic import ArithmeticEnv


def copy_of(version, tmp_path):
    """As if it had been written here."""
    folder = shutil.copytree(Path(__file__).with_name(f"format_{version}"), tmp_path / "stored")
    for path in (*folder.rglob("config.yaml"), *folder.rglob("model.json")):
        path.write_text(path.read_text().replace(str(MADE_IN), str(folder)))
    return folder


@pytest.fixture(params=[1, pytest.param(2, marks=pytest.mark.slow)])
def stored(request, tmp_path):
    return copy_of(request.param, tmp_path)


def test_a_sharded_checkpoint_exports_scores_as_it_did_and_goes_on_in_one_process(tmp_path):
    run = Run(copy_of(2, tmp_path) / "sharded")
    scores = [row["reward_mean"] for row in run.evaluations()]
    assert [row["reward_mean"] for row in sapwood.OfflineEvaluator(run.folder).evaluate()] == pytest.approx(scores)
    assert CliRunner().invoke(app, ["export", str(run.folder), str(tmp_path / "out")]).exit_code == 0
    base, exported = (AutoModelForCausalLM.from_pretrained(x) for x in (tmp_path / "stored/model", tmp_path / "out"))
    steps = [(new - old).abs().max().item() for new, old in zip(exported.parameters(), base.parameters(), strict=True)]
    assert 0.02 < min(steps) <= max(steps) < 0.061  # two steps of Adam at a learning rate of 0.03
    assert [line["step"] for line in sapwood.resume(run.folder, ["loop.iterations=3", "cluster=null"]).metrics()] == [
        1,
        2,
        3,
    ]


def test_a_run_of_each_kind_scores_as_it_did_reports_and_goes_on(stored):
    for run in map(Run, (stored / "control", *stored.glob("service/jobs/*/run"))):
        lines, scores = run.metrics(), [row["reward_mean"] for row in run.evaluations()]
        assert [row["reward_mean"] for row in sapwood.OfflineEvaluator(run.folder).evaluate()] == pytest.approx(scores)
        assert [len(run.rollouts.read(step, "eval")) > 0 for step in (0, 2)] == [True, True]
        assert CliRunner().invoke(app, ["report", str(run.folder)]).exit_code == 0
        taken = []
        sapwood.resume(run.folder, ["loop.iterations=3"], on_step=taken.append)
        assert (run.metrics(), [line["step"] for line in taken]) == (lines + taken, [3])
    assert Run(stored / "control").identity().comparable_from == 0


def test_a_checkpoint_exports_its_trained_weights(stored):
    (run,) = stored.glob("service/jobs/*/run")
    assert CliRunner().invoke(app, ["export", str(run), str(stored / "out"), "--merge"]).exit_code == 0
    base, merged = (AutoModelForCausalLM.from_pretrained(stored / name) for name in ("model", "out"))
    tokens = torch.tensor([[3, 4, 5]])
    before = base(tokens).logits
    expected = PeftModel.from_pretrained(base, run / "checkpoints/step_000002")(tokens).logits
    torch.testing.assert_close(merged(tokens).logits, expected, atol=1e-4, rtol=0)
    assert (expected - before).abs().max() > 0.01


def test_a_service_lists_its_job_and_serves_and_trains_what_was_saved(stored):
    with service(stored / "service", "--model", stored / "model") as served:
        (job,) = served.client.get("/api/rl/jobs").json()["jobs"]
        assert (job["status"], job["step"], job["progress"]["total_rollouts"]) == ("succeeded", 2, 32)
        events = served.client.get(f"/api/rl/jobs/{job['job_id']}/events").json()["events"]
        assert [event["type"] for event in events] == ["queued", "started", "checkpoint", "succeeded"]
        path = "tinker://trained/weights/first"
        chat = {"model": path, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert served.client.post("/v1/chat/completions", json=chat).status_code == 200
        client = tinker.ServiceClient(base_url=served.url, api_key=KEY)
        inputs = {"target_tokens": [4, 5], "weights": [1.0, 1.0]}
        data = [types.Datum(model_input=types.ModelInput.from_ints([3, 4]), loss_fn_inputs=inputs)]
        trained = client.create_training_client_from_state_with_optimizer(path).result()
        fresh = client.create_lora_training_client(str(stored / "model"), rank=1).result()
        after, before = (x.forward(data, "cross_entropy").result().metrics["loss:sum"] for x in (trained, fresh))
        assert after < before


def test_an_option_that_a_later_version_adds_changes_no_fingerprint():
    def fingerprint(environment, **options):
        sapwood.register_env("growing")(environment)
        return saved_form(sapwood.load_config({"env": {"name": "growing", **options}, "output_dir": "run"}), False)

    class Old(ArithmeticEnv):
        def __init__(self, *, size: int = 1): ...

    class New(ArithmeticEnv):
        def __init__(self, *, size: int = 1, added: int = 2): ...

    assert fingerprint(Old, size=5) == fingerprint(New, size=5) != fingerprint(New, size=5, added=3)


def test_a_text_runs_scores_stay_comparable(request):
    (run,) = map(Run, request.path.with_name("format_1").glob("service/jobs/*/run"))
    config = sapwood.load_config(run.config_path, ["model.name=owner/name"])  # its paths are as they were
    assert settings_digest(config, run.identity().tasks) == run.identity().evaluation
