"""Sapwood beside its peers, each in its own process, in turn. Run it on an idle machine: make bench"""

import argparse
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median

from matplotlib.figure import Figure
from measuring import PEER_ENVIRONMENT, measure, processor, spread

SINGLE_TURN = ["classify", "reason"]
PARTS = ["steps", "sampling", "app", "agent"]
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": f"0-{(os.cpu_count() or 1) - 1}",
}


def comparisons(options: argparse.Namespace):
    """Each one's title, and the results by name, with Sapwood's default first."""
    steps = options.steps + 1
    for workload in options.workloads * ("steps" in options.parts):
        results = {"Sapwood": measure("step_sapwood.py", workload, steps)}
        if workload == "classify" and "app" in options.parts:
            results["Sapwood, task app"] = measure("step_sapwood.py", "app", steps)
        for size in options.micro_batches:
            peer = measure("step_trl.py", workload, steps, size, environment=PEER_ENVIRONMENT)
            results[f"TRL, micro-batch {size}"] = peer
        yield workload, results
    for workload in options.workloads * ("sampling" in options.parts):
        given = "step_sampling.py", workload, steps
        results = {"Sapwood": measure(*given, "sapwood")}
        if options.vllm:
            environment = PEER_ENVIRONMENT | VLLM_ENVIRONMENT
            results["vLLM"] = measure(*given, "vllm", environment=environment, python=options.vllm)
        results["generate"] = measure(*given, "generate", environment=PEER_ENVIRONMENT)
        yield f"{workload}, sampling alone", results
    if "agent" in options.parts:
        shared = measure("step_sapwood.py", "agent", steps)
        unshared = measure("step_sapwood.py", "agent", 2, "model.share_prefixes=false")  # one step takes minutes
        yield "agent", {"Sapwood": shared, "unshared": unshared}


def draw(found: dict[str, dict], path: Path) -> None:
    figure = Figure(figsize=(9, 1.15 * len(found)), dpi=100, layout="constrained")
    for (title, results), (axes,) in zip(found.items(), figure.subplots(len(found), squeeze=False), strict=True):
        seconds = [median(result["seconds"]) for result in results.values()]
        colours = ["#2f7d4f" if name.startswith("Sapwood") else "#9aa0a6" for name in results]
        axes.bar_label(axes.barh(list(results), seconds, color=colours), [f"{x:.3g} s" for x in seconds], padding=4)
        axes.set(xticks=[], xlim=(0, 1.1 * max(seconds)))
        axes.set_title(title, loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="app needs steps")
    parser.add_argument("--workloads", nargs="+", choices=SINGLE_TURN, default=SINGLE_TURN)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--micro-batches", nargs="*", type=int, default=[4], help="TRL's; each one is measured")
    parser.add_argument("--vllm", default=os.environ.get("VLLM_PYTHON"), help="a Python that has vLLM and psutil")
    parser.add_argument("--plot", type=Path, default=Path("runs/speed.png"))
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if "sampling" in options.parts and not options.vllm:
        print("vLLM is left out. To include it, set VLLM_PYTHON.", file=sys.stderr)

    rate, found = measure("matrix_rate.py")["gflops"], {}
    print("| workload | run by | seconds (range) | times Sapwood's | peak GB | tokens sampled | share of peak FLOP/s |")
    print("|---" * 7 + "|")
    for title, results in comparisons(options):
        found[title], ours = results, results["Sapwood"]
        for name, result in results.items():
            seconds, tokens = median(result["seconds"]), fmean(result["tokens_sampled"])
            if abs(tokens / fmean(ours["tokens_sampled"]) - 1) > 0.05:
                print(f"warning: {name} and Sapwood did unlike amounts of work on {title}", file=sys.stderr)
            ratio, peak = seconds / median(ours["seconds"]), f"{result['peak_gb']:.2f}"
            cells = title, name, spread(result["seconds"]), f"{ratio:.2f}", peak, f"{tokens:,.0f}"
            print("|", " | ".join(cells), f"| {ours['gflop'] / rate / seconds:.0%} |", flush=True)
        draw(found, options.plot)
    if "agent" in found:
        trained = [result["last_step"] for result in found["agent"].values()]
        merged = trained[0]["merged_tokens"] * trained[0]["episodes"]
        print("\nAgent tokens trained:", *(line["tokens_computed"] for line in trained), f"and merged {merged:.0f}")
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl", "peft"))
    print(f"\n{processor()}, {rate:.0f} GFLOP/s; Python {platform.python_version()}, {versions}; plot: {options.plot}")


if __name__ == "__main__":
    main()
