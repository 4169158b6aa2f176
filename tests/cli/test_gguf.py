"""GGUF files, Modelfiles and merges, read back without llama.cpp or Ollama."""

import json
import re
import sys

import gguf_models
import pytest
import tiny
import torch
from gguf import GGUFReader, TokenType
from gguf_models import save_model
from safetensors.torch import load_file, save_file
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sapwood import Model, TrainingClient
from sapwood.commands.gguf import require_gguf, write_gguf, write_modelfile
from sapwood.config.sections import ChatConfig
from sapwood.core.errors import InputError
from sapwood.runs.prompting import Prompting

QUESTION = [{"role": "user", "content": "Why?"}]
IDS = torch.arange(5, 200, 3)[None]


def written(family, folder, prompting=None, **settings):
    """The file's fields, and its tensors."""
    write_gguf(save_model(family, folder / "merged", **settings), folder, prompting or Prompting())
    reader = GGUFReader(folder / "model.gguf")
    return {key: x.contents() for key, x in reader.fields.items()}, {x.name: x for x in reader.tensors}


@pytest.mark.parametrize("family", ["smollm2", "qwen2"])
def test_transformers_reads_the_same_model_back(family, tmp_path):
    fields, _ = written(family, tmp_path)
    read = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf", dtype=torch.float32)
    torch.testing.assert_close(read(IDS).logits, gguf_models.load(tmp_path / "merged")(IDS).logits, atol=1e-5, rtol=0)
    assert fields["tokenizer.ggml.pre"] == gguf_models.FAMILIES[family][1]
    assert fields["tokenizer.ggml.token_type"][-10:] == [
        TokenType.USER_DEFINED if family == "qwen2" else TokenType.CONTROL,
        *[TokenType.UNUSED] * 9,
    ]


def test_a_multimodal_mixture_gives_its_text_model_in_its_dtype_however_it_is_stored(tmp_path, caplog):
    fields, tensors = written("qwen3_5_moe", tmp_path, dtype=torch.bfloat16)
    assert "without the vision tower" in caplog.text
    assert (fields["general.architecture"], fields["qwen35moe.full_attention_interval"]) == ("qwen35moe", 2)
    kinds = {name.removeprefix("blk.0."): x.tensor_type.name for name, x in tensors.items()}
    assert [kinds[f"{x}.weight"] for x in ("ffn_up_exps", "ssm_conv1d", "attn_norm")] == ["BF16", "F32", "F32"]
    model, merged, expected = gguf_models.load(tmp_path / "merged"), tmp_path / "merged", tmp_path / "model.gguf"
    bias = model.model.language_model.layers[0].linear_attn.dt_bias
    assert tensors["blk.0.ssm_dt.bias"].data.tolist() == bias[[0, 3, 1, 4, 2, 5]].tolist()

    fused = {name: x.bfloat16() for name, x in model.state_dict().items()} | {"mtp.fc.weight": torch.ones(2, 2)}
    assert any(name.endswith("gate_up_proj") for name in fused.keys() - load_file(merged / "model.safetensors").keys())
    (merged / "model.safetensors").unlink()
    shards = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(fused)}
    for shard in set(shards.values()):
        save_file({name: x for name, x in fused.items() if shards[name] == shard}, merged / shard)
    (merged / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    write_gguf(merged, merged, Prompting())
    again = {x.name: x.data.tobytes() for x in GGUFReader(merged / expected.name).tensors}
    assert again == {name: x.data.tobytes() for name, x in tensors.items()}


@pytest.mark.parametrize(
    ("family", "prompting", "ending"),
    [
        ("qwen3_5", Prompting(), "<think>\n"),
        ("qwen3_5_text", Prompting(), "<think>\n\n</think>\n\n"),
        ("qwen3_5_text", Prompting(thinking_budget=9), "<think>\n"),
        ("qwen3", Prompting(chat=ChatConfig(template_options={"enable_thinking": False})), "<think>\n\n</think>\n\n"),
        ("qwen3_moe", Prompting(choices=["a"]), "<think>\n\n</think>\n\n"),  # its template has no switch
    ],
)
def test_the_embedded_template_thinks_as_the_run_did(family, prompting, ending, tmp_path):
    template = written(family, tmp_path, prompting)[0]["tokenizer.chat_template"]
    as_llama_cpp = {"chat_template": template, "enable_thinking": True, "add_generation_prompt": True}
    prompt = AutoTokenizer.from_pretrained(tmp_path / "merged").apply_chat_template(
        QUESTION, tokenize=False, **as_llama_cpp
    )
    assert prompt == "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n" + ending
    assert ("RENDERER qwen3.5" in (tmp_path / "Modelfile").read_text().splitlines()) == (ending == "<think>\n")


def test_users_text_stays_text(tmp_path, caplog):
    text = 'a\'s """\nPARAMETER seed 1\r\n{{ 1 }} \\ \u200d'
    prompting = Prompting(text, [text, "no"], (text, "END", 65), thinking_budget=7, max_tokens=3000)
    fields, _ = written("smollm2", tmp_path, prompting, max_position_embeddings=8192)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    prompt = tokenizer.apply_chat_template(QUESTION, chat_template=fields["tokenizer.chat_template"], tokenize=False)
    assert prompt.startswith(f"<|im_start|>system\n{text}<|im_end|>\n<|im_start|>user")
    assert fields["tokenizer.ggml.eos_token_ids"] == [tokenizer.eos_token_id, 65]
    modelfile = (tmp_path / "Modelfile").read_text()
    assert re.findall(r"(?m)^PARAMETER (.*)", modelfile) == [
        *("temperature 0", "top_k 0", "top_p 1", "min_p 0", "repeat_penalty 1", "num_ctx 7096"),
        *(f'stop """{stop}"""' for stop in ("<|im_end|>", "b", "END")),
    ]
    spelt = r"""a's \"\"\"\nPARAMETER seed 1\r\n{{ 1 }} \\ \U0000200d"""
    assert f'{{{{ "<|im_start|>system\\n{spelt}<|im_end|>' in modelfile
    for notice in f'hold the stop "{spelt}"', f'root ::= "{spelt}" | "no"', "--reasoning-budget 7":
        assert notice in caplog.text


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [
        ("gpt2", "its architecture is gpt2"),
        ("dynamic_rope", "its RoPE type is dynamic"),
        ("odd", "attention_bias: true, where llama.cpp assumes false"),
        ("qwen3_moe", "norm_topk_prob: false"),
        ("qwen3_5", "linear_value_head_dim: 12, where llama.cpp assumes 8"),
    ],
)
def test_a_model_that_llama_cpp_would_compute_differently_is_refused(architecture, cause, folder_of):
    with pytest.raises(InputError, match=f"{cause}.* Export it with --merge"):
        require_gguf(str(folder_of(architecture)))
    write_modelfile(folder_of(architecture), Prompting())
    assert not (folder_of(architecture) / "Modelfile").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: setattr(x.model, "byte_fallback", True), "SentencePiece"),
        (lambda x: setattr(x, "normalizer", normalizers.NFKC()), "normalises text with NFKC"),
        (lambda x: setattr(x, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)), "splits text unlike"),
        (lambda x: setattr(x, "pre_tokenizer", pre_tokenizers.Split(Regex(r"\d"), "isolated")), "splits text unlike"),
    ],
)
def test_an_unknown_tokenizer_is_refused(change, cause, folder_of, tmp_path):
    AutoConfig.from_pretrained(folder_of("llama")).save_pretrained(tmp_path)
    change((tokenizer := tiny.make_tokenizer()).backend_tokenizer)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=cause):
        require_gguf(str(tmp_path))


