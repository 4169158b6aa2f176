"""Groups, messages, channels and sharded training, on a real local Ray."""

import os
import random
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest
import tiny
import torch
from crews import Batch, Napper, Talker, assert_all_end, descendants, train_once, train_spread
from safetensors.torch import load_file

import sapwood
from sapwood.cluster.runtime.handle import Handle
from sapwood.config.model import ModelConfig
from sapwood.engine.trainer.trainer_state import read_fields
from sapwood.net.addresses import is_loopback
from sapwood.system import progress
from sapwood.system.progress import note_progress, on_progress
from sapwood.text.factories import load_model


@pytest.fixture(scope="module")
def cluster():
    before = descendants()
    with sapwood.Cluster(timeout_seconds=120) as cluster:
        yield cluster
        started = set(descendants()) - set(before)
    assert_all_end(started)


@pytest.fixture(scope="module")
def pair(cluster):
    return Talker.create_group(greeting="hi").launch(cluster, "0:0-1")


def test_a_call_fans_out_to_all_ranks_or_some(pair):
    assert pair.greet().wait() == ["hi 0 of 2", "hi 1 of 2"]
    assert pair.on(1).greet().wait() == ["hi 1 of 2"]
    with pytest.raises(AttributeError, match="Did you mean greet"):
        pair.great()


def test_an_error_or_a_deadline_names_the_worker(pair):
    with pytest.raises(sapwood.SapwoodError, match=r"(?s)Talker worker 1 failed.*ZeroDivisionError"):
        pair.run(lambda worker: 1 / (1 - worker.rank)).wait()
    handle = pair.run(lambda worker: time.sleep(worker.rank) or worker.rank)
    with pytest.raises(TimeoutError, match=r"worker \d has not answered in 0.1 s"):
        handle.wait(0.1)
    assert handle.wait() == [0, 1]


def test_a_wait_ends_only_when_the_worker_makes_no_progress(pair):
    def work(worker, moves):
        on_progress(partial(worker.worker_info.progress, 1), 0)
        for _ in range(30):
            time.sleep(0.1)
            if moves:
                note_progress()
        return "done"

    hasty = [replace(member, info=replace(member.info, timeout=1.5)) for member in pair.on(0)._members]
    pair.on(0).run(lambda worker: worker.worker_info.progress()).wait()  # the first use imports torch
    assert Handle(hasty, "run", work, True).wait() == ["done"]
    with pytest.raises(TimeoutError, match=r"worker 0 has not answered in 1.5 s, and has shown no progress"):
        Handle(hasty, "run", work, False).wait()


def test_a_worker_reports_its_samplers_progress(pair, folder_of):
    def sample(worker, folder):
        before, progress._listeners[0].due = worker.worker_info.progress(), 0
        tiny.sample(sapwood.SamplingClient(sapwood.Model(folder, device="cpu")), [5])
        return worker.worker_info.progress() - before

    assert pair.on(1).run(sample, folder_of("llama")).wait()[0] > 0


def test_workers_send_and_broadcast_dataclasses_of_tensors(pair):
    batch = Batch(
        "b", {"x": torch.arange(12).view(3, 4).T, "y": torch.ones(2, dtype=torch.bfloat16), "z": torch.ones(0)}
    )
    sent = pair.on(1).run(lambda worker: worker.send(batch, "Talker", 0))
    (received,) = pair.on(0).run(lambda worker: worker.recv("Talker", 1)).wait()
    shared = pair.run(lambda worker: worker.broadcast(batch if worker.rank else None, source=1)).wait()
    assert sent.wait() == [None]
    for copy in (received, *shared):
        assert copy.name == "b"
        torch.testing.assert_close(copy.tensors, batch.tensors)


