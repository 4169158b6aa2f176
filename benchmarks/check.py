"""The time and memory that `sapwood check` foretells, beside those of the run. Start any task app first."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time

SAPWOOD = [sys.executable, "-m", "sapwood"]
SECONDS = {"s": 1, "min": 60, "h": 3600}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+")
    parser.add_argument("--keep", help="a folder for the runs")
    options = parser.parse_args()
    print(
        "| config | seconds to check | seconds estimated | actual | ratio | GB estimated | actual |\n"
        + "|---" * 7
        + "|"
    )
    for config in options.configs:
        began = time.perf_counter()
        print(said := subprocess.check_output([*SAPWOOD, "check", config], text=True), file=sys.stderr)
        checking, began = time.perf_counter() - began, time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            folder = os.path.join(options.keep or scratch, os.path.splitext(os.path.basename(config))[0])
            run = subprocess.Popen([*SAPWOOD, "train", config, f"output_dir={folder}"], stdout=sys.stderr)
            _, status, usage = os.wait4(run.pid, 0)
        taken = time.perf_counter() - began
        assert status == 0
        amount, unit, memory = re.search(r"(?s)Time +about (\S+) (\w+):.*Memory +about (\S+)", said).groups()
        estimated = float(amount) * SECONDS[unit]
        times = f"{checking:.0f} | {estimated:.0f} | {taken:.0f} | {estimated / taken:.2f}"
        print(f"| {config} | {times} | {memory} | {usage.ru_maxrss * 1024 / 1e9:.1f} |", flush=True)
