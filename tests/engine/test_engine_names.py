"""Full weights reach an engine under the names that its loader expects, which are not `transformers`' in memory.

The names were read from the loaders of vLLM 0.32 and SGLang 1.0.1. Both skip an unknown name, or only log it.
"""

import asyncio
from dataclasses import replace
from unittest.mock import patch

import checkpoints
import pytest
import tiny
import torch
from live_engines import KEY, interpreter, live_server
from safetensors.torch import load_file

import sapwood
from sapwood.config.cluster import EngineConfig
from sapwood.engine.model.merging import write_full
from sapwood.engine.model.vocabulary import load_vocabulary
from sapwood.engine.remote.remote_engine import RemoteEngine
from sapwood.engine.remote.servers import Vllm
from sapwood.engine.remote.verification import median_gap
from sapwood.engine.trainer.sync_probe import score_probe

slow = pytest.mark.slow
_QWEN_3_5 = tiny.ARCHITECTURES["qwen3_5"][1]
FAMILIES = {
    "mixtral": ("mixtral", tiny.ARCHITECTURES["qwen2"][1] | {"num_local_experts": 4}),
    "tied_qwen3_5": ("qwen3_5", _QWEN_3_5 | {"tie_word_embeddings": True}),
}


def weights_of(*modules, parent=""):
    return [f"{parent}{module}.weight" for module in modules]


def experts(block, parts):
    return weights_of("gate", *(f"experts.{i}.{part}" for i in range(4) for part in parts), parent=f"{block}.")


def decoder(prefix, *layers):
    norms = weights_of("input_layernorm", "post_attention_layernorm")
    in_layers = (f"layers.{i}.{name}" for i, names in enumerate(layers) for name in (*names, *norms))
    return [prefix + name for name in (*weights_of("embed_tokens", "norm"), *in_layers)]


PROJECTIONS, HEAD = ("gate_proj", "up_proj", "down_proj"), ["lm_head.weight"]
ATTENTION = weights_of("q_proj", "k_proj", "v_proj", "o_proj", parent="self_attn.")
NORMED_ATTENTION = ATTENTION + weights_of("q_norm", "k_norm", parent="self_attn.")
DELTA_NET = weights_of(*(f"in_proj_{x}" for x in ("qkv", "z", "b", "a")), "conv1d", "norm", parent="linear_attn.")
DELTA_NET += ["linear_attn.out_proj.weight", "linear_attn.A_log", "linear_attn.dt_bias"]
MLP, MOE = weights_of(*PROJECTIONS, parent="mlp."), experts("mlp", PROJECTIONS)
SHARED_MOE = [*MOE, *weights_of(*PROJECTIONS, parent="mlp.shared_expert."), "mlp.shared_expert_gate.weight"]
_BLOCK = (f"blocks.0.{x}" for x in ("norm1", "norm2", "attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2"))
_TOWER = ("patch_embed.proj", *_BLOCK, "merger.norm", "merger.linear_fc1", "merger.linear_fc2")
TOWER = ["model.visual.pos_embed.weight", *(f"model.visual.{x}.{y}" for x in _TOWER for y in ("weight", "bias"))]


def hybrid(prefix, mlp):
    return decoder(prefix, DELTA_NET + mlp, NORMED_ATTENTION + mlp, DELTA_NET + mlp)


NAMES = {
    "llama": decoder("model.", *[ATTENTION + MLP] * 2),  # tied: the loaders fill the head from the embeddings
    "qwen3_moe": decoder("model.", *[NORMED_ATTENTION + MOE] * 2) + HEAD,
    "mixtral": decoder("model.", *[ATTENTION + experts("block_sparse_moe", ("w1", "w2", "w3"))] * 2) + HEAD,
    "qwen3_5": hybrid("model.language_model.", MLP) + TOWER + HEAD,
    "tied_qwen3_5": hybrid("model.language_model.", MLP) + TOWER,
    "whole_qwen3_5_moe": hybrid("model.language_model.", SHARED_MOE) + TOWER + HEAD,
    "qwen3_5_moe": hybrid("model.", SHARED_MOE) + HEAD,
}


def written(family, folder):
    with patch.dict(tiny.ARCHITECTURES, FAMILIES):
        base = checkpoints.save(family, folder / "base")
    trainer = tiny.perturb(sapwood.TrainingClient(sapwood.Model(base, device="cpu"), lora_rank=0))
    write_full(str(base), trainer.frozen_weights(), folder / "sent")
    return trainer.parameters, load_file(folder / "sent/model.safetensors")


