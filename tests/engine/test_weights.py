"""Adapters on experts, 4-bit bases and multimodal checkpoints, against plain `transformers` and PEFT."""

import asyncio
import json
from functools import cache
from types import SimpleNamespace

import checkpoints
import pytest
import tiny
import tiny_vision
import torch
import transformers
from safetensors.torch import load_file, save_file

from sapwood import Datum, Image, InputError, Model, SamplingParams, TrainingClient, train
from sapwood.commands.fit import fit_on_card
from sapwood.engine.model import adapted_parameters
from sapwood.engine.model.merging import write_full
from sapwood.runs.saved_model import SavedModel
from sapwood.service.engine_thread import EngineThread, ModelSource
from sapwood.text.factories import load_parallel

DATA = [tiny.next_token_datum([1, *range(20, 30), *tail]) for tail in ([40, 41, 42], [50, 51])]


def slow(*values):
    return [pytest.param(*(x if isinstance(x, tuple) else (x,)), marks=pytest.mark.slow) for x in values]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    checkpoints.import_bitsandbytes()
    return cache(lambda family, *dtype: checkpoints.save(family, tmp_path_factory.mktemp(family), *dtype))


def trained(folder, quantization=None, **settings):
    model = Model(folder, device="cpu", quantization=quantization)
    return tiny.perturb(TrainingClient(model, **{"lora_rank": 3} | settings))


def assert_peft_and_the_merge_agree(client, base, folder, gradient_rtol=0):
    client.save_state(folder / "adapter")
    tiny.assert_matches_plain(client, checkpoints.with_adapter(base, folder / "adapter"), DATA, gradient_rtol)
    client.save_merged(folder / "merged")
    merged = checkpoints.load(folder / "merged")
    assert type(merged) is type(base)
    checkpoints.assert_same_logprobs(client, merged)


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "gpt_oss", *slow("gemma4", "glm4_moe", "nemotron_h", "whole_llama4", "whole_qwen3_5_moe")]
)
@pytest.mark.parametrize("routers", [False, *slow(True)])
def test_adapted_experts_match_peft_and_merge(saved, tmp_path, family, routers):
    client = trained(saved(family), lora_routers=routers)
    assert any(".experts.base_layer.lora_A" in name for name in client.parameters)
    assert any(".router." in name or ".gate." in name for name in client.parameters) == routers
    rtol = 1e-5 if routers and family == "whole_qwen3_5_moe" else 0  # its gradients reach 40
    assert_peft_and_the_merge_agree(client, checkpoints.load(saved(family)), tmp_path, gradient_rtol=rtol)


def test_no_experts_weights_are_merged_to_train_or_sample(saved, monkeypatch):
    monkeypatch.delattr(adapted_parameters, "merged")
    client = trained(saved("qwen3_moe"))
    client.forward_backward(DATA, "cross_entropy")
    (sample,) = tiny.sample(client.save_weights_and_get_sampling_client(), [1, 20, 21])
    scored = client.forward([tiny.sample_datum([1, 20, 21], sample)]).logprobs[0]
    torch.testing.assert_close(scored, torch.tensor(sample.logprobs), atol=1e-4, rtol=0)


def test_the_matmuls_for_a_captured_step_and_an_old_card_equal_the_grouped_one():
    experts, x, stack = torch.tensor([0, 0, 2, 3, 3]), torch.randn(5, 8), torch.randn(4, 8, 16)
    expected = torch.stack([row @ stack[expert] for row, expert in zip(x, experts, strict=True)])
    ends = torch.tensor([2, 2, 3, 5], dtype=torch.int32)
    torch.testing.assert_close(adapted_parameters._gathered(experts, x, stack), expected)
    for is_supported in True, False:
        torch.testing.assert_close(adapted_parameters._grouped(ends, is_supported, x, stack), expected)


