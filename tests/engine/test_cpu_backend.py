"""The cpu back end gives the same bits however it is run, and its compiled code is cached and fits each processor."""

import os
import platform
import subprocess
import sys
import threading

import pytest
import tiny
import torch
from tiny import STEM, sampled_data

import sapwood
from sapwood import AdamParams, SamplingClient, TrainingClient
from sapwood.cli.checkup import print_checkup
from sapwood.commands.check import check
from sapwood.engine.backends.cpu.kernels import launch
from sapwood.engine.backends.cpu.kernels.layers import swiglu
from sapwood.engine.backends.cpu.matmul_dispatch import takes_kernel

ON_X86 = pytest.mark.skipif(not takes_kernel(999, torch.float32), reason="here torch multiplies many rows")


@pytest.fixture
def use_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def two_steps(model, reuse_bytes=2**26):
    client, found = tiny.perturb(TrainingClient(model, lora_rank=4)), []
    for _ in range(2):
        data = sampled_data(client.sampler_for_next_update(reuse_bytes), max_tokens=20)
        found.append([x.tolist() for x in client.forward_backward(data, "cross_entropy").logprobs])
        client.optim_step(AdamParams(learning_rate=0.01))
    return found, [x.tolist() for x in client.parameters.values()]


@ON_X86
def test_threads_free_cores_packing_and_reuse_change_no_bit(model_of, use_threads, monkeypatch):
    use_threads(1)
    expected = two_steps(model_of("wide"))
    use_threads(3)
    counts = iter([3, 3, 1, 2] * 10**4)
    monkeypatch.setattr(launch._runtime()[0], "_free_cores", lambda: next(counts))
    assert two_steps(model_of("wide")) == expected
    monkeypatch.setenv("SAPWOOD_MEMORY_GB", "0.1")
    assert two_steps(model := model_of("wide"), reuse_bytes=0) == expected
    assert model.head.op.packed.of(model.head, False) == (None, None)


@ON_X86
@pytest.mark.parametrize(("architecture", "rank"), [("odd", 4), ("llama", 0)])
def test_sampler_and_trainer_give_the_same_bits_for_each_version(model_of, architecture, rank):
    client = TrainingClient(model_of(architecture), lora_rank=rank)
    for _ in range(2):
        client.forward_backward([tiny.next_token_datum(STEM)], "cross_entropy")
        client.optim_step(AdamParams(learning_rate=0.01))
        samples = tiny.sample(client.save_weights_and_get_sampling_client(), STEM, 3, max_tokens=40, stop=())
        scored = client.forward([tiny.sample_datum(STEM, sample) for sample in samples]).logprobs
        assert [tuple(x.tolist()) for x in scored] == [sample.logprobs for sample in samples]


def test_decoding_replays_a_graph_until_a_tile_of_replies_has_ended(model_of, monkeypatch):
    graphs, replay = [], launch.Graph.replay
    monkeypatch.setattr(launch.Graph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    sampler, plain = SamplingClient(model_of()), SamplingClient(model_of(fast_paths=False))
    ours, expected = (tiny.sample(x, STEM, 24, max_tokens=30, stop=list(range(10, 25))) for x in (sampler, plain))
    assert [x.tokens for x in ours] == [x.tokens for x in expected]
    assert len(graphs) == 29 and len(set(graphs)) < len({len(x.tokens) for x in ours}) - 3


def test_a_packed_weight_that_is_changed_in_place_is_packed_again(model_of):
    models = model_of(), model_of(fast_paths=False)
    tiny.sample(SamplingClient(models[0]), [5, 6])
    assert models[0].head.op.packed.of(models[0].head, False)[0] is not None
    for model in models:
        model.decoder.layers[0].mlp.up_proj.weight.mul_(-2)
    assert len({tiny.sample(SamplingClient(model), STEM, max_tokens=8)[0].tokens for model in models}) == 1


def test_weights_that_are_being_trained_are_never_packed(model_of, tmp_path):
    client, data = TrainingClient(model_of(), lora_rank=0), [tiny.next_token_datum(STEM)]
    with torch.inference_mode():
        client.forward(data)
    client.forward_backward(data, "cross_entropy")
    client.optim_step(AdamParams(learning_rate=0.01))
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), data)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_busy_core_does_not_make_openmp_end_and_start_threads(use_threads, monkeypatch):
    use_threads(4)
    monkeypatch.setattr(launch._runtime()[0], "count", lambda: 3)
    x, threads = torch.ones(2**18), []
    for _ in range(20):
        assert (swiglu(x, x) + x).unique().numel() == 1
        threads.append(set(os.listdir("/proc/self/task")))
    assert len(set.union(*threads) - threads[0]) < 5


