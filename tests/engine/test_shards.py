"""A model is read, saved and exported in parts, and gives what `transformers` gives whole."""

import json

import checkpoints
import pytest
import tiny
import torch
import transformers
from hypothesis import given, strategies as st
from safetensors.torch import load_file, save_file

import sapwood
from sapwood.config.model import ModelConfig
from sapwood.core.records import Share
from sapwood.engine.model import model_writer
from sapwood.engine.model.outline import ModelOutline
from sapwood.engine.model.shards import Shard
from sapwood.engine.model.tensor_files import open_tensors, write_tensors
from sapwood.engine.parallel.layout import fsdp_part, part_along
from sapwood.engine.parallel.loading import load_for_sharding
from sapwood.text.factories import _model_options

slow = pytest.mark.slow
layouts = st.tuples(st.integers(0, 1), st.integers(1, 3), st.integers(1, 4))


def parts(shape, layout):
    dim, tensor, replicas = layout
    split = [part_along(Shard.all_of(shape), dim, Share(i, tensor)) for i in range(tensor)]
    return [fsdp_part(own, Share(i, replicas)) for own in split for i in range(replicas)]


@given(st.tuples(st.integers(1, 7), st.integers(1, 5)), layouts, layouts)
def test_any_layout_reads_what_any_other_wrote(tmp_path_factory, shape, writers, readers):
    whole, folder = torch.randn(shape), tmp_path_factory.mktemp("shards")
    for rank, shard in enumerate(parts(shape, writers)):
        write_tensors(folder / f"{rank}.safetensors", {"x": shard.of(whole)}, {"x": shard})
    stored = open_tensors(folder.iterdir())
    assert torch.equal(stored["x"], whole)
    assert all(torch.equal(stored.read("x", shard), shard.of(whole)) for shard in parts(shape, readers))


def test_a_missing_shard_is_an_error(tmp_path):
    write_tensors(tmp_path / "0", {"x": torch.ones(1, 2)}, {"x": Shard((0, 0), (1, 2), (2, 2))})
    with pytest.raises(sapwood.InputError, match="shards of x don't make up the whole"):
        open_tensors([tmp_path / "0"])["x"]


FAST = ("deep", "qwen3_moe")
KINDS = [*FAST, *(pytest.param(x, marks=slow) for x in (*tiny.ARCHITECTURES, *checkpoints.FAMILIES) if x not in FAST)]


@pytest.mark.parametrize("kind", KINDS)
def test_an_outline_reads_what_transformers_loads_and_takes_the_same_back_end(tmp_path, kind):
    folder = checkpoints.save(kind, tmp_path)
    settings = {"device": "cpu", "dtype": "float32" if kind in FAST else "bfloat16", "fast_paths": False}
    whole, outline = sapwood.Model(folder, **settings), ModelOutline(str(folder), **settings)
    assert (outline.fingerprint, outline.backend.name) == (whole.fingerprint, whole.backend.name)
    assert (outline.shapes, outline.eos_ids) == (whole.shapes, whole.eos_ids)
    torch.testing.assert_close(dict(outline.module.named_buffers()), dict(whole.module.named_buffers()), atol=0, rtol=0)
    for name, parameter in whole.module.named_parameters():
        shard = Shard.all_of(parameter.shape)
        shard = fsdp_part(shard, Share(1, 2)) if parameter.ndim else shard
        torch.testing.assert_close(outline.read(name, shard), shard.of(parameter), atol=0, rtol=0)


def test_an_outline_holds_one_layer(folder_of):
    outline = ModelOutline(str(folder_of("deep")), device="cpu", fast_paths=False)
    matrices = [x for layer in outline.decoder.layers[1:] for x in layer.parameters() if x.ndim > 1]
    assert len({x.data_ptr() for x in matrices}) == 1


def to_shard(folder):
    return load_for_sharding(_model_options(ModelConfig(name=str(folder), fast_paths=False)), torch.device("cpu"))