@pytest.mark.parametrize("family", [pytest.param(x, marks=[slow] * ("3_5" in x)) for x in NAMES])
def test_every_tensor_has_the_name_that_the_loaders_expect(family, tmp_path):
    assert sorted(written(family, tmp_path)[1]) == sorted(NAMES[family])


@pytest.mark.parametrize(
    ("family", "block", "parts"),
    [("qwen3_moe", "mlp", PROJECTIONS), ("mixtral", "block_sparse_moe", ("w1", "w3", "w2"))],
)
def test_each_expert_gets_its_own_slice_of_the_fused_tensors(family, block, parts, tmp_path):
    trained, sent = written(family, tmp_path)
    gate, up, down = (sent[f"model.layers.1.{block}.experts.2.{part}.weight"] for part in parts)
    assert torch.equal(torch.cat([gate, up]), trained["model.layers.1.mlp.experts.gate_up_proj"][2])
    assert torch.equal(down, trained["model.layers.1.mlp.experts.down_proj"][2])


# The engines' kernels take no smaller heads or experts.
_SIZES = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 32, "initializer_range": 0.05}
LIVE = {
    "qwen3_moe": ("qwen3_moe", tiny.ARCHITECTURES["qwen3_moe"][1] | _SIZES | {"moe_intermediate_size": 64}),
    "mixtral": ("mixtral", FAMILIES["mixtral"][1] | _SIZES),
}
_HYBRID = _SIZES | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 64}
_HYBRID |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_HYBRID_MOE = _HYBRID | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
_LIVE_TOWER = {"vision_config": _QWEN_3_5["vision_config"] | {"out_hidden_size": 128}}
LIVE["qwen3_5"] = "qwen3_5", _LIVE_TOWER | {"text_config": _QWEN_3_5["text_config"] | _HYBRID}
LIVE["qwen3_5_moe"] = "qwen3_5_moe", _LIVE_TOWER | {"text_config": tiny.ARCHITECTURES["qwen3_5_moe"][1] | _HYBRID_MOE}


@slow
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_live_sglang_loads_every_expert(family, tmp_path):
    interpreter("sglang")
    with patch.dict(tiny.ARCHITECTURES, LIVE):
        base = tiny.save_model(family, tmp_path / "base")
    trainer = sapwood.TrainingClient(sapwood.Model(base, device="cpu"), lora_rank=0)
    start = replace(trainer.frozen_weights(), probe=score_probe(trainer))
    moved = replace(tiny.perturb(trainer, 0.02).frozen_weights(), version=1, probe=score_probe(trainer))
    old_experts = {name: x for name, x in start.tensors.items() if "experts" in name}

    async def run(url):
        config = EngineConfig(name="sglang", url=url, api_key=KEY)
        engine = RemoteEngine(config, url, load_vocabulary(str(base), None), tmp_path / "weights")
        try:
            await engine.start()
            for weights in (start, moved):
                async with engine.serving(weights) as sampler:
                    scores = await sampler.compute_logprobs(weights.probe.tokens)
                assert scores[1:] == pytest.approx(weights.probe.logprobs, abs=1e-3)
            with pytest.raises(sapwood.SapwoodError, match="only part of the update"):
                async with engine.serving(replace(moved, version=2, tensors={**moved.tensors, **old_experts})):
                    pass
        finally:
            await engine.close()

    with live_server("sglang", base, tmp_path / "server.log") as url:
        asyncio.run(run(url))


@slow
@pytest.mark.parametrize("family", LIVE)
def test_a_live_vllm_starts_on_the_files_that_it_would_be_sent(family, tmp_path):
    """On a CPU it damages a mixture by reloading even its own files. Starting goes through the same loader."""
    interpreter("vllm")
    with patch.dict(tiny.ARCHITECTURES, LIVE):
        base = tiny.save_model(family, tmp_path / "base")
    trainer = tiny.perturb(sapwood.TrainingClient(sapwood.Model(base, device="cpu"), lora_rank=0), 0.02)
    write_full(str(base), trainer.frozen_weights(), tmp_path / "sent")
    probe, is_hybrid = score_probe(trainer), "3_5" in family

    async def scores(url):
        server = Vllm(url, EngineConfig(name="vllm", url=url, api_key=KEY))
        try:
            await server.connect()
            return await server.score(probe.tokens, None)
        finally:
            await server.close()

    flags = "--tokenizer", str(base), *["--language-model-only", "--no-enable-prefix-caching"] * is_hybrid
    dtype, limit = ("bfloat16", 0.01) if is_hybrid else ("float32", 1e-4)  # its delta net has no fp32 kernel
    with live_server("vllm", tmp_path / "sent", tmp_path / "server.log", *flags, dtype=dtype) as url:
        assert median_gap(probe.logprobs, asyncio.run(scores(url))) < limit
