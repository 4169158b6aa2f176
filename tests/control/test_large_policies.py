"""What the learner does for a large policy: micro-batches, a shared reference, small checkpoints, FSDP and the plan."""

import asyncio
import copy
import json
import math
import runpy
import struct
from pathlib import Path

import pytest
import torch
from control import tiny_pi
from safetensors.torch import load_file
from toys import Table, toy
from typer.testing import CliRunner

import sapwood
from sapwood.cli.checkup import print_fit
from sapwood.cli.main import app
from sapwood.cluster.rollout_workers import _snapshot_device
from sapwood.commands.policy_fit import policy_fit
from sapwood.control.decisions import Scorer
from sapwood.control.optimizer import AdamSettings, FlatAdam
from sapwood.control.reference import Reference
from sapwood.control.setup import ControlSetup
from sapwood.core.records import Share
from sapwood.engine.parallel.process_group import SINGLE_PROCESS, ProcessGroup
from sapwood.runs.saved_model import SavedModel

STARTER = Path(__file__).parents[2] / "configs/control/pi05_libero.yaml"


def weights(run):
    return load_file(SavedModel.find(run.folder).checkpoint / "policy.safetensors")


def column(run, name):
    return [row[name] for row in run.metrics()]


def test_micro_batches_give_the_update_of_whole_substeps(config_of, tmp_path):
    settings = "control.horizon=7", "loop.beta_kl=0.1", "loop.entropy_coef=0.01"
    whole = sapwood.train(config_of(*settings))
    cut = sapwood.train(config_of(*settings, "control.micro_batch_size=3", f"output_dir={tmp_path / 'cut'}"))
    torch.testing.assert_close(weights(cut), weights(whole), atol=1e-6, rtol=0)
    for name in ("loss", "grad_norm", "entropy", "value_loss", "kl", "updates"):
        assert column(cut, name) == pytest.approx(column(whole, name), rel=1e-3, abs=1e-6)


def test_no_pass_of_an_update_is_larger_than_a_micro_batch(config_of, batches, monkeypatch):
    sizes, score = [], Scorer.score
    monkeypatch.setattr(
        Scorer, "score", lambda self, part, *x: sizes.append(len(part.actions)) or score(self, part, *x)
    )
    batches(config_of("control={horizon: 7, micro_batch_size: 3}", "loop.epochs=1"))
    assert sizes == [3, 3, 3, 3, 2, 2, 3, 3, 1, 3, 3, 1]  # 14 values, 2 of final states, and two substeps of 7


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("size", [None, 1, 2, 5])
def test_ranks_make_equally_many_passes_and_take_each_row_once(ranks, size):
    def parts_of(rank, rows):
        group = ProcessGroup()
        group.share = Share(rank, ranks)
        return [range(rows)[part] for part in Scorer(None, None, group, size, True).micro_batches(rows)]

    for rows in range(1, 24):
        found = [parts_of(rank, rows) for rank in range(ranks)]
        assert {len(own) for own in found} == {math.ceil(rows / ranks / (size or rows))}
        assert sorted(row for own in found for part in own for row in part) == list(range(rows))
        assert max(len(part) for own in found for part in own) <= (size or rows)


def test_the_critics_own_learning_rate_and_adams_settings_are_torchs():
    torch.manual_seed(0)
    ours = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3) for name in ("actor", "value_head", "tail")})
    theirs = copy.deepcopy(ours)
    adam = FlatAdam(ours, AdamSettings(0.1, 0.5, beta2=0.95, eps=1e-8, critic_scale=20), SINGLE_PROCESS)
    groups = [{"params": x.parameters(), "lr": 0.2 if name == "value_head" else 0.01} for name, x in theirs.items()]
    plain = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1)
    for inputs in torch.randn(4, 2, 3):
        for row in inputs:
            adam.accumulate(torch.nn.Sequential(*ours.values())(row).square().sum())
        torch.nn.Sequential(*theirs.values())(inputs).square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5).item()
        assert adam.step(0.01) == pytest.approx(norm, rel=1e-4)
        plain.step()
        plain.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_critics_learning_rate_is_refused_without_a_critic(config_of):
    with pytest.raises(sapwood.InputError, match="critic_learning_rate would be ignored: grpo has no critic"):
        config_of("control.critic_learning_rate=0.1", "loop.advantage=grpo")
    policy = {"name": f"{Table.__init__.__code__.co_filename}:Table", "values": [0, 0, 0, 0]}
    with pytest.raises(sapwood.InputError, match="needs a module named critic or value_head, and Table has none"):
        sapwood.train(config_of("control.critic_learning_rate=0.1", policy=policy))


def test_the_reference_is_the_starting_policy_and_copies_no_frozen_weight():
    policy = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.BatchNorm1d(2))
    start, reference = copy.deepcopy(policy.state_dict()), Reference(policy)
    policy(torch.randn(5, 2))
    policy[1].weight.data += 1
    trained = copy.deepcopy(policy.state_dict())
    with reference.swapped_in():
        torch.testing.assert_close(policy.state_dict(), start, atol=0, rtol=0)
    torch.testing.assert_close(policy.state_dict(), trained, atol=0, rtol=0)
    assert not any(name.startswith("0.") for name in reference._start)