def test_a_model_that_cannot_be_read_in_parts_is_loaded_whole_with_a_notice(folder_of, tmp_path, caplog):
    (plain := transformers.AutoModelForCausalLM.from_pretrained(folder_of("qwen2"))).config.save_pretrained(tmp_path)
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    tiny.make_tokenizer().save_pretrained(tmp_path)
    assert torch.equal(to_shard(tmp_path).head.weight, plain.lm_head.weight) and "no safetensors files" in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_full_weights_are_exported_a_layer_at_a_time_under_the_bases_names(tmp_path, monkeypatch, kind):
    folder, out = checkpoints.save(kind, tmp_path / "base"), tmp_path / "out"
    client = tiny.perturb(sapwood.TrainingClient(sapwood.Model(folder, device="cpu", fast_paths=False), lora_rank=0))
    monkeypatch.setattr(model_writer, "FILE_BYTES", 1)
    client.save_merged(out)
    files = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert files.keys() == load_file(folder / "model.safetensors").keys() and len(set(files.values())) > 2
    exported = type(client.model.module).from_pretrained(out)
    torch.testing.assert_close(dict(exported.named_parameters()), dict(client.parameters), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=slow)])
def test_with_no_kl_term_full_weights_replace_the_base_and_train_the_same(config_of, model_of, dtype):
    from sapwood.text.factories import new_learner

    data, found = [tiny.next_token_datum(list(range(3, 20)))], []
    for beta_kl in (0.1, 0):
        model = model_of(dtype=dtype)
        client = new_learner(model, config_of("model.lora_rank=0", f"loop.beta_kl={beta_kl}"))._client
        client.forward_backward(data, "cross_entropy")
        client.optim_step(sapwood.AdamParams())
        client.move_to(torch.device("cpu"))
        held = sum(x.untyped_storage().nbytes() for x in model.module.parameters())
        found.append((held, tiny.sample(client.save_weights_and_get_sampling_client(), [3, 4, 5])[0]))
    (with_kl, expected), (without, sample) = found
    assert without < with_kl / 100 and sample == expected
    with pytest.raises(sapwood.SapwoodError, match="were freed"):
        tiny.sample(sapwood.SamplingClient(model), [3, 4, 5])


@slow
@pytest.mark.parametrize("change", [0, 1])
def test_a_head_stored_beside_tied_embeddings_is_tied_only_if_it_equals_them(tmp_path, change):
    file = checkpoints.save("llama", tmp_path) / "model.safetensors"
    tensors = load_file(file)
    assert "lm_head.weight" not in tensors
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1] += change
    save_file(tensors, file, {"format": "pt"})
    model, whole = to_shard(tmp_path), sapwood.Model(tmp_path, device="cpu", fast_paths=False)
    assert torch.equal(model.head.weight, tensors["lm_head.weight"]) and model.fingerprint == whole.fingerprint
    assert isinstance(model, ModelOutline) != bool(change)


@slow
def test_an_unreadable_generation_config_is_passed_over_as_transformers_does(tmp_path):
    (checkpoints.save("llama", tmp_path) / "generation_config.json").write_text("")
    assert to_shard(tmp_path).eos_ids == sapwood.Model(tmp_path, device="cpu", fast_paths=False).eos_ids


@slow
def test_an_export_replaces_the_weights_that_its_folder_held(folder_of, tmp_path, monkeypatch):
    client = sapwood.TrainingClient(sapwood.Model(folder_of("llama"), device="cpu", fast_paths=False), lora_rank=0)
    for file_bytes in (10**9, 1, 10**9):
        monkeypatch.setattr(model_writer, "FILE_BYTES", file_bytes)
        tiny.perturb(client).save_merged(tmp_path)
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        torch.testing.assert_close(dict(exported.named_parameters()), dict(client.parameters), atol=0, rtol=0)
    assert [path.name for path in tmp_path.glob("*safetensors*")] == ["model.safetensors"]
