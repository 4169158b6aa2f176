"""Each rank's peak memory while all weights of a 0.5B random model train, against one process's. Linux only.

A group loads the model, takes two steps and saves. A new group loads the model, resumes and takes a third.
"""

import argparse
import random
import re
import tempfile
from pathlib import Path

import random_model
import torch

import sapwood
from sapwood.config.cluster import ClusterConfig
from sapwood.config.model import ModelConfig
from sapwood.text.factories import load_parallel, new_client

HALF_BILLION = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
"""Qwen2.5-0.5B's sizes, with its vocabulary of 151,936 and tied embeddings."""
LAYOUTS = {
    "one": (1, {}),
    "fsdp": (4, {"fsdp": True}),
    "fsdp-tensor": (4, {"fsdp": True, "tensor_parallel": 2}),
    "megatron": (4, {"backend": "megatron", "tensor_parallel": 2, "pipeline_parallel": 2}),
}
GROUPS, REPLIES, PROMPT, REPLY, BUDGET = 4, 4, 32, 16, 128


class Trainer(sapwood.Worker):
    def train(self, model, layout, start, steps, end):
        """The peak in GB after each stage, and the last gradient's norm."""
        assert self.process_group.size() == self.world_size
        config = ModelConfig(name=model, device="cpu", lora_rank=0, token_budget=BUDGET)
        loaded, plan = load_parallel(config, torch.device("cpu"), ClusterConfig(**layout))
        client, peaks = new_client(loaded, config, plan=plan, keeps_reference=False), {}

        def reached(stage):
            peaks[stage] = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9

        reached("load")
        if start:
            client.load_state(start)
            reached("resume")
        for step in steps:
            client.forward_backward(batch(step), "cross_entropy")
            norm = client.optim_step(sapwood.AdamParams(learning_rate=1e-5))
        reached("step")
        if end:
            client.save_state(end)
            reached("save")
        return peaks, norm


def batch(step):
    rng, data = random.Random(step), []
    for _ in range(GROUPS):
        prompt = rng.choices(range(1000), k=PROMPT)
        for _ in range(REPLIES):
            reply = rng.choices(range(1000), k=REPLY)
            places = range(PROMPT - 1, PROMPT + REPLY - 1)
            data.append(sapwood.Datum(prompt + reply[:-1], reply, positions=places, weights=[1 / 256] * REPLY))
    return data


def measure(cluster, model, name):
    (ranks, layout), found = LAYOUTS[name], []
    with tempfile.TemporaryDirectory() as folder:
        for start, steps, end in ((None, (0, 1), folder), (folder, (2,), None)):
            group = Trainer.create_group().launch(cluster, f"0-1:0-{ranks - 1}", name=f"{name}-{steps[0]}")
            found += group.train(model, layout, start, steps, end).wait()
            group.close()
    stages = {stage: max(peaks.get(stage, 0) for peaks, _ in found) for stage in ("load", "step", "save", "resume")}
    return stages, found[-1][1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=list(LAYOUTS), help=f"any of {', '.join(LAYOUTS)}")
    names, alone = parser.parse_args().layouts, None
    with tempfile.TemporaryDirectory() as model:
        random_model.save(model, **HALF_BILLION)
        with sapwood.Cluster() as cluster:
            for name in names:
                stages, norm = measure(cluster, model, name)
                alone = max(stages.values()) if name == "one" else alone
                share = f", {max(stages.values()) / alone:.0%} of one process's" if alone else ""
                peaks = ", ".join(f"{stage} {size:.2f}" for stage, size in stages.items())
                print(f"{name}: peak GB after {peaks}{share}. Third gradient's norm: {norm:.5f}", flush=True)


if __name__ == "__main__":
    main()