def test_a_missing_extra_is_named(monkeypatch, folder_of):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(InputError, match=r"sapwood\[gguf\]"):
        require_gguf(str(folder_of("llama")))


def test_a_merge_has_the_keys_that_ollama_reads_and_loads_unchanged(tmp_path):
    base, merged = save_model("llama3", tmp_path / "base"), tmp_path / "merged"
    (base / "tokenizer.model").write_bytes(b"SentencePiece's")
    TrainingClient(Model(base, device="cpu")).save_merged(merged)
    assert (merged / "tokenizer.model").read_bytes() == b"SentencePiece's"
    config, tokenizer = (json.loads((merged / name).read_bytes()) for name in ("config.json", "tokenizer_config.json"))
    assert (config["rope_theta"], config["rope_scaling"]["rope_type"]) == (300, "llama3")
    assert (tokenizer["chat_template"], tokenizer["add_bos_token"]) == (
        (base / "chat_template.jinja").read_text(),
        True,
    )
    assert torch.equal(*(gguf_models.load(folder)(IDS).logits for folder in (base, merged)))
    before, after = map(AutoTokenizer.from_pretrained, (base, merged))
    assert (after.backend_tokenizer.to_str(), after.chat_template) == (
        before.backend_tokenizer.to_str(),
        before.chat_template,
    )
    write_modelfile(merged, Prompting("Be brief."))
    assert {"FROM .", 'SYSTEM """Be brief."""'} <= {*(merged / "Modelfile").read_text().splitlines()}


def test_a_merge_is_kept_without_a_modelfile_if_making_that_fails(tmp_path, caplog, monkeypatch):
    merged = save_model("qwen2", tmp_path / "merged")
    monkeypatch.setattr("sapwood.commands.gguf.modelfile.Prompts", lambda *_: 1 / 0)
    write_modelfile(merged, Prompting())
    assert not (merged / "Modelfile").exists() and "No Modelfile" in caplog.text
