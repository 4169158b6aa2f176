"""What the script claims, each checked from the hosts themselves or from the run folders."""

import gzip
import json
import sys
import time

import torch
import yaml
from network import HOME, SHARED
from safetensors.torch import load_file

_BEGAN = time.monotonic()


def require(holds, claim):
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"{time.monotonic() - _BEGAN:4.0f} s  ok: {claim}", flush=True)


def check_separate(hosts):
    for what, command in {
        "name": "uname -n",
        "address": "ip -4 -brief address show eth0 | grep -o '10[.0-9]*'",
        "process table": "readlink /proc/self/ns/pid",
    }.items():
        require(len({host.run("sh", "-ec", command) for host in hosts}) == len(hosts), f"each host has its own {what}")
    routes = {line.split()[0] for host in hosts for line in host.run("ip", "route").splitlines()}
    require(routes == {"10.77.0.0/24"}, "no host has a route to anything but the others")

    def folders_in_common(writer, reader):
        folders = " ".join(line.split()[1] for line in writer.run("cat", "/proc/mounts").splitlines())
        each, mark = f"for d in {folders}; do", f"$d/from-{writer.name}"
        writer.run("sh", "-c", f"{each} touch {mark}; done; true")
        found = reader.run("sh", "-c", f"{each} test -e {mark} && echo $d; done; true").split()
        writer.run("sh", "-c", f"{each} rm -f {mark}; done; true")
        return found

    common = [folders_in_common(writer, reader) for writer in hosts for reader in hosts if reader is not writer]
    require(all(found == [str(SHARED)] for found in common), f"of all the mounts, the hosts share only {SHARED}")
    owners = [host.name for host in hosts if host.run("find", HOME, SHARED, "-name", "task.py", "-o", "-name", "*.csv")]
    require(owners == ["head"], "only the driver's host has the reward, the loss and the data")


def check_spread(hosts):
    commands = {host.name: host.commands() for host in hosts}
    for component in ("actor", "rollout"):
        used = [name for name, own in commands.items() if any(x.startswith(f"ray::{component}_") for x in own)]
        require(used == ["head", component], f"{component} workers run on the hosts {' and '.join(used)}")


def check_same_run(run, undisturbed):
    loop = yaml.safe_load(run.config_path.read_text())["loop"]
    steps, episodes = list(range(1, loop["iterations"] + 1)), loop["batch_size"] * loop["group_size"]
    require([line["step"] for line in run.metrics()] == steps, f"the metrics have steps 1 to {steps[-1]}, once each")
    logged = [record["step"] for record in _rollouts(run, "train")]
    require(logged == sorted(steps * episodes), f"the rollouts have each step's {episodes} episodes, once each")
    same = all(_rollouts(run, kind) == _rollouts(undisturbed, kind) for kind in ("train", "eval"))
    require(same, "every reply, log-prob and reward equals the undisturbed run's")
    norms, expected = ([line["grad_norm"] for line in each.metrics()] for each in (run, undisturbed))
    require(all(norms) and norms == expected, "every step has a gradient, of the same norm as in that run")
    require(run.evaluations() == undisturbed.evaluations() != [], "the evaluations are the same")
    final, expected = (_tensors(each.checkpoint_path(steps[-1])) for each in (run, undisturbed))
    same = final.keys() == expected.keys() and all(torch.equal(final[name], expected[name]) for name in final)
    require(final and same, f"the last checkpoint's {len(final)} tensors are the same, bit for bit")
    require(_files(run) == _files(undisturbed), "the run folders have the same files, so no worker left any behind")


def _rollouts(run, kind):
    files = sorted(run.folder.glob(f"rollouts/*_{kind}.jsonl.gz"))
    return [json.loads(line) for file in files for line in gzip.decompress(file.read_bytes()).splitlines()]


def _tensors(folder):
    files = folder.rglob("*.safetensors")
    return {(file.relative_to(folder), name): x for file in files for name, x in load_file(file).items()}


def _files(run):
    return {path.relative_to(run.folder) for path in run.folder.rglob("*")}
