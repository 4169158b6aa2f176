"""Long sequences and hybrid models, on a CPU: python benchmarks/long.py

`groups` times an update that is cut into micro-batches, against the whole tree in one pass. `sequence` shows how memory
grows with one sequence's length. `hybrid` times a classify step on a model of Qwen3.5's design, shared and unshared.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from statistics import median

import numpy as np
import psutil
import random_model
from measuring import measure, processor, spread

SMALL = {"vocab_size": 8192, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "head_dim": 64}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
STATE_BYTES = 2 * 2 * SMALL["num_hidden_layers"] * SMALL["num_key_value_heads"] * SMALL["head_dim"] * 4
"""For each token: keys and values, and their gradients, in fp32."""
ONE_PASS = 10**6


def time_update(folder: str, prompt: int, reply: int, samples: int, budget: int, repeats: int) -> None:
    """Runs in a process of its own. Memory is the peak beyond what was resident after a short warm-up."""
    from sapwood import Datum, Model, TrainingClient

    rng, client = np.random.default_rng(0), TrainingClient(Model(folder, device="cpu", token_budget=budget))

    def group(prompt: int, reply: int) -> list[Datum]:
        stem, *replies = (rng.integers(2, SMALL["vocab_size"], size).tolist() for size in [prompt, *[reply] * samples])
        given = {"positions": range(prompt - 1, prompt + reply - 1), "advantages": [1.0] * reply}
        return [Datum(stem + own[:-1], own, logprobs=[-9.0] * reply, **given) for own in replies]

    client.forward_backward(group(8, 8), "gspo")
    data, before, seconds = group(prompt, reply), psutil.Process().memory_info().rss, []
    for _ in range(repeats):
        began, output = time.perf_counter(), client.forward_backward(data, "gspo")
        seconds.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    counts = {"computed": output.tokens_computed, "recomputed": output.tokens_recomputed}
    print(json.dumps({"seconds": seconds, "gb": (peak - before) / 1e9, **counts}))


def update(folder: str, *sizes: int) -> dict:
    return measure("long.py", "--child", folder, *sizes, warm_up=0)


def groups(folder: str) -> None:
    print(
        "| prompt + reply | token budget | seconds | times one pass | GB | computed | recomputed |\n" + "|---" * 7 + "|"
    )
    for prompt, reply in (1000, 2000), (4000, 500):
        results = {budget: update(folder, prompt, reply, 8, budget, 3) for budget in (ONE_PASS, 1536, 1024)}
        for budget, own in results.items():
            ratio = median(own["seconds"]) / median(results[ONE_PASS]["seconds"])
            sizes = f"{prompt:,} + {reply:,} | " + ("one pass" if budget == ONE_PASS else f"{budget:,}")
            counts = f"{own['computed']:,} | {own['recomputed']:,}"
            print(f"| {sizes} | {spread(own['seconds'])} | {ratio:.2f} | {own['gb']:.2f} | {counts} |", flush=True)


def sequence(folder: str) -> None:
    print("| tokens | seconds | GB | of which states | the rest |\n" + "|---" * 5 + "|")
    for length in 4000, 32_000:
        own, states = update(folder, 1, length, 1, 1536, 1), length * STATE_BYTES / 1e9
        print(f"| {length:,} | {spread(own['seconds'])} | {own['gb']:.2f} | {states:.2f} | {own['gb'] - states:.2f} |")


def hybrid(folder: str) -> None:
    random_model.save_hybrid(folder)
    print("| prefixes | seconds | times shared | peak GB |\n" + "|---" * 4 + "|")
    given = "step_sapwood.py", "classify", 4
    results = {
        x: measure(*given, f"model.share_prefixes={x}", environment={"BENCH_MODEL": folder}) for x in (True, False)
    }
    for shares, own in results.items():
        ratio = median(own["seconds"]) / median(results[True]["seconds"])
        print(
            f"| {'shared' if shares else 'unshared'} | {spread(own['seconds'])} | {ratio:.1f} | {own['peak_gb']:.2f} |"
        )


if __name__ == "__main__":
    parser, parts = (
        argparse.ArgumentParser(description=__doc__),
        {"groups": groups, "sequence": sequence, "hybrid": hybrid},
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--child", nargs=6, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        sys.exit(time_update(options.child[0], *map(int, options.child[1:])))
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            random_model.save(folder, **SMALL)
            parts[name](folder)
        print(flush=True)
    print(processor())
