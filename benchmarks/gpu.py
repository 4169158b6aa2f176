"""Times a step on random models of Qwen3-0.6B's and Qwen3-8B's shapes, beside TRL: make bench-gpu"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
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
    "tiny": {"vocab_size": 2000, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8},
}
PEER, PEER_SCRIPT = ("TRL", "step_trl.py") if find_spec("trl") else ("transformers", "step_plain.py")
PEER_MICRO_BATCH = {("8B", "classify"): 16, ("8B", "long"): 2, ("0.6B", "long"): 4}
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
    """
    size = random_model.QWEN3_600M | shape
    layers, hidden, dim = size["num_hidden_layers"], size["hidden_size"], size["head_dim"]
    heads, kv_heads = size["num_attention_heads"], size["num_key_value_heads"]
    body = layers * hidden * (2 * (heads + kv_heads) * dim + 3 * size["intermediate_size"])
    head, samples = hidden * size["vocab_size"], step["episodes"]
    groups, reply = samples / workloads.GROUP_SIZE, step["tokens_sampled"] / samples
    prompt = step["tokens_total"] / samples - reply

    cached = groups * prompt + samples * reply / 2
    read = 2 * (reply - 1) * (body + head + cached * 2 * layers * kv_heads * dim)
    pairs = groups * prompt**2 / 2 + samples * reply * (prompt + reply / 2)
    matmuls = 2 * (body * (groups * prompt + samples * reply) + head * samples * reply)
    return read, (2 + has_reference) * matmuls + (3 + has_reference) * 4 * pairs * layers * heads * dim


def row(model: str, workload: str, options: argparse.Namespace, bandwidth: float, peak: float) -> str:
    is_long = workload == "long"
    steps, warm_up = (options.long_steps, int(options.long_steps > 1)) if is_long else (options.steps + 1, 1)
    prompts = options.long_prompts if is_long else workloads.PROMPTS_PER_STEP
    settings = {"BENCH_PROMPTS": str(prompts), "BENCH_BETA_KL": str(0 if is_long else workloads.BETA_KL)}
    ours = measure("step_sapwood.py", workload, steps, environment=settings, warm_up=warm_up)
    seconds, sampling = median(ours["seconds"]), median(ours["sampling_seconds"])
    read, operations = least_work(SHAPES[model], ours["last_step"], has_reference=not is_long)
    cells = [
        f"{model} | {workload}, {prompts * workloads.GROUP_SIZE} | {spread(ours['seconds'])}",
        f"{sampling:.3g} s, {read / sampling / bandwidth:.0%}",
        f"{seconds - sampling:.3g} s, {operations / (seconds - sampling) / peak:.0%}",
        f"{ours['peak_gb']:.1f}",
    ]
    if workload not in options.peer_on:
        return " | ".join(["", *cells, "", "", ""]).strip()
    micro_batch = PEER_MICRO_BATCH.get((model, workload), 32)
    theirs = measure(PEER_SCRIPT, workload, steps, micro_batch, environment=settings, warm_up=warm_up)
    cells += spread(theirs["seconds"]), f"{median(theirs['seconds']) / seconds:.1f}"
    return " | ".join(["", *cells, ""]).strip()


if __name__ == "__main__":
    parser, names = argparse.ArgumentParser(description=__doc__), ["classify", "reason", "long"]
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["0.6B", "8B"], help="`tiny` needs no GPU")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--peer-on", nargs="*", choices=names, default=names[:2], help="its `long` takes minutes")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of the short workloads, after one to warm up")
    parser.add_argument("--long-steps", type=int, default=1, help="with more than one, the first is a warm-up")
    parser.add_argument("--long-prompts", type=int, default=32, help="the peer's cache fits 80 GB with 8")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and options.models != ["tiny"]:
        sys.exit("This needs a CUDA device, and torch finds none. `--models tiny` tries the script without one.")
    bandwidth, peak = ceilings(device)
    machine = torch.cuda.get_device_name() if device == "cuda" else processor()
    libraries = ", ".join(f"{name} {version(name)}" for name in sorted({"torch", "transformers", PEER.lower()}))
    print(f"{machine}: copies {bandwidth / 1e12:.2f} TB/s, multiplies {peak / 1e12:.0f} TFLOP/s. {libraries}.\n")
    columns = "sampling, and share of bandwidth | update, and share of peak | peak GB"
    print(f"| model | workload, samples | seconds | {columns} | {PEER}'s seconds | times Sapwood's |\n{'|---' * 8}|")
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            random_model.save(folder, **SHAPES[model])
            torch.cuda.empty_cache()
            os.environ.update(BENCH_MODEL=folder, BENCH_DEVICE=device, HF_HUB_OFFLINE="1")
            for workload in options.workloads:
                print(row(model, workload, options, bandwidth, peak), flush=True)
