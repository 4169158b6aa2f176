"""Starting from a PEFT adapter made elsewhere, and going on from checkpoints in the layouts of older releases."""

import json
import shutil

import checkpoints
import pytest
import tiny
import torch
import transformers
import yaml
from engines import MockEngine
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import sapwood
from sapwood import AdamParams, InputError, Model, TrainingClient
from sapwood.cli.main import app
from sapwood.engine.model import lora_targets, pretrained
from sapwood.runs.saved_model import SavedModel

DATA = [tiny.next_token_datum([1, *range(20, 30)])]
QUERY_AND_VALUE = {"target_modules": ["q_proj", "v_proj"]}
slow = pytest.mark.slow


@pytest.fixture
def adapter(folder_of, tmp_path):
    checkpoints.save_peft_adapter(checkpoints.load(folder_of("llama")), tmp_path / "adapter", **QUERY_AND_VALUE)
    return tmp_path / "adapter"


def edit(folder, **keys):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def adapter_keys(checkpoint):
    return set(load_file(checkpoint / "adapter_model.safetensors"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "llama",
            QUERY_AND_VALUE | {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 9}},
        ),
        ("qwen3_moe", {"target_modules": "all-linear"}),
        pytest.param("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}, marks=slow),
        pytest.param("gpt_oss", QUERY_AND_VALUE | {"target_parameters": ["1.mlp.experts.down_proj"]}, marks=slow),
        pytest.param("qwen2", {"target_modules": ["up_proj", "lm_head"]}, marks=slow),
        pytest.param("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}, marks=slow),
        pytest.param("qwen3_5", QUERY_AND_VALUE, marks=slow),
    ],
)
def test_a_peft_adapter_is_the_start_and_the_reference(folder_of, model_of, tmp_path, family, settings):
    plain = checkpoints.save_peft_adapter(checkpoints.load(folder_of(family)), tmp_path, **settings)
    client = TrainingClient(model_of(family), lora_rank=8, lora_head=True, lora_experts=family != "gpt_oss")
    client.start_from(tmp_path)
    checkpoints.assert_same_logprobs(client, plain)
    before = client.forward_backward(DATA, "cross_entropy").logprobs
    client.optim_step(AdamParams(learning_rate=0.01))
    torch.testing.assert_close(client.forward(DATA, reference=True).logprobs, before)
    assert not torch.allclose(client.forward(DATA).logprobs[0], before[0])


def test_an_adapter_made_on_the_text_class_fits_the_whole_model(folder_of, model_of, tmp_path):
    text = transformers.AutoModelForCausalLM.from_pretrained(folder_of("qwen3_5"))
    plain = checkpoints.save_peft_adapter(text, tmp_path, target_modules="all-linear")
    (client := TrainingClient(model_of("qwen3_5"))).start_from(tmp_path)
    checkpoints.assert_same_logprobs(client, plain)


@slow
def test_pairs_on_a_tower_are_refused_only_if_they_were_trained(folder_of, model_of, tmp_path):
    client = TrainingClient(model_of("qwen3_5"))
    for is_untrained in True, False:
        base = checkpoints.load(folder_of("qwen3_5"))
        checkpoints.save_peft_adapter(
            base, tmp_path / str(is_untrained), target_modules="all-linear", init_lora_weights=is_untrained
        )
    client.start_from(tmp_path / "True")
    with pytest.raises(InputError, match=r"has model\.visual\."):
        client.start_from(tmp_path / "False")


@pytest.mark.parametrize("key", ["name", pytest.param("init_from", marks=slow)])
def test_a_run_starts_from_an_adapter_and_outlasts_it(config_of, folder_of, adapter, key):
    settings = config_of("loop.iterations=1", "loop.beta_kl=0.1").model_dump(mode="json")
    run = sapwood.train(settings | {"model": {key: str(adapter), "device": "cpu"}})
    model = run.saved_config()["model"]
    assert (model["name"], model["lora_rank"], model["lora_alpha"]) == (str(folder_of("llama")), 4, 6)
    start = checkpoints.with_adapter(checkpoints.load(folder_of("llama")), run.checkpoints_folder / "step_000000")
    expected = checkpoints.with_adapter(checkpoints.load(folder_of("llama")), adapter)
    torch.testing.assert_close(start(checkpoints.IDS).logits, expected(checkpoints.IDS).logits)
    shutil.rmtree(adapter)
    assert len(sapwood.resume(run.folder, ["loop.iterations=2"]).metrics()) == 2


