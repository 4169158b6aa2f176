"""Every figure in docs/reference/performance.md. Run it on an idle machine with 20 GB of memory: make bench"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median

import psutil
from matplotlib.figure import Figure
from measuring import PEER_ENVIRONMENT, Entrant, measure, measure_in_turn, processor, spread
from step_llama_cpp import PROGRAM

FIRST_RELEASE = "2187bcd"
MODELS = {size: {"BENCH_MODEL": f"HuggingFaceTB/SmolLM2-{size}-Instruct"} for size in ("135M", "360M")}
SHORT_MEMORY = {"SAPWOOD_MEMORY_GB": "3"}
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": f"0-{(os.cpu_count() or 1) - 1}",
}
STEPS = {"classify": 10, "reason": 4, "agent": 4, "classify-360M": 4}
"""With the one to warm up."""
DECODINGS = {"decode-1": ("135M", 1), "decode-32": ("135M", 32), "decode-1-360M": ("360M", 1)}
PARTS = [*STEPS, *DECODINGS, "serving", "start"]


def first_release(folder: str) -> dict[str, str]:
    """The environment in which `import sapwood` gives that commit."""
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "src"], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": f"{folder}/src"}


def steps(part: str, release: dict[str, str], with_trl: bool) -> dict[str, dict]:
    workload, _, size = part.partition("-")
    model, given = MODELS[size or "135M"], ("step_sapwood.py", workload, STEPS[part])
    entrants = {"Sapwood": Entrant(given, model), "the first release": Entrant(given, model | release)}
    if part in ("classify", "reason"):
        entrants["Sapwood, bf16"] = Entrant((*given, "model.dtype=bfloat16"), model)
    if part == "classify":
        entrants["Sapwood, short of memory"] = Entrant(given, model | SHORT_MEMORY)
        entrants["Sapwood, task app"] = Entrant(("step_sapwood.py", "app", STEPS[part]), model)
        entrants["Sapwood, one core busy"] = Entrant(given, model, busy_cores=1)
    if part == "reason":  # for its memory, which two steps show
        entrants["Sapwood, short of memory"] = Entrant(("step_sapwood.py", workload, 2), model | SHORT_MEMORY)
    results = measure_in_turn(entrants)
    if with_trl and part in ("classify", "reason"):  # a step takes minutes, so there is only one
        results["TRL"] = measure("step_trl.py", workload, 1, 4, environment=model | PEER_ENVIRONMENT, warm_up=0)
    return results


def decoding(part: str, release: dict[str, str], vllm: str | None) -> dict[str, dict]:
    size, rows = DECODINGS[part]
    model, count = MODELS[size] | PEER_ENVIRONMENT, 6 if part == "decode-1" else 4
    given = "step_decoding.py", rows, count
    ours = *given, "sapwood"
    entrants = {"Sapwood": Entrant(ours, model), "the first release": Entrant(ours, model | release)}
    for precision in ["f32", "f16"][: 1 + (part == "decode-1")] if shutil.which(PROGRAM) else ():
        entrants[f"llama.cpp, {precision}"] = Entrant(("step_llama_cpp.py", rows, count, precision), model)
    if vllm:
        entrants["vLLM"] = Entrant((*given, "vllm"), model | VLLM_ENVIRONMENT, python=vllm)
    return measure_in_turn(entrants)


def print_rows(part: str, results: dict[str, dict], gflops: float) -> None:
    ours = results["Sapwood"]
    for name, result in results.items():
        seconds, tokens = median(result["seconds"]), fmean(result["tokens_sampled"])
        if abs(tokens / fmean(ours["tokens_sampled"]) - 1) > 0.05:
            print(f"warning: {name} and Sapwood did unlike amounts of work on {part}", file=sys.stderr)
        cells = [spread([tokens / each for each in result["seconds"]] if part in DECODINGS else result["seconds"])]
        cells.append(f"{seconds / median(ours['seconds']):.2f}")
        if part in STEPS:
            cells += f"{result['peak_gb']:.2f}", f"{tokens:,.0f}", f"{ours['gflop'] / gflops / seconds:.0%}"
        print(f"| {part} | {name} |", " | ".join(cells), "|", flush=True)


def print_starts() -> None:
    """The kernels are compiled into an empty cache, and then loaded from it."""

    def seconds(*arguments: str, **variables: str) -> float:
        began, command = time.perf_counter(), [sys.executable, "-m", "sapwood", *arguments]
        subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as folder:
        config = str(Path(__file__).parents[1] / "configs/rl/first_run.yaml")
        step = "train", config, "loop.iterations=1", "eval.every_steps=0"
        cold, warm = (seconds(*step, f"output_dir={folder}/{n}", NUMBA_CACHE_DIR=f"{folder}/cache") for n in range(2))
    print(f"\nA run of one step: {cold:.1f} s the first time, then {warm:.1f} s. --help: {seconds('--help'):.2f} s")


def draw(found: dict[str, dict], path: Path) -> None:
    heights = [len(results) + 1 for results in found.values()]
    figure = Figure(figsize=(9, 0.3 * sum(heights)), dpi=100, layout="constrained")
    panels = figure.subplots(len(found), squeeze=False, height_ratios=[height - 1 for height in heights])
    for (title, results), (axes,) in zip(found.items(), panels, strict=True):
        seconds = [median(result["seconds"]) for result in results.values()]
        colours = ["#2f7d4f" if name.startswith("Sapwood") else "#9aa0a6" for name in results]
        axes.bar_label(axes.barh(list(results), seconds, color=colours), [f"{x:.3g} s" for x in seconds], padding=4)
        axes.set(xticks=[], xlim=(0, 1.1 * max(seconds)))
        axes.set_title(f"a step of {title}", loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(release: dict[str, str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--trl", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--vllm", default=os.environ.get("VLLM_PYTHON"), help="a Python that has vLLM and psutil")
    parser.add_argument("--plot", type=Path, default=Path("runs/speed.png"))
    options, began = parser.parse_args(), time.perf_counter()
    psutil.cpu_times_percent()  # the next call covers the time since this one
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not shutil.which(PROGRAM):
        print(f"llama.cpp is left out. To include it, put {PROGRAM} on the PATH.", file=sys.stderr)

    rates, found = [measure("matrix_rate.py")["gflops"]], {}
    for part in (part for part in STEPS if part in options.parts):
        found[part] = steps(part, release, options.trl)
        rates.append(measure("matrix_rate.py")["gflops"])  # one slow minute would flatter every share
        draw(found, options.plot)
    rate = max(rates)
    print("| workload | run by | seconds (range) | times Sapwood's | peak GB | tokens sampled | share of the limit |")
    print("|---" * 7 + "|")
    for part, results in found.items():
        print_rows(part, results, rate)
    print("\n| rows | run by | tokens a second (range) | times Sapwood's time |\n" + "|---" * 4 + "|")
    for part in (part for part in DECODINGS if part in options.parts):
        print_rows(part, decoding(part, release, options.vllm), rate)
    print(flush=True)
    if "serving" in options.parts:
        subprocess.run([sys.executable, Path(__file__).with_name("serving.py")], check=True)
    if "start" in options.parts:
        print_starts()
    for part, results in found.items():
        print(f"{part}: sampling takes {median(results['Sapwood']['sampling_seconds']):.3g} s of Sapwood's step")
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", "transformers", "trl", "peft"))
    print(f"\n{processor()}, {rate:.0f} GFLOP/s; Python {platform.python_version()}, {versions}")
    if stolen := getattr(psutil.cpu_times_percent(), "steal", 0):
        print(f"This virtual machine's host gave {stolen:.1f}% of the cores' time to others")
    print(f"{(time.perf_counter() - began) / 60:.1f} minutes in all; plot: {options.plot}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(first_release(folder))
