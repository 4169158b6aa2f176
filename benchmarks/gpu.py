"""Times a step on random models of Qwen3's and Qwen3.5's shapes, beside TRL and vLLM: make bench-gpu"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from statistics import median

import random_model
import torch
import workloads
from measuring import measure, processor, spread

SHAPES = {
    "0.6B": {},
    "8B": random_model.QWEN3_8B,
    "3.5-4B": random_model.QWEN3_5_4B,
    "tiny": {"vocab_size": 2000, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8},
}
PEER, PEER_SCRIPT = ("TRL", "step_trl.py") if find_spec("trl") else ("transformers", "step_plain.py")
OUR_SCRIPT, VLLM_SCRIPT = "step_sapwood.py", "step_vllm.py"
START_AND_END_SECONDS, CHECK_SECONDS = 20, 150
DELTA_DIM = 128
"""Of the keys and of the values in Qwen3.5's DeltaNet layers."""
Case = tuple[str, str, int]
"""A model, a workload, and its prompts in a step."""
PEER_MICRO_BATCH = {("8B", "classify"): 16, ("8B", "reason"): 16, ("8B", "long"): 2, ("0.6B", "long"): 4}
PEER_MICRO_BATCH |= {("3.5-4B", "classify"): 8, ("3.5-4B", "reason"): 8, ("3.5-4B", "long"): 1}
"""The largest powers of two that should fit in 80 GB. Otherwise it is the whole batch of 32."""


