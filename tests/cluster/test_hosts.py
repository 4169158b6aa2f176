"""What a run needs once its workers are on other hosts, and the whole run across three network namespaces."""

import os
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hosts.network import why_unavailable

import sapwood
from sapwood.cluster import supervisor
from sapwood.cluster.runtime import handle, host
from sapwood.cluster.worker_config import WorkerConfig
from sapwood.config.cluster import ClusterConfig

INFO = host.WorkerInfo("id", "actor", "group", 1, 2, "cpu", ("127.0.0.1", 0), 1800.0)


@pytest.mark.parametrize(("chosen", "expected"), [({}, "eth1"), ({"GLOO_SOCKET_IFNAME": "ib0"}, "ib0")])
def test_gloo_uses_the_interface_of_rays_address_unless_the_user_chose(monkeypatch, chosen, expected):
    addresses = {"lo": "127.0.0.1", "eth0": "192.0.2.1", "eth1": "192.0.2.10"}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {k: [SimpleNamespace(address=x)] for k, x in addresses.items()})
    monkeypatch.setattr(os, "environ", dict(chosen))
    host._bind_gloo_to("192.0.2.10")
    assert os.environ["GLOO_SOCKET_IFNAME"] == expected


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("[gloo/transport/tcp/pair.cc:537] Read error: Connection reset by peer", sapwood.WorkerLostError),
        ("ProcessGroupGloo::allreduce: unsupported layout", sapwood.SapwoodError),
    ],
)
def test_a_collectives_error_does_not_wait_for_the_rank_that_hangs(monkeypatch, message, kind):
    def member(future):
        call = SimpleNamespace(remote=lambda *_: SimpleNamespace(future=lambda: future))
        return handle.Member(SimpleNamespace(call=call), INFO)

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(put=lambda value: value))
    monkeypatch.setattr(handle, "CAUSE_SECONDS", 0.01)
    failed = Future()
    failed.set_result(host.ActorHost._as_failure(SimpleNamespace(worker_info=INFO), RuntimeError(message)))
    with pytest.raises(sapwood.SapwoodError, match=message[-18:]) as raised:
        handle.Handle([member(Future()), member(failed)], "update").wait(30)
    assert type(raised.value) is kind


def test_progress_is_reported_again_after_the_stores_connection_broke(monkeypatch):
    def broken(*_):
        raise RuntimeError("Connection reset by peer")

    connections = iter([SimpleNamespace(add=broken), SimpleNamespace(add=lambda *_: 7)])
    monkeypatch.setattr("torch.distributed.TCPStore", lambda *_, **__: next(connections))
    assert (INFO.progress(1), INFO.progress(1)) == (0, 7)
    host._connect.cache_clear()


def test_a_host_that_lacks_the_models_folder_says_so(tmp_path):
    sent = WorkerConfig({"model": {"name": str(tmp_path / "model")}}, [], [], {})
    with pytest.raises(sapwood.InputError, match=r"can't see .*model\. It must be on shared storage"):
        sent.config(Path("/"))


class FullGroup:
    """Six workers on a cluster with no free resource. A site is its node's letter and a number."""

    def __init__(self, alive):
        self.alive, self.sites = alive, ["a0", "a1", "b0", "b1", "b2", "b3"]
        self.nodes = [site[0] for site in self.sites]
        self.members = [SimpleNamespace(info=SimpleNamespace(id=rank)) for rank in range(6)]

    def replace(self, rank, site):
        if site[0] not in self.alive:
            raise sapwood.InputError("no room")
        self.sites[rank], self.nodes[rank] = site, site[0]


def lose_node_b(alive):
    cluster = SimpleNamespace(live_nodes=lambda: alive, wait_for_nodes=lambda nodes: None)
    watcher, group = supervisor.Supervisor(cluster, ClusterConfig(max_restarts=1), {}, None), FullGroup(alive)
    actors = SimpleNamespace(members=[SimpleNamespace(info=INFO)])
    watcher._groups.update(rollout=group, actor=actors)
    for rank in range(2, 6):
        watcher.recover(sapwood.WorkerLostError("died", rank))
    return group.sites


def test_a_lost_node_is_one_restart_and_its_workers_spread_over_the_survivors_resources():
    assert lose_node_b({"a"}) == ["a0", "a1"] * 3


def test_a_node_whose_actor_is_missed_before_ray_misses_the_node_is_one_restart(monkeypatch):
    alive = {"a", "b"}
    cluster = SimpleNamespace(live_nodes=lambda: alive, wait_for_nodes=lambda nodes: alive.discard("b"))
    watcher, group = supervisor.Supervisor(cluster, ClusterConfig(max_restarts=1), {}, None), FullGroup(alive)
    actors = SimpleNamespace(members=[SimpleNamespace(info=INFO)], nodes=["b"], kill=lambda: None)
    watcher._groups.update(rollout=group, actor=actors)
    monkeypatch.setattr(watcher, "start", lambda *_: None)
    watcher.on_learner_lost(sapwood.WorkerLostError("died", INFO.id))
    watcher.restart_actors(object)
    watcher.recover(sapwood.WorkerLostError("died", 2))
    assert group.sites[2] == "a0"


def test_a_run_stops_when_no_rollout_worker_has_a_node_left():
    with pytest.raises(sapwood.SapwoodError, match="no other has room for its rollout workers"):
        lose_node_b(set())


@pytest.mark.slow
def test_a_run_across_three_hosts_survives_partitions_and_a_lost_host(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    command = [sys.executable, Path(__file__).parents[2] / "scripts/hosts", "--folder", tmp_path / "hosts"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (done.stdout.count("cut off for 30 s"), done.stdout.count("host was lost")) == (2, 1)
    assert "bit for bit" in done.stdout
