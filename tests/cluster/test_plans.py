"""What is decided before any process starts: placements, shares of a batch, and how values are packed."""

import asyncio
import pickle
import sys
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import sapwood
from sapwood.cluster.rollout_workers import RunAhead
from sapwood.cluster.runtime import code_bundle
from sapwood.cluster.runtime.serialization import pack
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.config.permissions import Permissions, restricted_to
from sapwood.config.saving import config_to_yaml
from sapwood.config.warm_start import Phase
from sapwood.core.records import Episode, Score
from sapwood.engine.tree.prefix_tree import balance_by_subtree


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        ("all", "gpu", [[0], [1], [2], [3], [4], [5]]),
        ("1-2", "gpu", [[1], [2]]),
        ("0-1:0-3", "gpu", [[0], [0], [1], [1]]),
        ("0-3:0-1", "cpu", [[0, 1], [2, 3]]),
        ("0:0-1, 3, 4-5:3", "cpu", [[0], [0], [3], [4, 5]]),
        ("per_node", "cpu", [[0, 1, 2, 3], [4, 5]]),
        ("per_node", "gpu", [[0], [1], [2], [3], [4], [5]]),
    ],
)
def test_a_placement_gives_each_process_its_resources(text, kind, expected):
    assert list(map(list, sapwood.PlacementStrategy.parse(text).place([4, 2], kind))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("0..3", "can't read"), ("3-1", "backwards"), ("0-1:1-2", "no gap"), ("0-2:0-1", "evenly"), ("all,1", "alone")],
)
def test_a_wrong_placement_is_refused(text, message):
    with pytest.raises(sapwood.InputError, match=message):
        sapwood.PlacementStrategy.parse(text).place([4], "cpu")


ENGINE = "engine={name: vllm, url: 'http://127.0.0.1:1'}"
MEGATRON = ["cluster.backend=megatron", "model.lora_rank=0"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.component_placement.actors=0"], "Did you mean actor"),
        (["cluster.component_placement={'actor,rollout': 0, actor: 1}"], "places actor twice"),
        (["cluster.component_placement.actor.node_group=big"], "node_groups has no 'big'"),
        (["cluster.component_placement.env=0"], "has no env component"),
        (["cluster.adress=local"], "Did you mean cluster.address"),
        (["cluster.address=ray://127.0.0.1:1"], "HOST:PORT"),
        (["cluster.pipeline_parallel=2"], "needs cluster.backend=megatron"),
        (["cluster.backend=megatron"], "needs model.lora_rank=0"),
        ([*MEGATRON, "cluster.fsdp=true"], "fsdp is for the torch back end"),
        ([*MEGATRON, "cluster.pipeline_parallel=3"], "doesn't divide the 2 layers .* Values that fit: 1, 2."),
        ([*MEGATRON, "cluster.tensor_parallel=4"], "doesn't divide the 2 key-value heads"),
        (["cluster.variables=[NOT_SET_ANYWHERE]"], "is not set"),
        (["loop.max_staleness=1"], "Add cluster.address=local"),
        (["cluster={}", "loop.max_staleness=1", "loop.loss=cross_entropy"], "importance weights"),
        ([ENGINE, "sampling.top_p=0.9"], "couldn't score"),
        ([ENGINE, "engine.url=['http://127.0.0.1:1', 'http://127.0.0.1:2']"], "a server for each rollout"),
    ],
)
def test_a_wrong_config_is_refused(config_of, tmp_path, overrides, message):
    with pytest.raises(sapwood.InputError, match=message):
        sapwood.train(config_of(*overrides))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("architecture", "cause"), [("qwen3_moe", "a qwen3_moe model"), ("qwen3_5", "a qwen3_5 model"), ("odd", "biases")]
)
def test_megatron_refuses_a_model_before_anything_starts(config_of, folder_of, tmp_path, architecture, cause):
    with pytest.raises(sapwood.InputError, match=f"{cause}.* with cluster.fsdp"):
        sapwood.train(config_of(*MEGATRON, f"model.name={folder_of(architecture)}"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("override", ["cluster={}", ENGINE])
def test_a_submitted_job_needs_leave_to_run_code(override):
    with (
        restricted_to(Permissions(["HuggingFaceTB/SmolLM2-135M-Instruct"])),
        pytest.raises(sapwood.InputError) as error,
    ):
        sapwood.load_config({"env": "arithmetic"}, [override, "output_dir=null"])
    assert any("--allow-code" in line for line in str(error.value).splitlines())


def test_the_sections_are_saved_without_a_key_and_can_be_turned_off(config_of, tmp_path):
    config = config_of("cluster.component_placement={'actor,rollout': 0}", ENGINE, "engine.api_key=hunter2hunter2")
    (tmp_path / "saved.yaml").write_text(text := config_to_yaml(config))
    assert "hunter2" not in text
    assert sapwood.load_config(tmp_path / "saved.yaml", ["engine.api_key=hunter2hunter2"]) == config
    assert sapwood.load_config(tmp_path / "saved.yaml", ["cluster=null", "engine=null"]) == config_of()


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), max_size=7), st.integers(1, 3))
def test_no_other_cuts_between_leaves_give_a_smaller_largest_tree(sequences, count):
    def largest(parts):
        return max(len({tuple(x[: n + 1]) for x in part for n in range(len(x))}) for part in parts)

    parts = balance_by_subtree([np.array(x) for x in sequences], count)
    assert (len(parts), sorted(i for part in parts for i in part)) == (count, list(range(len(sequences))))
    leaves, size = sorted(sequences), len(sequences)
    cuts = combinations([*range(size + 1), size], count - 1)
    best = min(largest([leaves[a:b] for a, b in pairwise([0, *cut, size])]) for cut in cuts)
    assert largest([[sequences[i] for i in part] for part in parts]) == best


