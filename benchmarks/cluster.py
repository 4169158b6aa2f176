"""What Ray costs, what running ahead gains, and what the quickstart learns in each mode. It needs 2 idle cores."""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import workloads
from measuring import measure, processor

import sapwood

PLACEMENT = "cluster.component_placement"
APART = [f"{PLACEMENT}.actor=0", f"{PLACEMENT}.rollout=1"]
MODES = {"collocated": ["cluster={}"], "disaggregated": APART, "async": [*APART, "loop.max_staleness=1"]}


class Waiting(sapwood.Env):
    """The classify workload, with a reward that takes `seconds` to come, as a remote judge's would."""

    holdout = 0

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def tasks(self) -> list[sapwood.Task]:
        return [sapwood.Task(chat) for chat in workloads.prompts("classify", 20)]

    async def episode(self, task, policy, rng) -> float:
        reply = await policy.chat(task.messages)
        await asyncio.sleep(self._seconds)
        return workloads.noise(reply.text, {})


def overhead(rounds: int = 2) -> None:
    seconds: dict[str, list[float]] = {"one process": [], "no reuse": [], "collocated": []}
    modes = MODES | {"no reuse": ["model.activation_cache_gb=0"]}  # as on Ray, where another process samples
    for _ in range(rounds):
        for mode, own in seconds.items():
            own += measure("step_sapwood.py", "reason", 4, *modes.get(mode, []))["seconds"]
    for mode, own in seconds.items():
        ratio = median(own) / median(seconds["one process"])
        print(f"| {mode} | {median(own):.1f} s a step ({min(own):.1f} to {max(own):.1f}) | {ratio:.2f} |", flush=True)


def overlap(steps: int = 10) -> None:
    def pace(wait: float, overrides: list[str], steps: int) -> float:
        """Seconds a step, but for the first and the last, which overlap with nothing."""
        ends: list[float] = []
        with tempfile.TemporaryDirectory() as folder:
            config = {
                "output_dir": folder,
                "env": {"name": f"{__file__}:Waiting", "seconds": wait},
                "loop": {"iterations": steps + 2, "batch_size": 4, "learning_rate": workloads.LEARNING_RATE},
                "sampling": {"max_new_tokens": workloads.MAX_NEW_TOKENS["classify"]},
                "eval": {"every_steps": 0},
            }
            sapwood.train(sapwood.load_config(config, overrides), on_step=lambda _: ends.append(time.perf_counter()))
        return (ends[-2] - ends[0]) / (len(ends) - 2)

    update = pace(0, MODES["async"], 4)  # with no wait, the update is the slower side, and so sets the pace
    paces = {mode: pace(update, overrides, steps) for mode, overrides in MODES.items()}
    print(f"An update takes {update:.2f} s, and so does the environment's wait.")
    for mode, seconds in paces.items():
        print(f"| {mode} | {seconds:.2f} s a step | {paces['disaggregated'] / seconds:.2f} |", flush=True)


def learning(seeds: tuple[int, ...] = (0,)) -> None:
    config = Path(__file__).parents[1] / "configs/rl/first_run.yaml"
    for mode, overrides in MODES.items():
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                began = time.perf_counter()
                run = sapwood.train(sapwood.load_config(config, [*overrides, f"seed={seed}", f"output_dir={folder}"]))
                before, *_, after = (row["correct"] for row in run.evaluations())
                seconds = time.perf_counter() - began
                stale = fmean(line["staleness"] for line in run.metrics())
                print(
                    f"| {mode} | {seed} | {before:.3f} | {after:.3f} | {stale:.2f} | {seconds:.0f} s |",
                    flush=True,
                )


if __name__ == "__main__":
    parts = {"overhead": overhead, "overlap": overlap, "learning": learning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()
    print(f"\n{processor()}")
