"""How time and memory grow at ten times the batch, the prompt, the turns and the steps; and one very long prompt.

The growth is measured on a small random model, where the costs of bookkeeping aren't hidden by arithmetic.
"""

import argparse
import tempfile
from statistics import median

import random_model
from measuring import measure, processor

SMALL = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
CASES = {
    "the agent workload, with 2 turns": [],
    "10 times the batch": ["loop.batch_size=40"],
    "10 times the system prompt": ["env.rules=80"],
    "10 times the turns": ["env.turns=20"],
}
LONG = ["env.rules=206", "env.turns=1", "loop.batch_size=1", "sampling.max_new_tokens=64"]
"""About 8,000 tokens."""


def row(name: str, seconds: list[float], result: dict) -> None:
    last = result["last_step"]
    cells = f"{median(seconds):.2f}", f"{result['peak_gb']:.2f}", f"{last['tokens_computed']:,}"
    print(f"| {name} |", " | ".join(cells), f"| {last['merged_tokens']:,.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["growth", "long"], default=["growth", "long"])
    parts = parser.parse_args().parts
    print("| case | seconds a step | peak GB | tokens trained | tokens an episode |\n" + "|---" * 5 + "|")
    if "growth" in parts:
        with tempfile.TemporaryDirectory() as folder:
            random_model.save(folder, **SMALL, num_attention_heads=4, num_key_value_heads=2)
            small = {"BENCH_MODEL": folder}
            for name, keys in CASES.items():
                result = measure("step_sapwood.py", "agent", 4, "env.turns=2", *keys, environment=small)
                row(name, result["seconds"], result)
            result = measure("step_sapwood.py", "agent", 41, "env.turns=2", environment=small)
            row("10 times the steps, in the last 4", result["seconds"][-4:], result)
    if "long" in parts:
        result = measure("step_sapwood.py", "agent", 2, *LONG)
        row("SmolLM2-135M, 8 samples of one long prompt", result["seconds"], result)
    print(f"\n{processor()}")