@pytest.mark.parametrize("family", ["qwen3_5", *slow("qwen3_vl", "qwen2_5_vl", "gemma3", "mistral3", "llava")])
def test_a_multimodal_checkpoint_keeps_its_class_tower_and_processor_files(tmp_path, family):
    folder = checkpoints.save(family, tmp_path / "base")
    (folder / "video_preprocessor_config.json").write_text('{"fps": 3}')
    client = trained(folder)
    assert client.model.backend.name != "padded"
    assert all("language_model." in name for name in client.parameters)
    assert_peft_and_the_merge_agree(client, checkpoints.load(folder), tmp_path)
    before, after = (load_file(x / "model.safetensors") for x in (folder, tmp_path / "merged"))
    assert before.keys() == after.keys()
    assert all(torch.equal(x, after[name]) for name, x in before.items() if "vis" in name)
    assert {path.name for path in (tmp_path / "merged").iterdir()} == {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("family", ["llama", *slow("qwen3_5", "gpt2", "qwen3_moe", "gemma4", "gpt_oss")])
def test_quantising_at_load_matches_peft_and_merges(saved, tmp_path, family):
    client = trained(saved(family), "nf4")
    assert client.model.backend.name != "padded"
    assert_peft_and_the_merge_agree(client, checkpoints.load_in_four_bits(saved(family)), tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())


@pytest.mark.parametrize(
    "settings",
    [{}, *slow({"bnb_4bit_use_double_quant": True}, {"bnb_4bit_quant_type": "fp4"}, {"llm_int8_skip_modules": []})],
)
def test_a_four_bit_folder_matches_peft_and_samples(saved, tmp_path, settings):
    folder = checkpoints.save_in_four_bits(saved("qwen2"), tmp_path / "small", **settings)
    client = trained(folder)
    assert_peft_and_the_merge_agree(client, checkpoints.load(folder), tmp_path)
    (sample,) = tiny.sample(client.save_weights_and_get_sampling_client(), [1, 20], choices=["yes", "no"])
    scored = client.forward([tiny.sample_datum([1, 20], sample)]).logprobs[0]
    torch.testing.assert_close(scored, torch.tensor(sample.logprobs), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match=r"is quantised \((nf4|fp4)\), so its own weights can't train"):
        TrainingClient(client.model, lora_rank=0)


def test_a_four_bit_checkpoint_opens_on_the_same_four_bit_weights_only(saved, tmp_path):
    folder = saved("qwen2", torch.bfloat16)
    trained(folder, "nf4").save_state(tmp_path / "state")
    small = checkpoints.save_in_four_bits(folder, tmp_path / "small")
    for model in Model(small), Model(folder, dtype="bfloat16", quantization="nf4"):
        TrainingClient(model, lora_rank=3).load_state(tmp_path / "state")
    with pytest.raises(InputError, match="other base weights"):
        trained(folder).load_state(tmp_path / "state")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_a_model_that_uses_its_weights_directly_is_not_quantised(saved, family):
    with pytest.raises(InputError, match="quantised to 4 bits"):
        Model(saved(family), quantization="nf4")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "quantization"), [("qwen3_moe", None), ("qwen3", "nf4"), ("qwen3_5", "nf4")])
def test_the_cuda_back_end_replays_each_of_two_adapters(saved, tmp_path, monkeypatch, family, quantization):
    pytest.importorskip("triton")
    pytest.importorskip("cuda_stand_ins").use_cuda_backend(monkeypatch)
    model = Model(saved(family), device="cpu", dtype="float32", quantization=quantization)
    clients = [tiny.perturb(TrainingClient(model, lora_rank=4, seed=seed)) for seed in (0, 1)]
    samplers = [client.save_weights_and_get_sampling_client() for client in clients]

    async def together():
        return await asyncio.gather(*(x.submit([1, 20], SamplingParams(max_tokens=5, seed=0)) for x in samplers))

    for client, sample in zip(clients, asyncio.run(together()), strict=True):
        scored = client.forward([tiny.sample_datum([1, 20], sample)]).logprobs[0]
        torch.testing.assert_close(scored, torch.tensor(sample.logprobs), atol=1e-4, rtol=0)
    assert model.backend.name == "cuda" and samplers[0]._scheduler.decoder._graphs
    base = (checkpoints.load_in_four_bits if quantization else checkpoints.load)(saved(family))
    assert_peft_and_the_merge_agree(clients[0], base, tmp_path)


def test_the_estimate_counts_adapted_experts_and_packed_weights(saved, config_of):
    job = fit_on_card(config_of(f"model.name={saved('qwen3_moe')}", "model.quantization=nf4"), 1).job
    client = TrainingClient(Model(saved("qwen3_moe"), dtype="bfloat16", quantization="nf4"), lora_rank=4)
    assert job.trained_parameters == sum(x.numel() for x in client.parameters.values())
    held = client.model.module.parameters()
    assert job.weights == sum(x.nbytes + (x.quant_state.absmax.nbytes if x.dtype == torch.uint8 else 0) for x in held)


