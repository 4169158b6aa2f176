"""Runs each measurement in a process of its own, and describes the machine."""

import json
import os
import platform
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from subprocess import PIPE

import psutil
from workloads import END_OF_TURN

from sapwood.system.memory import MMAP_BYTES, TRIM_BYTES

# A peer gets the allocator settings that `sapwood train` gives itself.
PEER_ENVIRONMENT = {
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={MMAP_BYTES}:glibc.malloc.trim_threshold={TRIM_BYTES}"
}
_BY_STEP = ("seconds", "sampling_seconds", "tokens_sampled")


def measure(
    script: str,
    *arguments: object,
    environment: dict[str, str] | None = None,
    warm_up: int = 1,
    python: str = sys.executable,
    timeout: float | None = None,
) -> dict:
    print("running", script, *arguments, file=sys.stderr)
    command = [python, Path(__file__).with_name(script), *map(str, arguments)]
    variables = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | (environment or {})
    with subprocess.Popen(command, env=variables, stdout=PIPE, stderr=PIPE, text=True) as child:
        try:
            output, errors = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            for process in (*psutil.Process(child.pid).children(recursive=True), child):  # vLLM's engine is another
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            raise
    if child.returncode:
        sys.exit(output + errors)
    return _result(output, warm_up)


@dataclass(frozen=True)
class Entrant:
    command: tuple
    """A script and its arguments. It calls `workloads.end_turn` after each step."""
    environment: dict[str, str]
    busy_cores: int = 0
    """How many other programs compute without pause during its steps."""
    python: str = sys.executable


def measure_in_turn(entrants: dict[str, Entrant]) -> dict[str, dict]:
    """Each has its own process, and they take one step each in turn, so that the machine's drift hits all alike."""
    children, outputs = {}, dict.fromkeys(entrants, "")
    with ExitStack() as exits:
        while len(children) < len(entrants) or any(child.poll() is None for child in children.values()):
            for name, entrant in entrants.items():
                with _busy(entrant.busy_cores):
                    if name not in children:
                        children[name] = exits.enter_context(_start(name, entrant))
                        exits.callback(children[name].kill)
                    elif children[name].poll() is None:
                        print(file=children[name].stdin, flush=True)
                    outputs[name] += _rest_of_turn(children[name], outputs[name])
    return {name: _result(output, warm_up=1) for name, output in outputs.items()}


def _start(name: str, entrant: Entrant) -> subprocess.Popen:
    (script, *arguments), variables = entrant.command, {"HF_HUB_DISABLE_TELEMETRY": "1", "BENCH_IN_TURN": "1"}
    print("running", *entrant.command, "for", name, file=sys.stderr)
    command = [entrant.python, Path(__file__).with_name(script), *map(str, arguments)]
    variables = os.environ | variables | entrant.environment
    return subprocess.Popen(command, env=variables, stdin=PIPE, stdout=PIPE, stderr=subprocess.STDOUT, text=True)


def _rest_of_turn(child: subprocess.Popen, earlier: str) -> str:
    output = ""
    for line in child.stdout:
        if line.rstrip().endswith(END_OF_TURN):
            return output
        output += line
    if child.wait():
        sys.exit(earlier + output)
    return output


@contextmanager
def _busy(cores: int):
    programs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores)]
    try:
        yield
    finally:
        for program in programs:
            program.kill()
            program.wait()


def _result(output: str, warm_up: int) -> dict:
    result = json.loads([line for line in output.splitlines() if line.startswith('{"')][-1])
    return result | {name: result[name][warm_up:] for name in _BY_STEP if name in result}


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.3g}" + f" ({min(seconds):.3g} to {max(seconds):.3g})" * (len(seconds) > 1)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores"
