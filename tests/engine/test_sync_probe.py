"""After each sync, the probe stops a run on a server that has other weights, and lets rounding pass."""

import asyncio
import copy
from dataclasses import replace

import pytest
import tiny
import torch
from engines import MockEngine

import sapwood
from sapwood import AdamParams, SapwoodError, TrainingClient
from sapwood.config.cluster import EngineConfig
from sapwood.config.warm_start import Phase
from sapwood.engine.model.vocabulary import load_vocabulary
from sapwood.engine.remote.remote_engine import RemoteEngine
from sapwood.engine.remote.verification import median_gap
from sapwood.engine.trainer.sync_probe import score_probe
from sapwood.text.learner import TextLearner

slow = pytest.mark.slow
BF16, FP32 = torch.bfloat16, torch.float32


class LoadsNothing(MockEngine):
    def load_adapter(self, name, folder):
        self.models[name] = self.models[None]

    def load_weights(self, folder):
        pass


class SkipsExperts(MockEngine):
    def load_weights(self, folder):
        tensors = {name: x for name, x in self.read(folder).state_dict().items() if "experts" not in name}
        self.models[None].load_state_dict(tensors, strict=False)


class DamagesALayer(MockEngine):
    def load_weights(self, folder):
        super().load_weights(folder)
        self.models[None].model.layers[0].mlp.down_proj.weight *= 0.9


class KeepsItsCache(MockEngine):
    """It samples after the keys and values of the weights that first saw a prompt."""

    first = None

    def generate(self, model, prompt, options, count, seed):
        if len(prompt) < 16 or count < 2:
            return super().generate(model, prompt, options, count, seed)
        self.first = self.first or model(torch.tensor([prompt[:-1]])).past_key_values

        def after_the_cache(ids):
            return model(ids[:, len(prompt) - 1 :], past_key_values=copy.deepcopy(self.first))

        return super().generate(after_the_cache, prompt, options, count, seed)


def sync_and_train(server, trainer, folder, learning_rate, syncs=3, name="sglang", **keys):
    """Sends the first weights, and then those after each step."""
    datum = tiny.next_token_datum(list(range(3, 200, 2)))

    async def run():
        config = EngineConfig(name=name, url=server.url, **keys)
        engine = RemoteEngine(config, server.url, load_vocabulary(trainer.model.name, None), folder / "weights")
        try:
            await engine.start()
            for _ in range(syncs):
                async with engine.serving(replace(trainer.frozen_weights(), probe=score_probe(trainer))):
                    trainer.forward_backward([datum], "cross_entropy")
                    trainer.optim_step(AdamParams(learning_rate=learning_rate))
        finally:
            await engine.close()

    with server:
        asyncio.run(run())


def test_the_gap_is_a_median_and_is_relative_for_unlikely_tokens():
    assert median_gap([-1, -2, -3], [-1.1, -1.8, -9]) == pytest.approx(0.2)
    assert median_gap([-40], [-41]) == pytest.approx(0.25)


def test_the_trainers_probe_is_scored_once_for_each_version(model_of, tmp_path):
    client, engine = tiny.perturb(TrainingClient(model_of())), EngineConfig(name="vllm", url="http://127.0.0.1:1")
    learner = TextLearner(client, lambda _: Phase(sapwood.LoopConfig()), 6, 0, True, engine)
    probe = learner.snapshot().probe
    expected = tiny.plain_logprobs(tiny.plain_model(client, tmp_path / "moved"), tiny.next_token_datum(probe.tokens))
    assert probe.logprobs == pytest.approx(expected.tolist(), abs=1e-4) and learner.snapshot().probe is probe
    TrainingClient(client.model).save_state(tmp_path / "fresh")
    learner.load(tmp_path / "fresh")  # other weights, with the same version
    assert median_gap(probe.logprobs, learner.snapshot().probe.logprobs) > 0.05
    assert TextLearner(client, lambda _: Phase(sapwood.LoopConfig()), 6, 0, True).snapshot().probe is None


@pytest.mark.parametrize(
    ("lora_rank", "dtype", "rate"),
    [(4, "bfloat16", 1e-4), (0, "float32", 1e-5), pytest.param(0, "bfloat16", 1e-4, marks=slow)],
)
def test_a_server_that_loads_nothing_is_found_after_one_small_step(model_of, tmp_path, lora_rank, dtype, rate):
    trainer = TrainingClient(model := model_of(dtype=dtype), lora_rank=lora_rank)
    with pytest.raises(SapwoodError, match=r"accepted version 1 .* loaded nothing"):
        sync_and_train(LoadsNothing(model.name, dtype=model.dtype), trainer, tmp_path, rate)
    assert not (tmp_path / "weights").exists()