def test_what_plain_lora_cannot_honour_is_refused_by_name(config_of, adapter):
    original = (adapter / "adapter_config.json").read_text()
    refused = {"use_dora": True, "peft_type": "IA3", "bias": "all", "modules_to_save": ["lm_head"], "r": 0}
    refused |= {"init_lora_weights": "pissa", "alora_invocation_tokens": [3], "task_type": "SEQ_CLS", "next_year": 1}
    for key, value in refused.items():
        edit(adapter, **{key: value})
        with pytest.raises(InputError, match=rf"adapter_config.json(:| has) {key}: "):
            config_of(f"model.init_from={adapter}")
        (adapter / "adapter_config.json").write_text(original)
    for override, message in ("model.lora_rank=0", "can't be 0"), (f"model.init_from={adapter}", "can't be set too"):
        with pytest.raises(InputError, match=message):
            config_of(f"model.name={adapter}", override)
    edit(adapter, base_model_name_or_path="/content/model")
    with pytest.raises(InputError, match="was made for /content/model, which is not here"):
        config_of(f"model.name={adapter}")


def test_an_adapter_that_does_not_fit_is_refused(model_of, adapter):
    model = model_of()
    for client, message in [
        (TrainingClient(model, lora_rank=2), "has rank 4 in .* so lora_rank can't be 2"),
        (TrainingClient(model, lora_attention=False), "lora_attention must be true"),
        (TrainingClient(model_of("qwen3")), "doesn't fit"),
    ]:
        with pytest.raises(InputError, match=message):
            client.start_from(adapter)
    with pytest.raises(InputError, match="is an adapter"):
        Model(adapter)
    file = adapter / "adapter_model.safetensors"
    save_file(load_file(file) | {"base_model.model.lm_head.weight": torch.ones(tiny.VOCAB, 32)}, file)
    with pytest.raises(InputError, match=r"has lm_head\.weight, which is not LoRA"):
        TrainingClient(model).start_from(adapter)
    file.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="can't be read"):
        TrainingClient(model).start_from(adapter)


@pytest.mark.parametrize("rank", [3, pytest.param(0, marks=slow)])
def test_a_checkpoint_of_the_text_class_goes_on_exactly(model_of, tmp_path, monkeypatch, rank):
    def step(client):
        client.forward_backward(DATA, "cross_entropy")
        client.optim_step(AdamParams(learning_rate=0.01))
        return client.forward(DATA).logprobs

    new = TrainingClient(model_of("qwen3_5"), lora_rank=rank)
    with monkeypatch.context() as patched:
        patched.setattr(pretrained, "is_vision_language", lambda config: False)
        step(old := TrainingClient(model_of("qwen3_5"), lora_rank=rank))
    old.save_state(tmp_path / "old")
    new.load_state(tmp_path / "old")
    torch.testing.assert_close(step(new), step(old), atol=0, rtol=0)
    new.save_state(tmp_path / "new")
    new.load_state(tmp_path / "new")
    torch.testing.assert_close(step(new), step(old), atol=0, rtol=0)
    assert not rank or adapter_keys(tmp_path / "new") == adapter_keys(tmp_path / "old")


def test_a_checkpoint_keeps_its_experts_and_routers_and_a_start_gains_the_rest(tmp_path):
    model = Model(checkpoints.save("gemma4", tmp_path / "base"), device="cpu")
    old = tiny.perturb(TrainingClient(model, lora_experts=False, lora_routers="linear"))
    old.save_state(tmp_path / "old")
    resumed, started = TrainingClient(model), TrainingClient(model)
    default = set(started.parameters)
    resumed.load_state(tmp_path / "old")
    started.start_from(tmp_path / "old")
    assert list(resumed.parameters) == list(old.parameters) and set(started.parameters) == {*default, *old.parameters}
    for client in resumed, started:
        torch.testing.assert_close(client.forward_backward(DATA, "cross_entropy").logprobs, old.forward(DATA).logprobs)
        assert client.optim_step(AdamParams()) > 0


