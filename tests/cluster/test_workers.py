"""Groups, messages and channels, on a real local Ray."""

import os
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest
import tiny
import torch
from crews import Batch, Napper, Talker, assert_all_end, descendants

import sapwood
from sapwood.cluster.runtime.handle import Handle
from sapwood.net.addresses import is_loopback
from sapwood.system import progress
from sapwood.system.progress import note_progress, on_progress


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