def test_a_local_ray_listens_only_on_loopback(pair):
    pair.run(lambda worker: worker.broadcast(1)).wait()
    sockets = [found for process in (psutil.Process(), *descendants()) for found in process.net_connections("tcp")]
    hosts = {found.laddr.ip.removeprefix("::ffff:") for found in sockets if found.status == "LISTEN"}
    assert hosts and all(map(is_loopback, hosts))


def test_a_channel_is_bounded_weighs_its_batches_and_loses_nothing_at_a_deadline(pair):
    channel = sapwood.Channel.create("samples", maxsize=3)

    def produce(worker):
        own = sapwood.Channel.connect("samples")
        for number in range(6):
            own.put(torch.full((100_000,), number), weight=number)

    producing = pair.on(0).run(produce)
    assert [int(x[0]) for x in channel.get_batch(100)] == [0, 1, 2]  # all that fits
    producing.wait()
    with pytest.raises(TimeoutError, match="stayed full"):
        channel.put("more", timeout=0.1)
    assert pair.on(1).run(lambda _, own: [int(x[0]) for x in own.get_batch(7)], channel).wait() == [[3, 4]]
    with pytest.raises(TimeoutError, match="too little"):
        channel.get_batch(6, timeout=0.1)
    assert (channel.qsize(), int(channel.get()[0])) == (1, 5)
    with pytest.raises(sapwood.InputError, match="already a channel"):
        sapwood.Channel.create("samples")
    channel.close()
    with pytest.raises(sapwood.SapwoodError, match="is closed"):
        channel.get()


def test_async_methods_run_side_by_side_and_a_death_is_reported(cluster):
    group = Napper.create_group().launch(cluster, sapwood.ExplicitPlacement([[0]]))
    first, second = group.meet(), group.meet()
    pids = first.wait()
    assert pids == second.wait() != [os.getpid()]
    waiting = group.meet()
    psutil.Process(pids[0]).kill()
    with pytest.raises(sapwood.WorkerLostError, match="Napper worker 0 has died"):
        waiting.wait()
    group.close()


def test_a_launch_that_cannot_work_says_why(cluster, pair):
    for placement, message in [
        ("999", "have CPU slots 0-"),
        (sapwood.NodePlacement(labels={"role": "sim"}), "no node has the labels"),
        ("0", "already running"),
    ]:
        with pytest.raises(sapwood.InputError, match=message):
            Talker.create_group().launch(cluster, placement)
    with pytest.raises(sapwood.SapwoodError, match="no greeting"):
        Talker.create_group(None).launch(cluster, "0", name="other")


def assert_trains_as_one_process(
    group, folder, tmp_path, lora_rank, fsdp, tensor_parallel, adapter=(), most_held=0.9, **model_settings
):
    rng = random.Random(0)
    prompts = [[rng.randrange(3, tiny.VOCAB) for _ in range(length)] for length in (20, 3, 7)]
    uneven = [
        tiny.next_token_datum(
            prompt + [rng.randrange(3, tiny.VOCAB) for _ in range(rng.randrange(1, 9))], rng.random() / 50
        )
        for prompt, count in zip(prompts, (6, 1, 2), strict=True)
        for _ in range(count)
    ]
    batches = [uneven, uneven[:1], []]  # the second leaves a rank with no work
    config = ModelConfig(name=str(folder), device="cpu", token_budget=9, **model_settings)
    settings = {"lora_rank": lora_rank, "lora_head": bool(lora_rank), "value_head": True} | dict(adapter)
    first = tiny.perturb(sapwood.TrainingClient(model := load_model(config), **settings))
    first.forward_backward(uneven, "cross_entropy")
    first.optim_step(sapwood.AdamParams())
    first.save_state(tmp_path / "start")

    expected, norm = train_once(model, settings, tmp_path / "start", batches, tmp_path / "one")
    arguments = (config, fsdp, tensor_parallel, settings, tmp_path / "start", batches, tmp_path / "many")
    for outputs, own_norm, held in group.run(train_spread, *arguments).wait():
        assert own_norm == pytest.approx(norm, rel=1e-5)
        assert (held < most_held * model.module.num_parameters()) == (fsdp or tensor_parallel > 1)
        for output, alone in zip(outputs, expected, strict=True):
            for name in ("logprobs", "entropy", "values", "loss", "metrics"):
                torch.testing.assert_close(getattr(output, name), getattr(alone, name), atol=1e-4, rtol=1e-5)
    many, one = (read_fields(tmp_path / name)["adam"] for name in ("many", "one"))
    torch.testing.assert_close(many, one, atol=1e-5, rtol=1e-5)
    many, one = ({name: state["exp_avg"] for name, state in side.items()} for side in (many, one))
    assert max(gradient.abs().max() for name, gradient in one.items() if "layers" in name or ".h." in name) > 0.01
    torch.testing.assert_close(many, one, atol=1e-5 * max(1, *(x.abs().max().item() for x in one.values())), rtol=0)
    many, one = (load_file(next((tmp_path / name).glob("*.safetensors"))) for name in ("many", "one"))
    torch.testing.assert_close(many, one, atol=1e-5, rtol=0)