@pytest.mark.slow
def test_the_service_serves_a_four_bit_run_on_a_four_bit_base(saved, config_of):
    run = train(config_of("model.quantization=nf4", "loop.iterations=1"))
    found, engine = SavedModel.find(run.folder), EngineThread(SimpleNamespace(permissions=None, kv_cache_gb="auto"))
    assert engine.sampler(ModelSource(found.config.name, "run", lambda: found)).model.quantization == "nf4"
    assert engine.sampler(ModelSource(found.config.name)).model.quantization is None


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_a_four_bit_model_reads_an_image_as_its_merge_does(saved, tmp_path, family):
    client = trained(tiny_vision.save_model(family, tmp_path / "base"), "nf4")
    client.save_merged(tmp_path / "merged")
    merged, image = TrainingClient(Model(tmp_path / "merged", device="cpu")), Image(tiny.picture(0, 24, 48))
    prompt = [1, *client.model.image_tokens(image), 20]
    data = [Datum(prompt, [21], positions=[len(prompt) - 1])]
    torch.testing.assert_close(client.forward(data).logprobs, merged.forward(data).logprobs, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_four_bit_model_is_not_sharded_and_an_eight_bit_one_is_not_trained(saved, config_of, tmp_path):
    config = config_of("model.quantization=nf4", "cluster.fsdp=true")
    with pytest.raises(InputError, match=r"can't shard .* which is quantised"):
        load_parallel(config.model, torch.device("cpu"), config.cluster)
    settings = transformers.BitsAndBytesConfig(load_in_8bit=True)
    checkpoints.load(saved("qwen2"), quantization_config=settings).save_pretrained(tmp_path / "eight")
    tiny.make_tokenizer().save_pretrained(tmp_path / "eight")
    with pytest.raises(InputError, match=r"quantised \(8-bit bitsandbytes\)"):
        TrainingClient(tmp_path / "eight")


def test_other_quantisations_are_refused_by_name(tmp_path, config_of):
    with pytest.raises(InputError, match="lora_rank can't be 0, since weights quantised to nf4"):
        config_of("model.quantization=nf4", "model.lora_rank=0")
    config = checkpoints.save("llama", tmp_path / "gptq") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "gptq"}}))
    with pytest.raises(InputError, match="already quantised, as gptq"):
        Model(config.parent, quantization="nf4")


@pytest.mark.parametrize(
    ("family", "quantization", "rank"), [("qwen3_moe", None, 3), *slow(("llama", "nf4", 3), ("qwen3_5", None, 0))]
)
def test_a_merge_can_keep_the_checkpoints_dtype(saved, tmp_path, family, quantization, rank):
    client = trained(saved(family, torch.bfloat16), quantization, lora_rank=rank)
    client.save_merged(tmp_path / "wide")
    client.save_merged(tmp_path / "kept", keep_dtype=True)
    wide, kept = (load_file(tmp_path / name / "model.safetensors") for name in ("wide", "kept"))
    assert {x.dtype for x in wide.values()} == {torch.float32}
    torch.testing.assert_close(kept, {name: x.bfloat16() for name, x in wide.items()}, atol=0, rtol=0)
    assert json.loads((tmp_path / "kept/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize("family", ["qwen3_moe", *slow("whole_qwen3_5_moe", "llama", "gemma3")])
def test_full_weights_for_an_engine_have_the_names_that_save_pretrained_writes(saved, tmp_path, family):
    client = trained(saved(family), lora_rank=0)
    write_full(client.model.name, client.frozen_weights(), tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == load_file(saved(family) / "model.safetensors").keys()
    checkpoints.assert_same_logprobs(client, checkpoints.load(tmp_path))


def test_a_merge_keeps_what_loading_skips_or_rounds(tmp_path):
    folder = checkpoints.save("qwen3_5", tmp_path / "base")
    checkpoints.load(folder).bfloat16().save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    stored |= {key: torch.rand(x.shape) for key, x in stored.items() if key.endswith("A_log")}
    save_file(stored := stored | {"mtp.fc.weight": torch.rand(2, 2)}, folder / "model.safetensors", {"format": "pt"})
    trained(folder).save_merged(tmp_path / "merged", keep_dtype=True)
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert {key: x.dtype for key, x in merged.items()} == {key: x.dtype for key, x in stored.items()}
    assert all(torch.equal(x, merged[key]) for key, x in stored.items() if x.dtype == torch.float32)


def test_a_checkpoint_whose_tower_was_stripped_is_a_text_model(tmp_path):
    file = checkpoints.save("qwen3_5", tmp_path) / "model.safetensors"
    whole = Model(tmp_path).fingerprint
    save_file({key: x.clone() for key, x in load_file(file).items() if "visual" not in key}, file, {"format": "pt"})
    model = Model(tmp_path)
    assert (model.is_vision_language, model.fingerprint) == (False, whole)


def test_a_template_set_on_gemmas_tokenizer_beats_its_processors(tmp_path):
    (checkpoints.save("gemma3", tmp_path) / "chat_template.json").write_text('{"chat_template": "stale"}')
    assert Model(tmp_path).tokenizer.chat_template == tiny.CHAT_TEMPLATE


def test_the_estimate_takes_an_image_size_and_refuses_what_training_does(saved, config_of, tmp_path):
    config = config_of(f"model.name={saved('qwen3_5')}", "model.image_size=64")
    assert fit_on_card(config, 24).job.parameters > 0
    small = checkpoints.save_in_four_bits(saved("qwen2"), tmp_path / "small")
    with pytest.raises(InputError, match="own weights can't train"):
        fit_on_card(config_of(f"model.name={small}", "model.lora_rank=0"), 24)
    with pytest.raises(InputError, match="lora_experts would be ignored"):
        config_of("model.lora_mlp=false", "model.lora_experts=true")
