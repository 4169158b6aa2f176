"""Sapwood beside a plain transformers and PEFT step, on a random model of Qwen3-0.6B's shape: make bench-gpu"""

import argparse
import os
import sys
import tempfile
from statistics import fmean, median

import random_model
import torch
from measuring import measure, processor, spread

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--micro-batch", type=int, default=32, help="the plain step's")
    parser.add_argument("--trial", action="store_true", help="only try the script, with a tiny model on the CPU")
    options = parser.parse_args()
    if not (options.trial or torch.cuda.is_available()):
        sys.exit("This needs a CUDA device, and torch finds none. `--trial` tries the script without one.")
    tiny = {"vocab_size": 2000, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    with tempfile.TemporaryDirectory() as folder:
        random_model.save(folder, **tiny if options.trial else {})
        os.environ.update(BENCH_MODEL=folder, BENCH_DEVICE="cpu" if options.trial else "cuda", HF_HUB_OFFLINE="1")
        print(
            "| workload | run by | seconds (range) | times Sapwood's | peak GB | tokens sampled |\n" + "|---" * 6 + "|"
        )
        runs = {
            "Sapwood": ["step_sapwood.py"],
            "transformers and PEFT": ["step_plain.py", options.micro_batch],
            "Sapwood, `model.cuda_graphs`": ["step_sapwood.py", "model.cuda_graphs=true"],
        }
        if options.trial:
            runs.popitem()  # off CUDA, that key does nothing
        for workload in ("classify", "reason"):
            ours = None
            for name, (script, *others) in runs.items():
                result = measure(script, workload, options.steps + 1, *others)
                ours = ours or median(result["seconds"])
                cells = workload, name, spread(result["seconds"]), f"{median(result['seconds']) / ours:.2f}"
                tokens = fmean(result["tokens_sampled"])
                print("|", " | ".join(cells), f"| {result['peak_gb']:.2f} | {tokens:,.0f} |", flush=True)
    print(f"\n{processor() if options.trial else torch.cuda.get_device_name()}, torch {torch.__version__}")