@pytest.mark.parametrize("lora_rank", [4, 0])
@pytest.mark.parametrize(("fsdp", "tensor_parallel"), [(False, 1), (True, 1), (False, 2)])
def test_two_ranks_give_the_gradients_of_one_process(pair, folder_of, tmp_path, lora_rank, fsdp, tensor_parallel):
    assert_trains_as_one_process(pair, folder_of("odd"), tmp_path, lora_rank, fsdp, tensor_parallel)


@pytest.mark.parametrize(("architecture", "fsdp"), [("llama", True), ("gpt2", True), ("gemma2", False)])
def test_so_do_other_architectures_with_recomputed_layers(pair, folder_of, tmp_path, architecture, fsdp):
    assert_trains_as_one_process(
        pair, folder_of(architecture), tmp_path, 0, fsdp, 2 - fsdp, gradient_checkpointing=True
    )


@pytest.mark.parametrize(("architecture", "lora_rank", "fsdp"), [("qwen3_5", 0, True), ("qwen3_5", 4, False)])
def test_so_do_hybrid_models(pair, folder_of, tmp_path, architecture, lora_rank, fsdp):
    most_held = 0.9 if fsdp else 0.95  # tensor parallelism leaves the vision tower whole
    assert_trains_as_one_process(
        pair, folder_of(architecture), tmp_path, lora_rank, fsdp, 2 - fsdp, most_held=most_held
    )


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "fsdp"), [("qwen3_moe", True), ("qwen3_moe", False), ("gpt_oss", True)])
def test_so_do_adapted_experts_and_routers(pair, folder_of, tmp_path, architecture, fsdp):
    folder, adapter = folder_of(architecture), {"lora_routers": True}
    most_held = 0.9 if fsdp else 0.95  # tensor parallelism leaves the experts whole
    assert_trains_as_one_process(
        pair, folder, tmp_path, 4, fsdp, 2 - fsdp, adapter, most_held, gradient_checkpointing=fsdp
    )


def test_so_do_frozen_recurrent_layers_under_fsdp(pair, folder_of, tmp_path):
    assert_trains_as_one_process(pair, folder_of("lfm2"), tmp_path, 4, True, 1, {"lora_mlp": False})


@pytest.mark.slow
def test_four_ranks_are_tensor_parallel_in_pairs(cluster, folder_of, tmp_path):
    group = Talker.create_group().launch(cluster, "0:0-3", name="four")
    assert_trains_as_one_process(group, folder_of("odd"), tmp_path, 4, False, 2)
    group.close()


def test_a_model_with_no_plan_for_tensor_parallelism_is_refused(pair, folder_of, tmp_path):
    with pytest.raises(sapwood.InputError, match=r"Use cluster\.fsdp"):
        assert_trains_as_one_process(pair, folder_of("gpt2"), tmp_path, 4, False, 2)
