"""Workers for the cluster's tests, and ways to start Ray nodes and to kill a run's workers."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

import sapwood


@dataclass
class Batch:
    name: str
    tensors: dict


class Talker(sapwood.Worker):
    def __init__(self, greeting="hello"):
        if greeting is None:
            raise ValueError("no greeting")
        self.greeting = f"{greeting} {self.rank} of {self.world_size}"

    def run(self, function, *arguments):
        return function(self, *arguments)

    def greet(self):
        return self.greeting


class Napper(sapwood.Worker):
    async def meet(self):
        """Returns only once a second call has come."""
        self.barrier = getattr(self, "barrier", None) or asyncio.Barrier(2)
        await self.barrier.wait()
        return os.getpid()


def train_once(model, settings, start, batches, end, plan=None):
    """Each batch's reference and trained outputs, then the summed gradient and its norm. It steps, and saves.

    Last comes how many of the model's parameters this process holds.
    """
    from sapwood.engine.trainer.training_client import TrainingClient

    client = TrainingClient(model, **settings, plan=plan)
    client.load_state(start)
    outputs = []
    for data in batches:
        outputs += [client.forward(data, reference=True), client.forward_backward(data, loss, entropy=True)]
    norm = client.optim_step(sapwood.AdamParams(beta1=0, learning_rate=1e-3, eps=1e-3))  # its mean is then the gradient
    outputs.append(client.forward(batches[0]))
    client.save_state(end)
    held = model.module.parameters() if settings["lora_rank"] else client.parameters.values()
    return outputs, norm, sum(getattr(x, "_local_tensor", x).numel() for x in held)


def loss(batch):
    batch.log("entropy", batch.entropy)
    return -batch.weights * batch.logprobs + 0.01 * batch.entropy + 0.01 * (batch.values - 1) ** 2


def train_spread(worker, config, layout, *arguments):
    import torch

    from sapwood.config.cluster import ClusterConfig
    from sapwood.text.factories import load_parallel

    assert worker.process_group.size() == worker.world_size
    model, plan = load_parallel(config, torch.device(worker.device), ClusterConfig(**layout))
    return train_once(model, *arguments, plan)


def descendants(process=None):
    found = []
    for child in (process or psutil.Process()).children(recursive=True):
        with suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE:
                found.append(child)
    return found


def workers_named(name, under=None):
    found = []
    for child in descendants(under):
        with suppress(psutil.Error):
            if "".join(child.cmdline()).startswith(f"ray::{name}"):
                found.append(child)
    return found


def killing(plan):
    """An `on_step` that kills the named worker the first time that each planned step is logged."""

    def on_step(metrics):
        if name := plan.pop(metrics["step"], None):
            (worker,) = workers_named(name)
            worker.kill()

    return on_step


def assert_all_end(processes, seconds=20):
    deadline = time.monotonic() + seconds
    while True:
        alive = []
        for process in processes:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process.cmdline())
        if not alive:
            return
        assert time.monotonic() < deadline, alive
        time.sleep(0.1)


_NODES = """
import sys
from ray.cluster_utils import Cluster
from sapwood.cluster.runtime.ray_session import local_only

with local_only():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    nodes = [cluster.add_node(num_cpus=1, labels={"role": "sim"}) for _ in range(int(sys.argv[1]))]
print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextmanager
def ray_nodes(count):
    """A head and `count` nodes labelled role=sim, on loopback. Gives the address, and those nodes' own processes."""
    command = [sys.executable, "-c", _NODES, str(count)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        address, *pids = owner.stdout.readline().split()
        started = descendants(psutil.Process(owner.pid))
        try:
            yield address, [psutil.Process(int(pid)) for pid in pids]
        finally:
            owner.communicate(timeout=60)
            for process in started:
                with suppress(psutil.Error):
                    process.kill()
