"""The quickstart on eight seeds in each dtype, and how much of its gain is format: python benchmarks/quickstart.py"""

import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import sapwood
from sapwood.chat.template import ChatTemplate
from sapwood.runs.run_folder import Run

CONFIG = Path(__file__).parents[1] / "configs/rl/first_run.yaml"
SEEDS = range(8)


def train(seed: int, dtype: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-m", "sapwood", "train", CONFIG, f"seed={seed}", f"output_dir={folder}"]
        subprocess.run([*command, f"model.dtype={dtype}"], check=True, capture_output=True)
        seconds, run = time.perf_counter() - began, Run(folder)
        before, *_, after = run.evaluations()
        gap = max(line["logprob_gap"] or 0 for line in run.metrics())
    changes = ", ".join(f"{name} {before[name]:.3f} to {after[name]:.3f}" for name in ("correct", "format"))
    print(f"{dtype}, seed {seed}: {changes}, largest logprob_gap {gap:.1e}, {seconds:.0f} s", flush=True)
    return before["correct"], after["correct"]


async def forgive_the_format() -> None:
    """Scores the untrained model on the same held-out tasks in ways that ask nothing of its format."""
    config = sapwood.load_config(CONFIG)
    builder = sapwood.EnvGroupBuilder.from_config(config)
    tasks = [group.task for group in builder.evaluation_groups(config.eval.max_tasks, 1)]
    sampler = sapwood.SamplingClient(config.model.name)
    template, reward = ChatTemplate(sampler.model.tokenizer), sapwood.get_reward("number_match")
    own = [template.encode(task.messages) for task in tasks]
    asked = [template.encode([{"role": "user", "content": f"What is {task.row['prompt']}?"}]) for task in tasks]
    bare = [sampler.model.tokenizer.encode(f"23 + 14 = 37\n{task.row['prompt']} =") for task in tasks]
    trials = {
        "forced to reply with digits": (own, {"regex": "[0-9]{1,3}"}),
        "given 64 tokens, by its last number": (own, {"max_tokens": 64}),
        "asked only 'What is A + B?', given 64 tokens, by its last number": (asked, {"max_tokens": 64}),
        "continuing 'A + B =' as plain text, outside any chat": (bare, {"regex": " [0-9]{1,3}\n"}),
    }
    for name, (prompts, settings) in trials.items():
        params = sapwood.SamplingParams(temperature=0, **settings)
        replies = await asyncio.gather(*(sampler.submit(prompt, params) for prompt in prompts))
        scores = [reward(r.text, task.row)["last_number_correct"] for r, task in zip(replies, tasks, strict=True)]
        print(f"untrained, {name}: {fmean(scores):.3f}")


if __name__ == "__main__":
    for dtype in "float32", "bfloat16":
        scores = [train(seed, dtype) for seed in SEEDS]
        print(f"mean gain in held-out correct: {fmean(after - before for before, after in scores):.3f}")
    asyncio.run(forgive_the_format())
