"""How long `sapwood train` takes to finish step 1 on a million rows, and the peak memory of its whole process.

python benchmarks/million_rows.py [--rows N] [CASE ...]
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random

from measuring import processor

MODEL = Path(__file__).parents[1] / "tests/promises/format_1/model"
CASES = ("dataset.csv", "dataset.jsonl", "dataset.parquet", "supervised.jsonl", "supervised.parquet")
TRIAGE = {
    "system": "Is this ticket urgent?",
    "prompt": "{subject}: {body}",
    "answer": "{urgent}",
    "choices": ["yes", "no"],
}
TEXT = "the printer in our office fails again, since Monday's update and nobody can log in to send an invoice or refund"


def records(env: str, count: int) -> Iterator[dict]:
    """Tickets of about 250 bytes. One in ten has an accent and quotes."""
    rng, words = Random(0), TEXT.split()
    for number in range(count):
        subject, urgent = " ".join(rng.choices(words, k=4)), rng.choice(["yes", "no"])
        body = " ".join(rng.choices(words, k=36)) + ' at the "café"' * (number % 10 == 0)
        if env == "dataset":
            yield {"id": number, "subject": subject, "body": body, "hours": rng.randrange(999) / 10, "urgent": urgent}
        else:
            yield {"messages": [{"role": "user", "content": body}, {"role": "assistant", "content": subject}]}


def write(path: Path, count: int) -> None:
    rows = records(path.stem, count)
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        tables = map(pyarrow.Table.from_pylist, iter(lambda: list(islice(rows, 50_000)), []))
        pyarrow.parquet.write_table(pyarrow.concat_tables(tables), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, next(records(path.stem, 1)))
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def train(path: Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak MB, from the command's start until it has saved step 1 and exited."""
    config = {
        "output_dir": str(path.with_name("run")),
        "model": {"name": str(MODEL)},
        "env": {"name": path.stem, "path": str(path), **(TRIAGE if path.stem == "dataset" else {})},
        "loop": {"iterations": 1, "batch_size": 2, "group_size": 4 if path.stem == "dataset" else 1},
        "eval": {"max_tasks": 8},
    }
    (file := path.with_name("config.json")).write_text(json.dumps(config))
    with (log := path.with_name("log")).open("w") as output:
        began = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "sapwood", "train", file], stdout=output, stderr=output)
        _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        sys.exit(log.read_text())
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"any of {', '.join(CASES)}")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--write", type=Path, help="only write this file, which is named like a case")
    arguments = parser.parse_args()
    if arguments.write:
        return write(arguments.write, arguments.rows)
    print(f"{arguments.rows:,} rows, on {processor()}\n")
    print("| data | file, MB | seconds | CPU seconds | peak memory, MB |\n|---|---|---|---|---|")
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, case)
            # In another process, because a child's peak memory starts from its parent's.
            subprocess.run([sys.executable, __file__, f"--write={path}", f"--rows={arguments.rows}"], check=True)
            seconds, cpu_seconds, peak = train(path)
            print(f"| {case} | {path.stat().st_size / 1e6:.0f} | {seconds:.1f} | {cpu_seconds:.1f} | {peak:.0f} |")
    return None


if __name__ == "__main__":
    main()