@slow
def test_a_checkpoint_with_an_adapter_on_mambas_out_proj_keeps_it(model_of, tmp_path, monkeypatch):
    new = TrainingClient(model_of("nemotron_h"))
    monkeypatch.setattr(lora_targets, "_MAMBA_TYPES", set())
    (old := tiny.perturb(TrainingClient(model_of("nemotron_h"), lora_experts=False))).save_state(tmp_path)
    new.load_state(tmp_path)
    assert any("out_proj" in name for name in new.parameters)
    torch.testing.assert_close(new.forward(DATA).logprobs, old.forward(DATA).logprobs)


@slow
@pytest.mark.parametrize("rank", [4, 0])
def test_a_run_saved_without_the_mixture_keys_resumes_and_starts_another(config_of, folder_of, tmp_path, rank):
    model = f"model.name={folder_of('qwen3_moe')}", f"model.lora_rank={rank}", "loop.iterations=1"
    run = sapwood.train(config_of(*model, *["model.lora_experts=false"] * bool(rank)))
    saved = yaml.safe_load(run.config_path.read_text())
    for key in "lora_experts", "lora_routers", "quantization":
        del saved["model"][key]
    run.config_path.write_text(yaml.safe_dump(saved))
    after = sapwood.train(config_of(*model, f"model.init_from={run.folder}", f"output_dir={tmp_path / 'after'}"))
    sapwood.resume(run.folder, ["loop.iterations=2"])
    for each, has_experts in ((run, False), (after, True)) if rank else ():
        assert any(".mlp." in key for key in adapter_keys(SavedModel.find(each.folder).checkpoint)) == has_experts


@slow
def test_an_engine_is_sent_no_adapter_on_experts(config_of, folder_of, tmp_path, caplog):
    with MockEngine(folder_of("qwen3_moe")) as server:
        keys = (
            f"model.name={folder_of('qwen3_moe')}",
            f"engine={{name: vllm, url: '{server.url}'}}",
            "loop.iterations=2",
        )
        run = sapwood.train(config_of(*keys))
        assert "get no adapter" in caplog.text and max(x["logprob_gap"] or 0 for x in run.metrics()) < 1e-4
        with pytest.raises(InputError, match=r"can't be sent an adapter on .*experts"):
            sapwood.train(config_of(*keys, "model.lora_experts=true", f"output_dir={tmp_path / 'refused'}"))


@slow
def test_a_four_bit_run_of_a_multimodal_model_resumes_and_exports(config_of, tmp_path):
    base = checkpoints.save("qwen3_5", tmp_path / "base", torch.bfloat16)
    run = sapwood.train(config_of(f"model.name={base}", "model.quantization=nf4", "loop.iterations=1"))
    with pytest.raises(InputError, match="quantization can't change"):
        sapwood.resume(run.folder, ["model.quantization=null"])
    sapwood.resume(run.folder, ["loop.iterations=2"])

    def export(name, *flags):
        return CliRunner().invoke(app, ["export", str(run.folder), str(tmp_path / name), *flags])

    assert "AutoModelForImageTextToText, with BitsAndBytesConfig" in export("adapter").output
    assert [
        export(*x).exit_code for x in (["a", "--keep-dtype"], ["b", "--merge"], ["c", "--merge", "--keep-dtype"])
    ] == [1, 0, 0]
    adapted = checkpoints.with_adapter(checkpoints.load_in_four_bits(base), tmp_path / "adapter")
    merged = checkpoints.load(tmp_path / "b")
    torch.testing.assert_close(merged(checkpoints.IDS).logits, adapted(checkpoints.IDS).logits, atol=1e-4, rtol=0)
    assert {x.dtype for x in load_file(tmp_path / "c/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize("prefix", ["model.", "language_model.model."])
def test_a_gemma_adapter_with_other_prefixes_fits(tmp_path, prefix):
    folder = checkpoints.save("gemma3", tmp_path / "base")
    plain = checkpoints.save_peft_adapter(
        checkpoints.load(folder), tmp_path / "a", target_modules=r".*language.*q_proj"
    )
    tensors = load_file(file := tmp_path / "a/adapter_model.safetensors")
    save_file({key.replace("model.language_model.", prefix): x.clone() for key, x in tensors.items()}, file)
    (client := TrainingClient(folder)).start_from(tmp_path / "a")
    checkpoints.assert_same_logprobs(client, plain)
