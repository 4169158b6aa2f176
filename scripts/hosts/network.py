"""Hosts that are Linux namespaces, on a switch that leads nowhere else. It takes util-linux, iproute2 and bwrap."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import sapwood

SHARED = Path("/shared")
HOME = Path("/home/user")
_SWITCH = "switch0"
_INSIDE = "SAPWOOD_HOSTS_INSIDE"
_UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
_PACKAGES = Path(sapwood.__file__).parents[1]
_SOFTWARE = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives", "/sys/devices/system"]


def why_unavailable():
    """None if this machine lets its user make the namespaces."""
    if missing := [name for name in ("unshare", "nsenter", "ip", "bwrap") if not shutil.which(name)]:
        return f"{missing[0]} is not installed"
    trial = f"ip link add {_SWITCH} type bridge && ip link add type veth && bwrap --unshare-pid --bind / / true"
    done = subprocess.run([*_UNSHARE, "sh", "-c", trial], capture_output=True, text=True)
    return f"can't make namespaces: {done.stderr.strip()}" if done.returncode else None


def enter_private_network():
    """Restarts this program in namespaces of its own, whose processes and devices all end with it."""
    if _INSIDE not in os.environ:
        if reason := why_unavailable():
            sys.exit(reason)
        inner = subprocess.Popen([*_UNSHARE, *sys.orig_argv], env=os.environ | {_INSIDE: "1"})
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: inner.kill())  # unshare ignores the gentler signals
        sys.exit(inner.wait())
    _ip("link", "add", _SWITCH, "up", "type", "bridge")


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, stdout=subprocess.PIPE).stdout


class Host:
    """It has its own address, name, processes, /tmp, /dev/shm and home. It may write to `SHARED` and no other folder.

    `disk` is where this program sees its /tmp and home.
    """

    def __init__(self, name, number, folder):
        self.name, self.address, self.disk = name, f"10.77.0.{number}", folder / name
        self._port, self._mac = f"port{number}", f"02:00:00:00:00:{number:02x}"
        self.is_up = True
        self._pid = self._boot(folder / "shared")
        peer = ["peer", "name", "eth0", "address", self._mac, "netns", str(self._pid)]
        _ip("link", "add", self._port, "up", "master", _SWITCH, "type", "veth", *peer)
        self.run("sh", "-ec", f"ip address add {self.address}/24 dev eth0; ip link set eth0 up")

    def _boot(self, shared):
        for own in ("tmp", "home", "etc"):
            (self.disk / own).mkdir(parents=True)
        # Debian and Ubuntu resolve a machine's own name to loopback, which is no use to its peers.
        (self.disk / "etc/hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n")
        (self.disk / "etc/nsswitch.conf").write_text("hosts: files\n")
        (self.disk / "etc/passwd").write_text(f"root:x:0:0::{HOME}:/bin/sh\n")
        mounts = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/dev/shm", "--bind", shared, SHARED]
        for own, path in (("tmp", "/tmp"), ("home", HOME), ("etc", "/etc")):
            mounts += ["--bind", self.disk / own, path]
        for path in (*_SOFTWARE, sys.base_prefix, sys.prefix, _PACKAGES):
            mounts += ["--ro-bind-try", path, path]
        spaces = ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--hostname", self.name]
        info, info_end = os.pipe()
        command = ["bwrap", *spaces, *mounts, "--info-fd", str(info_end), "sh", "-c", "echo; exec sleep infinity"]
        self._machine = subprocess.Popen(command, stdout=subprocess.PIPE, pass_fds=[info_end])
        os.close(info_end)
        if not self._machine.stdout.readline():
            sys.exit(f"can't start the host {self.name}")
        with open(info) as file:
            return json.load(file)["child-pid"]

    def meet(self, others):
        """Fixes the peers' hardware addresses. Otherwise ARP would turn a silent partition into "no route to host"."""
        for other in others:
            self.run("ip", "neighbour", "replace", other.address, "lladdr", other._mac, "dev", "eth0")

    def start(self, *command, variables=None, output=subprocess.PIPE):
        path = f"{Path(sys.executable).parent}:/usr/bin:/usr/sbin:/bin:/sbin"
        own = {"PATH": path, "HOME": str(HOME), "PYTHONPATH": str(_PACKAGES), "LANG": "C.UTF-8"} | (variables or {})
        enter = ["nsenter", f"--target={self._pid}", "--mount", "--net", "--pid", "--uts", "--ipc", "--root"]
        command = [*enter, "env", f"--chdir={HOME}", *map(str, command)]
        return subprocess.Popen(command, env=own, stdin=subprocess.DEVNULL, stdout=output, stderr=output, text=True)

    def run(self, *command):
        process = self.start(*command)
        output, errors = process.communicate()
        if process.returncode:
            raise RuntimeError(f"{command} failed on {self.name}: {errors}")
        return output.strip()

    def commands(self):
        """The command line of each of its processes."""
        return self.run("sh", "-c", r"for p in /proc/[0-9]*; do tr '\0' ' ' < $p/cmdline; echo; done").splitlines()

    def packets_sent(self):
        return json.loads(_ip("-json", "-statistics", "link", "show", self._port))[0]["stats64"]["rx"]["packets"]

    def disconnect(self):
        """Its link stays up, and every packet to or from it is dropped. It can still write to the shared folder."""
        _ip("link", "set", self._port, "nomaster")

    def reconnect(self):
        _ip("link", "set", self._port, "master", _SWITCH)

    def power_off(self):
        """Its peers hear nothing, not even a closed connection."""
        self.disconnect()
        os.kill(self._pid, signal.SIGKILL)
        self._machine.communicate()
        self.is_up = False
