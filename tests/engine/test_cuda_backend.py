"""The CUDA back end as a whole: on a GPU if there is one, and otherwise on the CPU with stand-ins."""

import asyncio
import gc
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

pytest.importorskip("triton")
from cuda_stand_ins import use_cuda_backend, use_flash_stand_in

from sapwood import AdamParams, InputError, Model, SamplingClient, SamplingParams, TrainingClient
from sapwood.engine.backends import selection
from sapwood.engine.backends.cuda import (
    cuda_backend,
    cuda_decoder,
    graphs,
    kernel_checks,
    sized_backend,
    sized_decoder,
    trial,
)
from sapwood.engine.backends.cuda.flash_plan import plan_flash
from sapwood.engine.backends.cuda.model_shape import AttentionShape, ModelShape
from sapwood.engine.model import device
from sapwood.engine.parallel.fsdp import FullySharded

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEM = np.random.default_rng(0).integers(3, 200, 70).tolist()
TOKEN_BYTES = 640  # of qwen3's cache: 2 layers of 2 heads of 16 keys and 16 values, and 32 hidden, in fp32
SHAPE = ModelShape(DEVICE, "float32", 32, [AttentionShape(2, 1, 16, 16, None, None)])


@pytest.fixture
def model_of(folder_of, monkeypatch):
    if DEVICE == "cpu":
        use_cuda_backend(monkeypatch)

    def load(architecture="qwen3", **settings):
        model = Model(folder_of(architecture), **{"device": DEVICE, "dtype": "float32"} | settings)
        assert model.backend.name == "cuda"
        return model

    return load


def assert_trainer_agrees(client, prompts, samples):
    data = [tiny.sample_datum(*pair) for pair in zip(prompts, samples, strict=True)]
    recorded = [torch.tensor(sample.logprobs) for sample in samples]
    torch.testing.assert_close(client.forward(data).logprobs, recorded, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "rank"),
    [
        ("qwen3", 4),
        ("qwen3_5", 4),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("llama", 0), ("gemma2", 4), ("gpt_oss", 0)]),
    ],
)
def test_samples_logprobs_and_gradients_equal_plain_transformers(model_of, tmp_path, architecture, rank):
    client = tiny.perturb(TrainingClient(model_of(architecture, token_budget=50), lora_rank=rank), 0.02)
    plain = tiny.plain_model(client, tmp_path)
    prompts = [[*STEM, 4], [*STEM, 4], [*STEM, 4, 9], [*STEM, 5, 6], STEM[::-1], [8]]  # decoding overlaps prefill
    samples = tiny.sample_each(client.save_weights_and_get_sampling_client(), prompts, temperature=0, max_tokens=5)
    assert [sample.tokens for sample in samples] == [tiny.plain_greedy(plain, prompt, 5) for prompt in prompts]
    data = [tiny.sample_datum(*pair) for pair in zip(prompts, samples, strict=True)]
    tiny.assert_matches_plain(client, plain, [replace(x, weights=[0.1] * len(x.target_tokens)) for x in data])


@pytest.mark.parametrize(
    ("rank", "captures"), [(4, [1, 1]), pytest.param(0, [1, 2], marks=pytest.mark.slow)], ids=["lora", "full"]
)
def test_an_adapters_versions_share_a_graph_and_each_gets_its_own_results(model_of, monkeypatch, rank, captures):
    client, made, graph = TrainingClient(model_of(), lora_rank=rank), [], graphs._Graph
    monkeypatch.setattr(graphs, "_Graph", lambda *given: made.append(1) or graph(*given))
    for count in captures:
        client.forward_backward([tiny.next_token_datum(STEM[:9])], "cross_entropy")
        client.optim_step(AdamParams(learning_rate=0.01))
        sampler = client.save_weights_and_get_sampling_client()
        assert_trainer_agrees(client, [[5, 6]] * 3, tiny.sample(sampler, [5, 6], 3, max_tokens=5, stop=()))
        del sampler
        gc.collect()  # as in a run, the next step gets a new scheduler
        assert len(made) == count


@pytest.mark.slow
def test_graphs_are_captured_again_when_the_cache_or_the_slot_table_moves(model_of):
    client = TrainingClient(model_of())
    sampler, seen = client.save_weights_and_get_sampling_client(), []
    for prompt in [5, 6], STEM, [7] * 260:
        assert_trainer_agrees(client, [prompt], tiny.sample(sampler, prompt, max_tokens=4, stop=()))
        seen += sampler._scheduler.decoder._graphs._graphs.values()
    assert len(set(map(id, seen))) == 3


