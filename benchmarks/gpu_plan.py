"""Runs the long job's sampling and update on the meta device, and counts what a GPU would do. It needs no GPU.

The scheduler, the memory plan and the passes are the engine's own. Only the kernels, and so all values, are missing.
"""

import argparse
import asyncio
import json
import tempfile
from collections.abc import Sequence
from unittest.mock import patch

import numpy as np
import random_model
import torch
import workloads
from meta_gpu import MetaGpu

from sapwood import Datum, Model, SamplingParams, TrainingClient
from sapwood.core.records import Sample
from sapwood.engine.sampler.scheduler import Scheduler
from sapwood.engine.tree.prefix_tree import build_tree

PROMPTS, PROMPT_TOKENS, REPLY_TOKENS = 32, 1000, 2000
random = np.random.default_rng(0)


def tokens(count: int) -> list[int]:
    return random.integers(1, 150_000, count).tolist()


def load(shape: dict) -> TrainingClient:
    with tempfile.TemporaryDirectory() as folder:
        random_model.save_outline(folder, **shape)
        model = Model(folder, device="meta", dtype="bfloat16")
    assert model.backend.name == "cuda", model.backend.reason
    return TrainingClient(model, lora_rank=workloads.LORA_RANK)


def sample(client: TrainingClient, gpu: MetaGpu, prompts: Sequence[list[int]]) -> tuple[list[list[Sample]], dict]:
    sampler, step, steps = client.save_weights_and_get_sampling_client(), Scheduler._step, []

    def counted(scheduler: Scheduler) -> None:
        reads, launches = gpu.reads, gpu.launches
        step(scheduler)
        steps.append((len(scheduler._running), gpu.reads - reads, gpu.launches - launches))

    async def run() -> list[list[Sample]]:
        params = SamplingParams(max_tokens=REPLY_TOKENS, seed=0)
        return await asyncio.gather(*(sampler.sample(prompt, workloads.GROUP_SIZE, params) for prompt in prompts))

    with patch.object(Scheduler, "_step", counted):
        groups = asyncio.run(run())
    sampler.clear_cache()
    running, reads, launches = np.array(steps).T
    found = {"samples_at_once": running.max(), "decode_steps": len(steps), "decode_host_reads": reads.max()}
    return groups, found | {"decode_launches": np.median(launches), "sampler_tokens_computed": sampler.tokens_computed}


def datum(prompt: Sequence[int], reply: Sequence[int]) -> Datum:
    positions, ones = range(len(prompt) - 1, len(prompt) + len(reply) - 1), [1.0] * len(reply)
    return Datum([*prompt, *reply[:-1]], reply, logprobs=ones, advantages=ones, positions=positions)


def long_job(shape: dict, card_gb: float, groups: int) -> dict:
    with (gpu := MetaGpu(card_gb * 1e9)).installed():
        client, prompts = load(shape), [tokens(PROMPT_TOKENS) for _ in range(groups)]
        adam = [torch.zeros_like(x) for x in client.parameters.values() for _ in range(2)]  # noqa: F841 (held)
        replies, found = sample(client, gpu, prompts)
        found["sampling_peak_gb"], gpu.peak = gpu.peak / 1e9, 0
        data = [datum(prompt, one.tokens) for prompt, group in zip(prompts, replies, strict=True) for one in group]
        output = client.forward_backward(data, "ppo")
    return found | {
        "tokens_distinct": len(build_tree([np.array(one.model_input) for one in data]).tokens),
        "tokens_computed": output.tokens_computed,
        "tokens_recomputed": output.tokens_recomputed,
        "token_budget": client.model.token_budget,
        "update_peak_gb": gpu.peak / 1e9,
    }


def trees() -> dict[str, list[Datum]]:
    prompt, long_prompt, chat = tokens(PROMPT_TOKENS), tokens(30_000), tokens(4000)
    bits = [[1 + (leaf >> depth & 1) for depth in range(9) for _ in range(40)] for leaf in range(512)]
    return {
        "the long job's groups": [datum(prompt, tokens(REPLY_TOKENS)) for _ in range(16)],
        "one long sequence": [datum(long_prompt, tokens(REPLY_TOKENS))],
        "many short replies to a long prompt": [datum(long_prompt[:8000], tokens(4)) for _ in range(256)],
        "no sharing": [datum(tokens(20), tokens(5)) for _ in range(512)],
        "a chat that forks at each turn": [datum(chat[:stop], tokens(50)) for stop in range(100, 4000, 100)],
        "a long chat that forks 300 times": [datum(long_prompt[:stop], tokens(20)) for stop in range(100, 30_000, 100)],
        "a binary tree": [datum(prompt, path) for path in bits],
    }


def launches_per_layer(shape: dict, card_gb: float) -> dict[str, float]:
    """For each tree, the most that one more layer adds to a micro-batch's forward and backward."""
    counts: dict[str, list[list[int]]] = {}
    batches = trees()
    for layers in 2, 3:
        with (gpu := MetaGpu(card_gb * 1e9)).installed():
            client = load(shape | {"num_hidden_layers": layers})
            client.model.token_budget, forward = 12_288, client.model.backend.forward
            for name, data in batches.items():
                marks: list[int] = []
                with patch.object(
                    client.model.backend, "forward", lambda *x, m=marks, f=forward, g=gpu: m.append(g.launches) or f(*x)
                ):
                    client.forward_backward(data, "ppo")
                counts.setdefault(name, []).append(np.diff([*marks, gpu.launches]))
    return {name: (deeper - shallower).max() for name, (shallower, deeper) in counts.items()}


def as_json(figures: dict) -> str:
    return json.dumps({name: round(np.array(value).item(), 1) for name, value in figures.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small-card-prompts", type=int, default=5, help="5 fill its cache; the whole job has 32")
    small = long_job(random_model.QWEN3_4B, 24, parser.parse_args().small_card_prompts)
    print("Qwen3-4B's shape on 24 GB:", as_json(small), flush=True)
    by_tree = launches_per_layer(random_model.QWEN3_8B, 80)
    for name, count in by_tree.items():
        print(f"{count} launches a layer, forward and backward, for {name}", flush=True)
    print("Qwen3-8B's shape on 80 GB:")
    print(as_json(long_job(random_model.QWEN3_8B, 80, PROMPTS) | {"training_ops_per_layer": max(by_tree.values())}))
