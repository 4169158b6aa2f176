"""What the engine plans for a GPU's memory, on the meta device, and what `sapwood check` says of it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from typer.testing import CliRunner

import sapwood
from sapwood.cli.main import app
from sapwood.commands.fit import fit_on_card
from sapwood.config.saving import config_to_yaml
from sapwood.engine.backends.memory import MemoryPlan
from sapwood.engine.model import device

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
QWEN3_8B = {"vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960}


@pytest.mark.slow
def test_the_long_job_is_planned_well_for_80_gb_and_a_4b_model_fits_24():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, BENCHMARKS / "gpu_plan.py"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    small, *_, large = done.stdout.splitlines()
    small, large = json.loads(small[small.index("{") :]), json.loads(large)
    assert large["samples_at_once"] >= 150 and large["training_ops_per_layer"] <= 130
    for found, card in (small, 24), (large, 80):
        assert found["tokens_computed"] == found["sampler_tokens_computed"] == found["tokens_distinct"]
        assert found["decode_host_reads"] == 1 and found["tokens_recomputed"] < 0.1 * found["tokens_distinct"]
        assert 0.75 * card < min(found["sampling_peak_gb"], found["update_peak_gb"])
        assert max(found["sampling_peak_gb"], found["update_peak_gb"]) < 0.97 * card


@pytest.fixture(scope="module")
def outline(tmp_path_factory):
    """A model folder of Qwen3-8B's shape, with no weights."""
    transformers.Qwen3Config(**QWEN3_8B).save_pretrained(folder := tmp_path_factory.mktemp("outline"))
    tiny.make_tokenizer().save_pretrained(folder)
    return f"model.name={folder}", "model.lora_rank=16", "sampling.max_new_tokens=2000", "loop.batch_size=32"


@pytest.mark.parametrize(
    ("overrides", "card", "remedies"),
    [
        ([], 6, []),
        pytest.param([], 16, ["model.quantization=nf4"], marks=pytest.mark.slow),
        pytest.param(["model.lora_rank=0"], 80, ["model.lora_rank=16"], marks=pytest.mark.slow),
        pytest.param(
            ["model.dtype=float32", "model.kv_cache_gb=0.1"],
            24,
            ["model.kv_cache_gb=auto", "model.dtype=bfloat16"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ["sampling.max_new_tokens=30000"],
            24,
            ["model.gradient_checkpointing=true", "model.max_seq_length"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_job_that_does_not_fit_is_told_what_would(config_of, outline, overrides, card, remedies):
    fit = fit_on_card(config_of(*outline, *overrides), card)
    assert not fit.fits and [x.partition("=")[0] if "seq" in x else x for x in fit.remedies()] == remedies
    assert not remedies or fit_on_card(config_of(*outline, *overrides, *fit.remedies()), card).fits


def test_a_supervised_job_is_estimated_by_its_answers_and_their_reasoning(config_of, outline, tmp_path):
    rows = [{"prompt": "Q", "completion": "x" * n, "reasoning_content": "y" * 2 * n} for n in (9, 4_000)]
    (tmp_path / "chats.json").write_text(json.dumps(rows))
    config = sapwood.load_config({"env": {"name": "supervised", "path": str(tmp_path / "chats.json")}}, outline[:2])
    fit = fit_on_card(config, 24)
    assert not fit.fits and 12_000 < fit.job.reply < 12_020


def check(config, tmp_path, *flags):
    (tmp_path / "job.yaml").write_text(config_to_yaml(config))
    done = CliRunner().invoke(app, ["check", str(tmp_path / "job.yaml"), *flags])
    return done.exit_code, " ".join(done.output.split())


def test_check_says_whether_a_job_fits_a_card_that_is_not_here(config_of, outline, tmp_path):
    code, shown = check(config_of(*outline), tmp_path, "--gpu-gb", "80")
    assert code == 0 and "It fits" in shown and "Weights 16.4 GB" in shown  # 8.19 billion, in bf16
    assert "of a batch's 192 samples at once" in shown and "Reward" not in shown


LAYER = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12_288)
NORMS, EMBEDDING = 2 * 4096 + 2 * 128, 151_936 * 4096
ALL_WEIGHTS = (
    "model.lora_rank=0",
    "cluster.component_placement.actor=0-7",
    "engine={name: vllm, url: 'http://127.0.0.1:1'}",
)


def test_check_gives_each_ranks_memory_for_a_layout(config_of, outline, tmp_path):
    layout = "cluster={backend: megatron, tensor_parallel: 2, pipeline_parallel: 2}"
    code, shown = check(config_of(*outline, *ALL_WEIGHTS, layout), tmp_path, "--gpu-gb", "80")
    held = 18 * (LAYER // 2 + NORMS) + EMBEDDING // 2
    assert code == 0 and "8 actors: tensor 2 x pipeline 2 x data 2" in shown
    assert all(f"{ranks} {held / 1e6:,.0f}M {16 * held / 1e9:.1f} GB" in shown for ranks in ("0-3", "4-7"))


@pytest.mark.slow
def test_a_layout_counts_a_reference_and_says_what_would_fit(config_of, outline, tmp_path):
    config = config_of(
        *outline,
        *ALL_WEIGHTS,
        "cluster={fsdp: true, tensor_parallel: 2}",
        "loop.beta_kl=0.1",
        "model.token_budget=8192",
    )
    held = (36 * (LAYER // 2 + NORMS) + EMBEDDING + 4096) // 4
    assert {(rank.parameters, rank.state) for rank in fit_on_card(config, 80).ranks} == {(held, 18 * held)}
    code, shown = check(config, tmp_path, "--gpu-gb", "60")
    remedy = re.search(r"(model.gradient_checkpointing=true) (model.token_budget=\d+)", shown).groups()
    assert code == 1 and check(config, tmp_path, "--gpu-gb", "60", *remedy)[0] == 0


def test_on_a_gpu_check_stops_before_it_reads_weights_that_do_not_fit(config_of, outline, tmp_path, monkeypatch):
    choose = device.choose_device
    monkeypatch.setattr(device, "choose_device", lambda name: torch.device("cuda") if name == "auto" else choose(name))
    monkeypatch.setattr(device, "free_bytes", lambda device: 15 * 10**9)
    code, shown = check(config_of(*outline, "model.device=auto", "model.dtype=bfloat16"), tmp_path)
    assert code == 1 and "It doesn't fit" in shown and "model.quantization=nf4" in shown


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3_5_moe", "gpt_oss", "idefics3"])
def test_the_estimate_has_the_sizes_of_the_loaded_model(config_of, folder_of, model_of, architecture):
    estimated = fit_on_card(config_of(f"model.name={folder_of(architecture)}"), 1).job.plan
    measured = MemoryPlan.of(model_of(architecture, dtype="bfloat16", fast_paths=False).backend)
    assert vars(estimated) == vars(measured) | {"activation_bytes": pytest.approx(measured.activation_bytes, rel=0.03)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["cluster.fsdp=true"], "needs the number of actors"), (["model.share_prefixes=false"], "can't be estimated")],
)
def test_a_job_that_cannot_be_estimated_is_refused(config_of, overrides, message):
    with pytest.raises(sapwood.InputError, match=message):
        fit_on_card(config_of(*overrides), 80)


def test_weights_too_large_for_the_device_give_an_error_that_says_so(model_of, folder_of, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    folder_of("llama")
    monkeypatch.setattr(transformers.LlamaForCausalLM, "to", out_of_memory)
    with pytest.raises(sapwood.InputError, match=r"GB in float32, which is more than cpu has free.*cluster.fsdp"):
        model_of()
