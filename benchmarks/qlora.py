"""The quickstart's task on SmolLM2-360M, in 4 bits and in fp32: python benchmarks/qlora.py [SEED...]"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import sapwood
from sapwood.engine.model.quantization import is_packed
from sapwood.runs.run_folder import Run

CONFIG = Path(__file__).parents[1] / "configs/rl/first_run.yaml"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def train(quantization: str | None, seed: int) -> str:
    """In a process of its own, whose peak resident memory includes loading the model."""
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"model.name={MODEL}", f"model.quantization={quantization or 'null'}", "model.device=cpu"]
        command = [sys.executable, "-m", "sapwood", "train", CONFIG, *keys, f"seed={seed}", f"output_dir={folder}"]
        child = subprocess.Popen(command, stdout=sys.stderr)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit("the run failed")
        run = Run(folder)
        before, *_, after = run.evaluations()
        gap = max(line["logprob_gap"] or 0 for line in run.metrics())
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    changes = ", ".join(f"{name} {before[name]:.3f} to {after[name]:.3f}" for name in ("correct", "format"))
    return f"{changes}, largest logprob_gap {gap:.1e}, peak memory {peak:.2f} GB"


def weights_gb(quantization: str | None) -> float:
    parameters = sapwood.Model(MODEL, device="cpu", quantization=quantization).module.parameters()
    return sum(x.nbytes + (x.quant_state.absmax.nbytes if is_packed(x) else 0) for x in parameters) / 1e9


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or ["0"]):
        for quantization in "nf4", None:
            print(f"{quantization or 'fp32'}, seed {seed}: {train(quantization, seed)}", flush=True)
    for quantization in "nf4", None:  # last, since a child's peak would count what this process holds
        print(f"{quantization or 'fp32'}: weights {weights_gb(quantization):.2f} GB")
