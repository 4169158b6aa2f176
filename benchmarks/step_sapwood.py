"""Times `sapwood.train`, with default settings, on one workload: python benchmarks/step_sapwood.py WORKLOAD STEPS"""

import json
import logging
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import workloads

import sapwood


def needed(step: dict) -> float:
    """GFLOP: three passes over each distinct token, and a fourth over the sampled ones."""
    distinct, sampled = step["tokens_computed"], step["tokens_sampled"]
    if "merged_tokens" in step:  # the system prompt is needed only once, however often it was computed
        distinct = step["first_tokens"] + step["episodes"] * (step["merged_tokens"] - step["first_tokens"])
    return workloads.gflop(3 * distinct + sampled, 4 * sampled)


def time_sampling() -> list[float]:
    """Returns a list that gets each batch's seconds of sampling and scoring."""
    from sapwood.text.collector import TextCollector

    seconds, collect = [], TextCollector.collect

    async def timed(*arguments: object) -> object:
        began, groups = time.perf_counter(), await collect(*arguments)
        seconds.append(time.perf_counter() - began)
        return groups

    TextCollector.collect = timed
    return seconds


def main(workload: str, steps: int, overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as exits:
        if workload == "agent":
            given = dict(override.split("=", 1) for override in overrides)
            batch = int(given.get("loop.batch_size", workloads.PROMPTS_PER_STEP))
            env = {"name": f"{Path(__file__).with_name('agent_env.py')}:Plant", "tasks": steps * batch}
            env |= {"warm_up_episodes": batch * workloads.GROUP_SIZE}
        elif workload == "app":
            command = [sys.executable, Path(__file__).with_name("classify_app.py"), str(steps)]
            app = exits.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            exits.callback(app.terminate)
            workload, env = "classify", {"name": "task_app", "url": app.stdout.readline().strip(), "holdout": 0}
        else:
            data = Path(folder, "prompts.json")
            data.write_text(json.dumps([{"messages": chat} for chat in workloads.prompts(workload, steps)]))
            env = {"name": "dataset", "path": data, "reward": f"{workloads.__file__}:noise", "holdout": 0}
        config = {
            "output_dir": Path(folder, "run"),
            "model": {"name": workloads.MODEL, "lora_rank": workloads.LORA_RANK, "device": workloads.DEVICE},
            "env": env,
            "loop": {
                "iterations": steps,
                "batch_size": workloads.PROMPTS_PER_STEP,
                "group_size": workloads.GROUP_SIZE,
                "learning_rate": workloads.LEARNING_RATE,
                "beta_kl": workloads.BETA_KL,
                "kl_mode": "loss",  # as in TRL
            },
            "sampling": {"max_new_tokens": workloads.MAX_NEW_TOKENS[workload]},
            "eval": {"every_steps": 0},
        }
        starts, ends, memory, sampling = [], [], [], time_sampling()

        def on_step(metrics: dict) -> None:
            ends.append(time.perf_counter())  # from end to end, so that writing the logs counts
            memory.append(workloads.children_memory())
            workloads.end_turn()
            starts.append(time.perf_counter())

        logging.getLogger("sapwood.engine").addHandler(warnings := BufferingHandler(1000))
        lines = sapwood.train(sapwood.load_config(config, overrides), on_step=on_step).metrics()
    gap, rounding = ("logprob_gap", 1e-3) if lines[0].get("float_bits", 32) == 32 else ("logprob_gap_mean", 0.15)
    assert all(line["updates"] == 1 and line[gap] < rounding for line in lines)
    seconds = [lines[0]["step_seconds"], *np.subtract(ends[1:], starts[:-1]).tolist()]
    sampled = [line["tokens_sampled"] for line in lines]
    others = {"last_step": lines[-1], "gflop": needed(lines[-1]), "sampling_seconds": sampling}
    others["warnings"] = [record.getMessage() for record in warnings.buffer]
    workloads.report(seconds, sampled, max(memory), **others)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