@pytest.fixture
def pi_config(config_of, tmp_path):
    shape = {"cameras": ["observation.image"], "state_size": 2, "action_size": 2, "max_action_dim": 2}
    statistics = {"action": {"mean": [200.0] * 2, "std": [100.0] * 2}}
    tiny_pi.write_pi(tmp_path / "pi", statistics=statistics, normalization="MEAN_STD", chunk_size=1, **shape)
    policy = {"name": "pi05", "model": str(tmp_path / "pi"), "instruction": "open the drawer", "steps": 2}
    return lambda *overrides: config_of(*overrides, env=toy("Match", sees="both", does="box"), policy=policy)


def test_only_trained_tensors_are_sent_to_rollout_workers_and_saved(pi_config, tmp_path):
    setup = ControlSetup(pi_config("cluster={}"))
    asyncio.run(setup.open())
    (learner := setup.new_learner()).save(tmp_path)
    sent = learner.snapshot().policy
    assert sent.keys() == load_file(tmp_path / "policy.safetensors").keys()
    assert any(".dit." in name for name in sent) and not any(".vlm." in name for name in sent)


def test_a_rollout_worker_puts_a_snapshots_unfinished_episodes_with_its_rollouts(pi_config, config_of, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    on_gpu = "model.device=cuda", "cluster={}"
    assert (_snapshot_device(pi_config(*on_gpu)), _snapshot_device(config_of(*on_gpu))) == ("cpu", "cuda")


def test_the_plan_says_that_it_leaves_out_a_rollout_workers_copy(pi_config, capsys):
    config = pi_config("cluster={}")
    print_fit(policy_fit(config, 10**9), config)
    assert "second copy in a rollout worker" in " ".join(capsys.readouterr().out.split())


def test_a_large_policy_takes_a_gpu_by_default_and_only_it_takes_fsdp(pi_config, config_of):
    assert (pi_config("cluster.fsdp=true").model.device, config_of().model.device) == ("auto", "cpu")
    for make, layout in (config_of, "cluster.fsdp=true"), (pi_config, "cluster.tensor_parallel=2"):
        with pytest.raises(sapwood.InputError, match="Of action policies, only a large one"):
            make(layout)


@pytest.mark.slow
def test_a_sharded_run_resumes_on_another_number_of_ranks_and_on_none(pi_config, tmp_path):
    """Substeps of 5 rows leave a rank with no row, and the widths don't divide by 3."""
    settings = "control={horizon: 5, micro_batch_size: 1}", "loop.beta_kl=0.1", "control.critic_learning_rate=1e-3"
    alone = sapwood.train(pi_config(*settings, "loop.iterations=4", f"output_dir={tmp_path / 'alone'}"))
    cluster = "cluster.fsdp=true", "cluster.component_placement={actor: '0:0-2', rollout: 0}"
    sapwood.train(pi_config(*settings, *cluster))
    sapwood.resume(tmp_path / "run", ["loop.iterations=3", "cluster.component_placement.actor=0:0-1"])
    run = sapwood.resume(tmp_path / "run", ["loop.iterations=4", "cluster=null"])
    for name in ("reward", "grad_norm", "loss", "kl"):
        assert column(run, name) == pytest.approx(column(alone, name), rel=1e-3, abs=1e-5)
    torch.testing.assert_close(weights(run), weights(alone), atol=1e-4, rtol=0)


@pytest.fixture
def published_starter(tmp_path, monkeypatch):
    """The overrides for π0.5 at its published size, with a sparse file for its weights and a stand-in for LIBERO."""

    def write_header(shapes, path):
        header, end = {}, 0
        for name, shape in shapes.items():
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
        with path.open("wb") as file:
            text = json.dumps(header).encode()
            file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)

    save_file = tiny_pi.save_file
    monkeypatch.setattr(tiny_pi, "random_weights", lambda shapes, *_: shapes)
    monkeypatch.setattr(tiny_pi, "save_file", lambda x, to: (write_header if to.stem == "model" else save_file)(x, to))
    tiny_pi.write_pi(tmp_path / "pi", "pi05", tiny_pi.PUBLISHED, empty_cameras=1)
    runpy.run_path(str(Path(__file__).with_name("libero_stand_in.py")))["write"](tmp_path / "package")
    monkeypatch.syspath_prepend(tmp_path / "package")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "package"), prepend=":")
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    return [f"policy.model={tmp_path / 'pi'}", f"env.assets={tmp_path / 'package/assets'}"]


@pytest.mark.slow
def test_the_pi05_starter_fits_80_gb_and_the_remedy_fits_a_smaller_card(published_starter):
    fit = policy_fit(config := sapwood.load_config(STARTER, published_starter), 80 * 10**9)
    assert fit.fits and (fit.environments, fit.micro_batch_size) == (64, 64)
    assert fit.footprint.frozen_bytes == pytest.approx(2 * 2.82e9, rel=0.01)
    assert fit.footprint.trained_parameters == pytest.approx(433e6, rel=0.01)
    small = policy_fit(config, 16 * 10**9)
    assert not small.fits
    assert policy_fit(sapwood.load_config(STARTER, published_starter + small.remedies(config)), small.free).fits


@pytest.mark.parametrize(
    ("card", "code", "words"), [(80, 0, "It fits"), pytest.param(8, 1, "train fewer weights", marks=pytest.mark.slow)]
)
def test_check_prints_a_policys_plan(published_starter, card, code, words):
    result = CliRunner().invoke(app, ["check", str(STARTER), *published_starter, "--gpu-gb", str(card)])
    assert (result.exit_code, words in " ".join(result.output.split())) == (code, True), result.output
