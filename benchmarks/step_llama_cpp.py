"""Times llama.cpp's decoding of the same weights: python benchmarks/step_llama_cpp.py ROWS STEPS f32|f16

It needs `llama-batched-bench` on the PATH. That feeds random tokens, and samples none.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import workloads

PROGRAM = "llama-batched-bench"


def convert(folder: Path, precision: str) -> Path:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from sapwood.commands.gguf import write_gguf
    from sapwood.runs.prompting import Prompting

    dtype = {"f32": "float32", "f16": "float16"}[precision]
    AutoModelForCausalLM.from_pretrained(workloads.MODEL, dtype=dtype).save_pretrained(folder)
    AutoTokenizer.from_pretrained(workloads.MODEL).save_pretrained(folder)
    write_gguf(folder, folder, Prompting())
    return folder / "model.gguf"


if __name__ == "__main__":
    rows, steps, precision, seconds = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], []
    with tempfile.TemporaryDirectory() as folder:
        path = convert(Path(folder), precision)
        options = {"-m": path, "-t": os.cpu_count(), "-c": 256 * rows, "--output-format": "jsonl"}
        options |= {"-npp": workloads.DECODING_PROMPT, "-ntg": workloads.DECODED, "-npl": rows}
        command = [PROGRAM, "-pps", "-kvu", *(str(x) for pair in options.items() for x in pair)]
        for _ in range(3 * steps):  # its logger sometimes exits before it has printed the result
            if len(seconds) == steps:
                break
            printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
            seconds += [json.loads(line)["t_tg"] for line in printed.splitlines() if line.startswith("{")]
            workloads.end_turn()
    workloads.report(seconds, [rows * workloads.DECODED] * steps)
