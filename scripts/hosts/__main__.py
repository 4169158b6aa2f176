"""Trains across three hosts, with faults and without, and compares the runs: `python scripts/hosts [KEY=VALUE ...]`.

The hosts are Linux namespaces. `head` has the driver, an actor and a rollout worker on CPU slots 0 and 1, `actor` has
the other actor on slot 2, and `rollout` has the other rollout worker on slot 3. Any spare slots follow.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import yaml
from network import HOME, SHARED, Host, enter_private_network

from sapwood.runs.run_folder import Run

sys.path.append(str(Path(__file__).parents[2] / "tests"))

FAULTS = ("rollout:30", "actor:30", "rollout:lost")
PORT = 6379
OBJECT_STORE_BYTES = 100_000_000
RAY_SETTINGS = {
    "RAY_grpc_keepalive_timeout_ms": "120000",
    "RAY_health_check_failure_threshold": "8",
    "RAY_USAGE_STATS_REPORT_URL": "",
}
"""Those that docs/guides/cluster.md gives."""


def start_hosts(folder, spare_slots):
    (folder / "shared").mkdir(parents=True)
    hosts = {name: Host(name, number, folder) for number, name in enumerate(("head", "actor", "rollout"), start=1)}
    for host in hosts.values():
        host.meet(other for other in hosts.values() if other is not host)
    head = hosts["head"]
    (head.disk / "home/ray_bootstrap_config.yaml").write_text("{}")
    head.run("ray", "get-auth-token", "--generate")
    for host in hosts.values():
        if host is not head:
            shutil.copytree(head.disk / "home/.ray", host.disk / "home/.ray")
        role = ["--head", f"--port={PORT}", "--disable-usage-stats", "--include-dashboard=false"]
        role = role if host is head else [f"--address={head.address}:{PORT}"]
        slots = {"head": 2, "actor": 1, "rollout": 1 + spare_slots}[host.name]
        size = [f"--num-cpus={slots}", f"--object-store-memory={OBJECT_STORE_BYTES}"]
        with (host.disk / "ray.log").open("w") as log:
            command = ["ray", "start", *role, f"--node-ip-address={host.address}", *size]
            if host.start(*command, variables=RAY_SETTINGS, output=log).wait():
                sys.exit(f"FAILED: ray start. See {log.name}")
    return hosts


def write_project(folder, head, steps):
    """The model goes in the shared folder, and the user's own files in the driver's home."""
    import tiny

    tiny.save_model("llama", folder / "shared/model")
    home = head.disk / "home"
    shutil.copy(Path(__file__).with_name("task.py"), home)
    (home / "rows.csv").write_text("prompt\n" + "".join(f"Question {number}?\n" for number in range(40)))
    config = {
        "model": {"name": str(SHARED / "model"), "lora_rank": 4, "device": "cpu"},
        "env": {"name": "dataset", "path": "rows.csv", "reward": "task.py:reward"},
        "loop": {"iterations": steps, "batch_size": 4, "group_size": 4, "learning_rate": 1e-3, "loss": "task.py:loss"},
        "sampling": {"max_new_tokens": 8},
        "scoring": {"workers": 1, "timeout_seconds": 600},
        "eval": {"every_steps": 3},
        "checkpoint": {"every_steps": 2},
        "cluster": {"address": "auto", "component_placement": {"actor": "0,2", "rollout": "1,3"}},
    }
    (home / "config.yaml").write_text(yaml.safe_dump(config))
    return home / "config.yaml"


def train(name, folder, head, overrides):
    with (folder / f"{name}.log").open("w") as log:
        command = ["sapwood", "train", HOME / "config.yaml", f"output_dir={SHARED / name}", *overrides]
        driver = head.start(*command, variables=RAY_SETTINGS, output=log)
    driver.log = Path(log.name)
    return driver, Run(folder / "shared" / name)


def main():
    parser = argparse.ArgumentParser("python scripts/hosts", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of the run's config, such as cluster.fsdp=true")
    faults = f"in order, each HOST:SECONDS for a partition or HOST:lost (default: {','.join(FAULTS)})"
    parser.add_argument("--faults", default=",".join(FAULTS), help=faults)
    parser.add_argument("--spare-slots", type=int, default=0, help="free CPU slots on the rollout host")
    parser.add_argument("--folder", type=Path, help="a new folder for the hosts' disks and the logs, which is kept")
    options = parser.parse_args()
    enter_private_network()

    from claims import check_same_run, check_separate, check_spread, require
    from faults import Fault, Injection, Pause, wait_for

    faults = [Fault.parse(text) for text in options.faults.split(",")]
    folder = (options.folder or Path(tempfile.mkdtemp(prefix="sapwood-hosts-"))).resolve()
    print(f"The logs are in {folder}.", flush=True)
    hosts = start_hosts(folder, options.spare_slots)
    head = hosts["head"]
    write_project(folder, head, steps=2 * len(faults) + 1)
    check_separate(list(hosts.values()))

    def finish(driver, name):
        wait_for(f"the end of the {name} run", lambda: driver.poll() is not None, driver)
        require(driver.returncode == 0, f"the {name} run ends with status 0")

    pause = Pause(head, "reward-1")
    driver, undisturbed = train("undisturbed", folder, head, options.overrides)
    pause.wait(driver)
    check_spread(hosts.values())
    pause.release()
    finish(driver, "undisturbed")

    # At an even step, the one before is logged and not yet saved, so a restart has to take it back.
    injections = [Injection(fault, 2 * number, hosts) for number, fault in enumerate(faults, start=1)]
    driver, run = train("disturbed", folder, head, options.overrides)
    for injection in injections:
        injection.strike(driver, run)
    finish(driver, "disturbed")
    for line in driver.log.read_text().splitlines():
        if line.startswith("warning:"):
            print(f"        it logged: {line}")
    check_same_run(run, undisturbed)


if __name__ == "__main__":
    main()