@pytest.mark.parametrize(("dtype", "rate"), [("float32", 2e-3), pytest.param("bfloat16", 3e-2, marks=slow)])
def test_a_server_that_skips_the_experts_is_found(model_of, tmp_path, dtype, rate):
    trainer = TrainingClient(model := model_of("qwen3_moe", dtype=dtype), lora_rank=0)
    with pytest.raises(SapwoodError, match=r"agreed at version \d, so it has loaded only part"):
        sync_and_train(SkipsExperts(model.name, dtype=model.dtype), trainer, tmp_path, rate, syncs=8)


@slow
def test_a_first_load_that_does_a_little_damage_is_not_taken_for_rounding(model_of, tmp_path):
    trainer = TrainingClient(model := model_of(), lora_rank=0)
    with pytest.raises(SapwoodError, match=r"version 0 .* median of 0\.0.* loading has damaged"):
        sync_and_train(DamagesALayer(model.name), trainer, tmp_path, 1e-3)


def test_a_prefix_cache_from_other_weights_is_found(model_of, tmp_path):
    trainer = TrainingClient(model := model_of(), lora_rank=0)
    with pytest.raises(SapwoodError, match="kept the prefix cache"):
        sync_and_train(KeepsItsCache(model.name), trainer, tmp_path, 1e-3, name="vllm")


@slow
@pytest.mark.parametrize("rate", [1e-9, 1e-6, 1e-2])
@pytest.mark.parametrize("lora_rank", [4, 0])
@pytest.mark.parametrize(("ours", "theirs"), [("bfloat16", BF16), ("float32", BF16), ("bfloat16", FP32)])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_rounding_and_small_updates_pass(model_of, tmp_path, caplog, architecture, ours, theirs, lora_rank, rate):
    trainer = TrainingClient(model := model_of(architecture, dtype=ours), lora_rank=lora_rank, lora_experts=False)
    sync_and_train(MockEngine(model.name, dtype=theirs), trainer, tmp_path, rate, syncs=5)
    assert trainer.version == 5 and ("loop.tis_cap=2" in caplog.text) == (ours == "float32")


@slow
def test_a_limit_of_the_users_own_replaces_ours(model_of, tmp_path):
    other, trainer = tiny.save_model("llama", tmp_path / "other", seed=1), TrainingClient(model_of())
    sync_and_train(MockEngine(other), trainer, tmp_path, 1e-3, max_probe_gap=2)
    with pytest.raises(SapwoodError, match=r"the limit is 0\.001\b"):
        sync_and_train(MockEngine(trainer.model.name, dtype=BF16), trainer, tmp_path, 1e-3, max_probe_gap=1e-3)


@slow
@pytest.mark.parametrize("layout", [(), ("cluster.address=local",)], ids=["one process", "cluster"])
def test_a_run_stops_before_it_samples_with_weights_that_were_not_loaded(config_of, folder_of, tmp_path, layout):
    with LoadsNothing(folder_of("llama")) as server, pytest.raises(SapwoodError, match="loaded nothing"):
        sapwood.train(config_of(f"engine={{name: vllm, url: '{server.url}'}}", "loop.batch_size=6", *layout))
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 1


@slow
@pytest.mark.parametrize(
    "layout", [("cluster.fsdp=true",), ("cluster.backend=megatron", "cluster.pipeline_parallel=2")], ids=str
)
def test_a_sharded_learners_probe_and_importance_weights_agree_with_the_engine(config_of, folder_of, layout):
    if "megatron" in layout[0]:
        pytest.importorskip("megatron.core")
    keys = "model.lora_rank=0", "cluster.component_placement={actor: '0:0-1', rollout: '0'}", "eval.every_steps=0"
    keys += "loop.batch_size=6", "loop.num_substeps=2", "loop.tis_cap=2", "loop.iterations=2"
    with MockEngine(folder_of("llama")) as server:
        lines = sapwood.train(config_of(f"engine={{name: vllm, url: '{server.url}'}}", *keys, *layout)).metrics()
    assert [line["tis_weight"] for line in lines] == pytest.approx([1, 1], abs=1e-4)
    assert server.routes.count("/collective_rpc") == 2