def test_a_packed_view_takes_only_its_own_elements():
    big = torch.arange(100_000.0).view(1000, 100)
    value = [big[3, ::2], big[:1, 5], big[:0], torch.tensor(True), big[0].bfloat16(), big[0, 0].expand(4)]
    sent = pickle.dumps(pack(value))
    assert len(sent) < 3000
    torch.testing.assert_close(pickle.loads(sent).open(), value, rtol=0, atol=0)


def test_a_worker_without_the_users_files_gets_copies(config_of, tmp_path, monkeypatch):
    (tmp_path / "neighbour_of_score.py").write_text("WORTH = 7")
    source = "def reward(completion, row):\n    from neighbour_of_score import WORTH\n    return WORTH"
    (tmp_path / "score.py").write_text(source)
    sent = WorkerConfig.of(config_of("cluster={}", f"env.reward={tmp_path}/score.py:reward"), None)
    bundle = code_bundle.CodeBundle.of(sent.files)
    for name in ("score.py", "neighbour_of_score.py", "rows.csv"):
        (tmp_path / name).unlink()
    monkeypatch.setattr(code_bundle, "_session_dir", lambda: str(tmp_path / "node"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    env = sent.config(bundle.unwrap()).env
    assert Path(env.options["path"]).is_relative_to(tmp_path / "node")
    assert (len(env.bind()().tasks()), env.options["reward"].bind()("", {})) == (8, 7)


def test_a_batch_is_played_by_the_weights_of_max_staleness_steps_before():
    played = []

    class Collector:
        async def collect(self, policy, step, draw):
            played.append((step, policy))
            return [(Episode(step, Score(policy)),)]

    async def run():
        ahead = RunAhead(Collector(), lambda _: Phase(sapwood.LoopConfig(iterations=5, max_staleness=2)))
        for step in range(1, 6):
            ((episode,),) = await ahead.collect(step - 1, step, 0)
            assert (episode.task, episode.staleness) == (step, step - 1 - episode.score.reward)
            assert len(played) == min(step + 2, 5)  # begun before the update, which gives them no turn

    asyncio.run(run())
    assert played == [(1, 0), (2, 0), (3, 0), (4, 1), (5, 2)]


@pytest.mark.parametrize(("chip", "kind"), [("M3-Pro", "cpu"), ("M1", "cpu"), ("H100", "gpu"), ("M60", "gpu")])
def test_an_apple_gpu_is_not_taken_for_a_cuda_one(monkeypatch, chip, kind):
    node = {"NodeID": "a", "Resources": {"CPU": 8, "GPU": 1}, "Labels": {"ray.io/accelerator-type": chip}}
    monkeypatch.setattr(sapwood.Cluster, "_nodes", lambda cluster: [node])
    (site,) = object.__new__(sapwood.Cluster).locate(sapwood.PlacementStrategy.parse("per_node"))
    assert site.kind == kind
