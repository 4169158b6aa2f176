"""Fuzzes one of the readers of outside input: `python scripts/fuzz TARGET --minutes 10 --seed 0`.

A target is a module in this folder with:
- `INPUTS`, a Hypothesis strategy for values that JSON can hold;
- `run(value)`, which returns if the value is accepted, and raises one of `REFUSALS` if it is refused;
- optionally `warm_up()`, for the loading that no input should be charged for.

Any other exception, a crash, a hang, and a refusal that takes 2 s or 200 MB are faults. Each is saved, for `--replay`.
"""

import argparse
import importlib
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import hypothesis
from harness import Child, Outcome

BATCH = 200


def generated(strategy, seed):
    """An endless stream of values, the same for each seed."""
    for number in range(sys.maxsize):
        batch = []

        @hypothesis.seed(f"{seed} {number}")
        @hypothesis.settings(
            max_examples=BATCH,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(strategy)
        def collect(value):
            batch.append(value)  # noqa: B023 (it is called at once)

        collect()
        yield from batch


def summary(outcomes: list[Outcome]) -> str:
    counts = Counter(outcome.kind for outcome in outcomes)
    faults = sum(bool(outcome.fault) for outcome in outcomes)
    lines = [f"{len(outcomes)} tried, {counts['accepted']} accepted, {counts['refused']} refused, {faults} faults"]
    for kind in ("refused", "accepted"):
        if own := [outcome for outcome in outcomes if outcome.kind == kind]:
            seconds, megabytes = max(x.seconds for x in own), max(x.megabytes for x in own)
            lines.append(f"{kind}: the slowest took {seconds:.2f} s, and the largest {megabytes:.0f} MB")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser("fuzz", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    targets = [path.stem for path in Path(__file__).parent.glob("[!_]*.py") if "\nINPUTS = " in path.read_text()]
    parser.add_argument("target", choices=sorted(targets))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir(), "sapwood-fuzz"), help="for faults")
    parser.add_argument("--replay", type=Path, nargs="+", help="saved inputs, to run in place of new ones")
    options = parser.parse_args()

    if options.replay:
        values = (json.loads(path.read_text()) for path in options.replay)
    else:
        values = generated(importlib.import_module(options.target).INPUTS, options.seed)
    outcomes = []
    with Child(options.target) as child:
        deadline = time.monotonic() + 60 * options.minutes
        for number, value in enumerate(values):
            outcomes.append(outcome := child.run(value))
            if outcome.fault:
                options.out.mkdir(parents=True, exist_ok=True)
                path = options.out / f"{options.target}-{options.seed}-{number}.json"
                path = options.replay[number] if options.replay else path
                path.write_text(json.dumps(value))
                print(f"{path}: {outcome.fault}", flush=True)
            if time.monotonic() > deadline:
                break
    print(summary(outcomes))
    return any(outcome.fault for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