def ceilings(device: str) -> tuple[float, float]:
    """Bytes a second in a large copy, counting reads and writes, and operations a second in a large matmul."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (256, torch.float32)
    square, long = (torch.randn(rows, size, device=device, dtype=dtype) for rows in (size, 8 * size))

    def seconds(work: Callable[[], torch.Tensor]) -> float:
        work()[0, 0].item()
        began = time.perf_counter()
        for _ in range(30):
            result = work()
        result[0, 0].item()
        return (time.perf_counter() - began) / 30

    return 2 * long.nbytes / seconds(long.clone), 2 * size**3 / seconds(lambda: square @ square)


def least_work(shape: dict, step: dict, has_reference: bool) -> tuple[float, float]:
    """The bytes that a step's decoding must read, and the operations that its update must do.

    Each decoding step reads the weights, and the keys and values of every distinct token so far. The update passes
    each distinct token forward and backward, with no gradient for the base weights, and forward for the reference.
    A DeltaNet layer reads and writes each sample's state in each step. Its own operations are few, and not counted.
    """
    size = random_model.QWEN3_600M | shape
    layers, hidden, dim = size["num_hidden_layers"], size["hidden_size"], size["head_dim"]
    heads, kv_heads = size["num_attention_heads"], size["num_key_value_heads"]
    body, state = layers * hidden * 3 * size["intermediate_size"], 0
    if values := size.get("linear_num_value_heads"):
        recurrent, layers = layers - layers // 4, layers // 4
        body += recurrent * hidden * (2 * size["linear_num_key_heads"] + 3 * values) * DELTA_DIM
        body += layers * hidden * heads * dim  # attention's output gate
        state = recurrent * values * DELTA_DIM**2 * 4
    body += layers * hidden * 2 * (heads + kv_heads) * dim
    head, samples = hidden * size["vocab_size"], step["episodes"]
    groups, reply = samples / workloads.GROUP_SIZE, step["tokens_sampled"] / samples
    prompt = step["tokens_total"] / samples - reply

    cached = groups * prompt + samples * reply / 2
    read = 2 * (reply - 1) * (body + head + cached * 2 * layers * kv_heads * dim + samples * state)
    pairs = groups * prompt**2 / 2 + samples * reply * (prompt + reply / 2)
    matmuls = 2 * (body * (groups * prompt + samples * reply) + head * samples * reply)
    return read, (2 + has_reference) * matmuls + (3 + has_reference) * 4 * pairs * layers * heads * dim


def check_kernels(shape: dict, device: str) -> str:
    """The trial that a model's first load makes. Its verdict is cached, so the timed runs don't repeat it."""
    if device == "cpu":
        return "not run without a GPU"
    from sapwood.engine.backends.cuda import trial
    from sapwood.engine.backends.cuda.model_shape import AttentionShape, ModelShape
    from sapwood.engine.model.device import choose_dtype, dtype_name

    size, dtype = random_model.QWEN3_600M | shape, dtype_name(choose_dtype("auto", torch.device(device)))
    sizes = (size[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim", "head_dim"))
    layers = [AttentionShape(*sizes, None, None)]
    trial.TIMEOUT_SECONDS = CHECK_SECONDS
    model = ModelShape("cuda:0", dtype, size["hidden_size"], layers)
    if values := size.get("linear_num_value_heads"):
        convolution = (2 * size["linear_num_key_heads"] + values) * DELTA_DIM, 4, False, "silu"
        model = replace(model, convolutions=[convolution], delta_rules=[(values, DELTA_DIM, DELTA_DIM)])
    if failure := trial.kernel_failure(model):
        sys.exit(f"The kernels failed their checks: {failure} ({trial.describe_setup('cuda:0')})")
    return "passed"


class Bench:
    """Each measurement is a process. One that fails, or that the deadline cuts, gives a word in place of figures."""

    def __init__(self, options: argparse.Namespace, device: str, deadline: float) -> None:
        self._options, self._device, self._deadline = options, device, deadline
        self.results: dict[tuple[str, Case], dict | str] = {}

    def run(self, script: str, case: Case, folder: str) -> None:
        model, workload, prompts = case
        options, is_long = self._options, workload == "long"
        steps, warm_up = (options.long_steps, int(options.long_steps > 1)) if is_long else (options.steps + 1, 1)
        arguments = [workload, steps, *[PEER_MICRO_BATCH.get((model, workload), 32)] * (script == PEER_SCRIPT)]
        settings = {
            "BENCH_PROMPTS": str(prompts),
            "BENCH_BETA_KL": str(workloads.BETA_KL * (not is_long)),
        }
        settings |= {"BENCH_MODEL": folder, "BENCH_DEVICE": self._device, "HF_HUB_OFFLINE": "1"}
        found: dict | str = "no time"
        try:
            if (left := self._deadline - time.monotonic()) > 0:
                found = measure(script, *arguments, environment=settings, warm_up=warm_up, timeout=left)
        except subprocess.TimeoutExpired:
            pass
        except SystemExit as failure:
            print(str(failure)[-3000:], file=sys.stderr)
            found = "out of memory" if "out of memory" in str(failure) else "failed"
        self.results[script, case] = found
        print(*case, found, file=sys.stderr)

    def row(self, case: Case, bandwidth: float, peak: float) -> str:
        model, workload, prompts = case
        cells = [model, f"{workload}, {prompts * workloads.GROUP_SIZE}"]
        if isinstance(ours := self.results[OUR_SCRIPT, case], str):
            return f"| {' | '.join([*cells, ours, *[''] * 5])} |"
        seconds, sampling = median(ours["seconds"]), median(ours["sampling_seconds"])
        read, operations = least_work(SHAPES[model], ours["last_step"], has_reference=workload != "long")
        cells += [
            spread(ours["seconds"]),
            f"{sampling:.3g} s, {read / sampling / bandwidth:.0%}",
            f"{seconds - sampling:.3g} s, {operations / (seconds - sampling) / peak:.0%}",
            f"{ours['peak_gb']:.1f}",
        ]
        for script, own in (PEER_SCRIPT, seconds), (VLLM_SCRIPT, sampling):
            theirs = self.results.get((script, case), "not run")
            is_word = isinstance(theirs, str)
            cells.append(
                theirs if is_word else f"{spread(theirs['seconds'])} s, {median(theirs['seconds']) / own:.1f}x"
            )
        return f"| {' | '.join(cells)} |"


def main(options: argparse.Namespace) -> None:
    deadline = time.monotonic() + 60 * options.minutes - START_AND_END_SECONDS
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and options.models != ["tiny"]:
        sys.exit("This needs a CUDA device, and torch finds none. `--models tiny` tries the script without one.")
    bandwidth, peak = ceilings(device)
    machine = torch.cuda.get_device_name() if device == "cuda" else processor()
    names = sorted(name for name in {"torch", "transformers", "triton", "trl", "vllm"} if find_spec(name))
    libraries = ", ".join(f"{name} {version(name)}" for name in names)
    print(f"{machine}: copies {bandwidth / 1e12:.2f} TB/s, multiplies {peak / 1e12:.0f} TFLOP/s. {libraries}.")
    for model in options.models:
        print(f"Kernel checks at the {model} model's shapes: {check_kernels(SHAPES[model], device)}.", flush=True)

    def of(names: set[str], prompts: int) -> list[Case]:
        return [(model, name, prompts) for model in options.models for name in options.workloads if name in names]

    short, long = of({"classify", "reason"}, workloads.PROMPTS_PER_STEP), of({"long"}, options.long_prompts)
    smaller = of({"long"}, min(options.long_prompts, options.peer_prompts)) if options.peer_prompts else []
    groups = (OUR_SCRIPT, short + long), (PEER_SCRIPT, short), (OUR_SCRIPT, smaller), (PEER_SCRIPT, smaller)
    runs = dict.fromkeys((script, case) for script, own in groups for case in own)
    runs |= dict.fromkeys((VLLM_SCRIPT, case) for case in (long + short if "vllm" in names else ()))
    bench, cases = Bench(options, device, deadline), sorted({*short, *long, *smaller})
    with ExitStack() as exits:
        folders = {model: exits.enter_context(tempfile.TemporaryDirectory()) for model in options.models}
        for model, folder in folders.items():
            save = random_model.save_hybrid if "linear_num_value_heads" in SHAPES[model] else random_model.save
            save(folder, **SHAPES[model])
            torch.cuda.empty_cache()
        for script, case in runs:
            bench.run(script, case, folders[case[0]])
    columns = "sampling, and share of bandwidth | update, and share of peak | peak GB"
    print(f"\n| model | workload, samples | seconds | {columns} | {PEER}'s step | vLLM's sampling |\n{'|---' * 8}|")
    print(*(bench.row(case, bandwidth, peak) for case in cases), sep="\n")
    ours = (found for run, found in bench.results.items() if run[0] == OUR_SCRIPT and isinstance(found, dict))
    for warning in dict.fromkeys(line for found in ours for line in found["warnings"]):  # such as a fallback
        print(f"\nWarning: {warning}")
    if "no time" in bench.results.values():
        print("\nFor the cells with no time, raise --minutes, or choose fewer --models or --workloads.")
    if any(found in ("failed", "out of memory") for run, found in bench.results.items() if run[0] == OUR_SCRIPT):
        sys.exit("Some of Sapwood's runs failed. Their errors are above.")


if __name__ == "__main__":
    parser, jobs = argparse.ArgumentParser(description=__doc__), ["classify", "reason", "long"]
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["8B"], help="`tiny` needs no GPU")
    parser.add_argument("--workloads", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--minutes", type=float, default=10, help="what doesn't fit in them is left out")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of the short workloads, after one to warm up")
    parser.add_argument("--long-steps", type=int, default=1, help="with more than one, the first is a warm-up")
    parser.add_argument("--long-prompts", type=int, default=32)
    reason = "`generate` keeps all of a batch's keys, so the peer's long has its own, smaller size; 0 leaves it out"
    parser.add_argument("--peer-prompts", type=int, default=8, help=reason)
    main(parser.parse_args())