def test_a_graph_holds_no_packing_and_is_dropped_with_its_last_request(model_of, monkeypatch):
    client, sizes, replay = TrainingClient(model_of(), lora_rank=0), set(), launch.Graph.replay
    monkeypatch.setattr(launch.Graph, "replay", lambda graph: sizes.add(len(graph._launches)) or replay(graph))
    for sampler in SamplingClient(client.model), client.save_weights_and_get_sampling_client():
        tiny.sample(sampler, [5])  # the second time, the first pass on new weights is already a graph
    assert len(sizes) == 1 and not sampler._scheduler.decoder._steps


def test_the_sleeping_team_lasts_only_while_cores_are_busy(use_threads, monkeypatch):
    threads = launch._runtime()[0]
    use_threads(2)
    for free in 2, 1, 2:
        monkeypatch.setattr(threads, "_free_cores", lambda free=free: free)
        assert threads.count() == free
        for thread in (teams := [x for x in threading.enumerate() if "_stop_spinning" in x.name]):
            thread.join(0.1 if free == 1 else 10)
        assert sum(thread.is_alive() for thread in teams) == (free == 1)


@pytest.mark.parametrize(("host_cores", "teams"), [(4, [4]), (256, [])])
def test_no_sleeping_team_is_started_in_a_small_share_of_a_large_host(monkeypatch, host_cores, teams):
    threads, started, done = launch._runtime()[0], [], threading.Event()
    monkeypatch.setattr(threads._openmp, "omp_get_num_procs", lambda: host_cores)
    monkeypatch.setattr(threads._openmp, "GOMP_parallel", lambda *given: started.append(given[2]))
    done.set()
    threads._stop_spinning(2, done)
    assert started == teams


@pytest.mark.slow
def test_bf16_keeps_graphs_packing_and_reuse(config_of, monkeypatch):
    functions, call = set(), launch.Kernel.__call__
    monkeypatch.setattr(
        launch.Kernel, "__call__", lambda x, *given: functions.add(x._function.__name__) or call(x, *given)
    )
    monkeypatch.setattr("sapwood.engine.backends.logprobs.FEW_TOKENS", 0)  # so that whole rows of logits are made
    run = sapwood.train(config_of("model.dtype=bfloat16"))
    assert {"_pack", "_copy_rows", "_swiglu", "_attend_backward", "_exponentials"} <= functions
    assert all(line["float_bits"] == 16 and line["logprob_gap"] < 0.05 for line in run.metrics())


@pytest.mark.parametrize("has_bf16", [True, False])
def test_check_says_when_bf16_would_pay(config_of, monkeypatch, capsys, has_bf16):
    monkeypatch.setattr("sapwood.engine.backends.cpu.cpu_backend.HAS_BF16_DOT", has_bf16)
    print_checkup(check(config := config_of(), 1), config)
    assert ("model.dtype=bfloat16" in capsys.readouterr().out) == has_bf16


NORM = """
import torch
from sapwood.engine.backends.cpu.kernels import layers
assert layers.rms_norm(torch.full([1, 3], 2.0), torch.ones(3), 0.0).tolist() == [[1, 1, 1]]
print(*(entry.cache_hits for entry, _ in layers._rms_norm._compiled.values()))
"""


@pytest.mark.slow
def test_compiled_code_is_cached_and_works_with_no_compiler_or_cache(tmp_path):
    def hits(**variables):
        done = subprocess.run([sys.executable, "-c", NORM], env={"PATH": "", **variables}, capture_output=True)
        return int(done.stdout), b"Set NUMBA_CACHE_DIR" in done.stderr

    assert [hits(NUMBA_CACHE_DIR=tmp_path) for _ in range(2)] == [(0, False), (1, False)]
    for index in tmp_path.rglob("*.nbi"):
        index.write_bytes(b"")
    assert hits(NUMBA_CACHE_DIR=tmp_path) == (0, True)
    assert hits(NUMBA_CACHE_DIR=os.devnull, NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator") == (0, True)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "")])
def test_the_kernels_are_right_on_older_processors(name, features):
    variables = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", os.path.join(os.path.dirname(__file__), "test_cpu_kernels.py")]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