@pytest.mark.slow
def test_requests_that_outgrow_the_cache_are_preempted_and_sample_the_same(model_of, monkeypatch):
    monkeypatch.setattr(sized_decoder, "RESERVE_AHEAD", 2)
    monkeypatch.setattr(sized_decoder, "FIRST_EXPECTED_REPLY", 2)
    prompts, runs = [[5, 6, 7], [5, 6, 8], [9, 9]], []
    for capacity in (99, 17):
        sampler = SamplingClient(model_of(kv_cache_gb=(capacity + 0.5) * TOKEN_BYTES / 1e9))
        samples = tiny.sample_each(sampler, prompts, max_tokens=8, stop=())
        runs.append(([sample.tokens for sample in samples], sampler.tokens_computed))
        index = sampler._scheduler.decoder.cache.index
        assert index.size <= capacity and index._reserved == 0
    assert runs[0][0] == runs[1][0] and runs[0][1] < runs[1][1]


@pytest.mark.slow
def test_requests_are_admitted_by_the_length_that_replies_have_had(model_of, monkeypatch):
    monkeypatch.setattr(sized_decoder, "RESERVE_AHEAD", 1)
    sampler, batches = SamplingClient(model_of(kv_cache_gb=41 * TOKEN_BYTES / 1e9)), []
    decoder, prompts = sampler._scheduler.decoder, [[3 + i, 4] for i in range(6)]
    advance = decoder.advance
    monkeypatch.setattr(decoder, "advance", lambda batch: batches.append(len(batch)) or advance(batch))
    tiny.sample_each(sampler, prompts, max_tokens=18, stop=range(tiny.VOCAB))  # each ends at its first token
    assert batches == [2, 4]  # at first there is room for two of 20 tokens


@pytest.mark.parametrize("cache", ["auto", pytest.param(1e-3, marks=pytest.mark.slow)])
def test_a_step_that_runs_out_of_memory_is_retried_with_a_smaller_cache_or_budget(model_of, monkeypatch, cache):
    client, faults, decode = TrainingClient(model_of(kv_cache_gb=cache)), [0, 1], cuda_decoder.CudaDecoder._decode

    def failing(*given):
        if faults and faults.pop(0):
            raise torch.OutOfMemoryError
        decode(*given)

    monkeypatch.setattr(cuda_decoder.CudaDecoder, "_decode", failing)
    sampler = client.save_weights_and_get_sampling_client()
    before = sampler._scheduler.decoder.capacity, client.model.token_budget
    assert_trainer_agrees(client, [[5, 6]] * 2, tiny.sample(sampler, [5, 6], 2, max_tokens=5, stop=()))
    shares = sampler._scheduler.decoder.capacity / before[0], client.model.token_budget / before[1]
    assert not faults and shares == pytest.approx((0.8, 1) if cache == "auto" else (1, 0.5), abs=0.01)


@pytest.mark.slow
def test_a_micro_batch_takes_fewer_branches_to_gather_its_keys_at_once(model_of, monkeypatch, tmp_path):
    monkeypatch.setattr(cuda_backend.CudaBackend, "_max_keys", 150)
    monkeypatch.setattr(cuda_backend, "BRANCH_KEYS", 1)
    client = tiny.perturb(TrainingClient(model_of(), lora_rank=4), 0.02)
    use_flash_stand_in(monkeypatch)  # on a GPU too, since the real kernel takes no fp32
    monkeypatch.setattr(cuda_backend, "supports_flash", lambda *_: True)
    data = [tiny.next_token_datum([*STEM[:fork], 200 + fork % 7, 9], 0.01) for fork in range(66, 5, -6)]
    batches = client.model.backend.split([np.array(datum.model_input) for datum in data]).forward
    assert len(batches) > 1 and all(len(plan_flash(x.tree.branches, None, 150).cuts) == 2 for x in batches)
    tiny.assert_matches_plain(client, tiny.plain_model(client, tmp_path), data)


@pytest.mark.slow
def test_sizes_follow_free_memory_unless_they_are_given(model_of, monkeypatch):
    auto, given, found = model_of(), model_of(token_budget=100, kv_cache_gb=1e-3), []
    for free in (10**7, 4 * 10**7):
        monkeypatch.setattr(device, "free_bytes", lambda device, free=free: free)
        for model in auto, given:
            model.backend.split([np.arange(3)])
            found.append((model.token_budget, model.backend.new_decoder().capacity))
    assert found[1] == found[3] == (100, 10**6 // TOKEN_BYTES)
    assert 3.5 < found[2][0] / found[0][0] < 5 and 3.5 < found[2][1] / found[0][1] < 5
    assert found[2][0] * auto.backend.memory.activation_bytes < 4 * 10**7 and found[2][1] * TOKEN_BYTES < 4 * 10**7


@pytest.mark.slow
def test_training_all_weights_plans_for_all_that_it_saves(model_of):
    sizes = []
    for recomputes in False, True:
        model = model_of(gradient_checkpointing=recomputes)
        for rank in 4, 0:
            TrainingClient(model, lora_rank=rank).forward([tiny.next_token_datum(STEM[:3])])
            sizes.append(model.backend.memory.activation_bytes)
    assert sizes[:2] == sizes[2:] and sizes[1] > 1.1 * sizes[0]


@pytest.mark.parametrize(("free", "is_kept"), [pytest.param(10**9, True, marks=pytest.mark.slow), (10**5, False)])
def test_a_large_idle_cache_is_freed_for_the_update(model_of, monkeypatch, free, is_kept):
    client = TrainingClient(model_of())
    tiny.sample(sampler := client.save_weights_and_get_sampling_client(), STEM, max_tokens=1)
    monkeypatch.setattr(device, "free_bytes", lambda device: free)
    client.forward_backward([tiny.next_token_datum(STEM[:3])], "cross_entropy")
    assert bool(sampler._scheduler.decoder.cache.nbytes) == is_kept


@pytest.mark.slow
def test_an_update_that_cannot_fit_beside_running_requests_preempts_them(model_of, monkeypatch):
    client = TrainingClient(model_of("qwen3_5"))
    sampler = client.save_weights_and_get_sampling_client()
    decoder, expected = sampler._scheduler.decoder, tiny.sample(sampler, [5, 6], max_tokens=4, stop=())

    async def run():
        pending = asyncio.create_task(sampler.sample([5, 6], 1, SamplingParams(max_tokens=4, stop=(), seed=0)))
        while not decoder._leases:
            await asyncio.sleep(0)
        monkeypatch.setattr(device, "free_bytes", lambda device: 10**3 if decoder.cache.nbytes else 10**9)
        client.forward_backward([tiny.next_token_datum(STEM[:3])], "cross_entropy")
        assert not decoder.cache.nbytes and client.model.token_budget > 256
        return await pending

    assert asyncio.run(run())[0].tokens == expected[0].tokens


@pytest.mark.skipif(DEVICE == "cuda", reason="it shards over gloo")
@pytest.mark.parametrize("rank", [pytest.param(4, marks=pytest.mark.slow), 0])
def test_under_fsdp_the_kernels_give_the_plain_gradients(model_of, folder_of, monkeypatch, tmp_path, rank):
    data, target = [tiny.next_token_datum([*STEM, 4 + i, 9], 0.01) for i in range(3)], torch.device("cpu", 0)
    tiny.perturb(start := TrainingClient(model_of(), lora_rank=rank), 0.02)
    plain = tiny.plain_model(start, tmp_path)
    monkeypatch.setattr(selection, "is_cuda", lambda device: device == target)
    monkeypatch.setattr(sized_backend.SizedBackend, "_scratch_bytes", 10**5)  # several chunks of logits
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = model_of(target_device=target, token_budget=50)
        (client := TrainingClient(model, lora_rank=rank, plan=FullySharded(torch.device("cpu")))).load_state(tmp_path)
        assert model.backend.memory is None
        tiny.assert_matches_plain(client, plain, data)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("fault", [lambda query, *_, **__: query, lambda *_, **__: 1 / 0], ids=["wrong", "raising"])
def test_a_faulty_kernel_falls_back_with_a_notice(model_of, folder_of, monkeypatch, caplog, fault):
    monkeypatch.setattr(cuda_decoder, "decode_attend", fault)
    model = Model(folder_of("qwen3"), device=DEVICE, dtype="float32")
    assert model.backend.name == "tree" and "runs without the cuda back end" in caplog.text
    assert tiny.sample(SamplingClient(model), STEM)[0].tokens


def test_the_checks_name_a_kernel_that_is_wrong_only_in_backward(monkeypatch):
    assert kernel_checks.first_mismatch(SHAPE) is None
    monkeypatch.setattr(kernel_checks.CudaLayerOps, "gate", lambda _, gate, up: gate * gate.detach().sigmoid() * up)
    assert kernel_checks.first_mismatch(SHAPE) == "SwiGLU differs from the plain path in backward"


@pytest.mark.parametrize(
    ("owner", "name", "failure"),
    [
        (kernel_checks.CudaDeltaRule, "step", "the delta rule's decoding step"),
        (kernel_checks.CudaConvolution, "convolve", "the short convolution"),
        (kernel_checks.CudaVocabularyOps, "inverse_cdf", "the sampling kernel"),
    ],
)
def test_the_checks_cover_a_hybrid_models_kernels(model_of, folder_of, monkeypatch, owner, name, failure):
    shapes, kernel = [], getattr(owner, name)
    monkeypatch.setattr(cuda_backend, "kernel_failure", lambda shape: shapes.append(shape) or "the load stops here")
    Model(folder_of("qwen3_5"), device=DEVICE, dtype="float32")
    assert (shapes[0].convolutions, shapes[0].delta_rules) == ([(80, 4, False, "silu")], [(4, 8, 12)])
    monkeypatch.setattr(owner, name, lambda *given: kernel(*given) + 1)
    monkeypatch.setattr(kernel_checks, "_attention_checks", lambda *_: ())
    assert kernel_checks.first_mismatch(shapes[0]) == f"{failure} differs from the plain path in forward"


@pytest.mark.slow
def test_a_reply_advances_its_recurrent_state_in_place_once_it_has_its_own(model_of, monkeypatch):
    client, copied, move = TrainingClient(model_of("qwen3_5")), [], cuda_decoder.move_rows
    assert "forward" in vars(client.model.decoder.norm)  # its fused layers passed their trial

    def counting(pools, sources, targets):
        copied.append(int((sources != targets).sum()))
        move(pools, sources, targets)

    monkeypatch.setattr(cuda_decoder, "move_rows", counting)
    samples = tiny.sample(client.save_weights_and_get_sampling_client(), [5, 6], 2, max_tokens=4, stop=())
    assert copied == [2, 0, 0]
    assert_trainer_agrees(client, [[5, 6]] * 2, samples)


@pytest.mark.parametrize(
    ("program", "failure", "runs"),
    [
        ("print('null')", None, "x"),
        ("print('\"RoPE differs\"')", "RoPE differs, with {", "x"),
        ("import os; os.abort()", "killed by signal 6, with {", "xx"),
        ("raise RuntimeError('no C compiler\\nSee the manual.')", "failed: RuntimeError: no C compiler, with {", "xx"),
    ],
)
def test_the_trial_outlives_a_crash_and_remembers_only_a_verdict(monkeypatch, tmp_path, program, failure, runs):
    (tmp_path / "checks.py").write_text(f"open({str(tmp_path / 'runs')!r}, 'a').write('x')\n{program}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kernel_checks, "__name__", "checks")
    monkeypatch.setattr(trial, "describe_setup", lambda device: "a card")
    monkeypatch.setattr(trial, "user_cache_path", lambda name: tmp_path)
    for _ in range(2):
        assert failure in trial.kernel_failure(SHAPE) if failure else trial.kernel_failure(SHAPE) is None
    assert (tmp_path / "runs").read_text() == runs


@pytest.mark.skipif(DEVICE == "cuda", reason="it needs a device that can't be opened")
def test_the_trial_runs_in_its_own_process_unless_that_cannot_open_the_device(monkeypatch, tmp_path):
    monkeypatch.setattr(trial, "describe_setup", lambda device: "a card")
    monkeypatch.setattr(trial, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(kernel_checks, "first_mismatch", lambda shape: "it ran here")
    assert trial.kernel_failure(SHAPE) is None
    assert trial.kernel_failure(replace(SHAPE, device="xpu")).startswith("it ran here")


@pytest.mark.gpu
def test_with_no_c_compiler_a_model_falls_back_with_a_notice(folder_of, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(trial, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    monkeypatch.delenv("CC", raising=False)
    model = Model(folder_of("llama"), device="cuda")
    assert model.backend.name == "tree" and "C compiler" in caplog.text and torch.cuda.get_device_name() in caplog.text
    assert tiny.sample(SamplingClient(model), STEM)[0].tokens


@pytest.mark.gpu
def test_a_model_that_reads_from_the_device_decodes_without_graphs(model_of, caplog):
    client = TrainingClient(model_of("dynamic_rope"))
    assert "without CUDA graphs" in caplog.text
    assert_trainer_agrees(client, [STEM], tiny.sample(client.save_weights_and_get_sampling_client(), STEM))
    with pytest.raises(InputError, match="cuda_graphs is true"):
        model_of("dynamic_rope", cuda_graphs=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "architecture",
    [
        "llama",
        "qwen3",
        "gpt2",
        "sliding",
        "gemma2",
        "differential",
        "qwen3_moe",
        "qwen3_5",
        "lfm2",
        "gpt_oss",
        "nemotron_h",
    ],
)
def test_in_bf16_hundreds_of_rows_sample_what_the_trainer_scores(model_of, architecture):
    client = tiny.perturb(TrainingClient(model_of(architecture, dtype="bfloat16"), lora_rank=4), 0.02)
    sampler = client.save_weights_and_get_sampling_client()
    assert sampler._scheduler.decoder._graphs or architecture in ("qwen3_moe", "gpt_oss", "nemotron_h")
    samples = tiny.sample(sampler, STEM, 300, max_tokens=200)
    data = [tiny.sample_datum(STEM, one) for one in samples]
    gaps = torch.cat(client.forward(data).logprobs) - torch.tensor([x for one in samples for x in one.logprobs])
    assert gaps.abs().mean() < 0.02
