"""Times decoding alone, from the base model: python benchmarks/step_decoding.py ROWS STEPS sapwood|vllm

A time is that of a whole batch, less that of a batch that stops at its first token.
"""

import asyncio
import sys
import time

import workloads
from workloads import DECODED, DECODING_PROMPT, MODEL

PROMPT = list(range(100, 100 + DECODING_PROMPT))


def sapwood(rows: int):
    from sapwood import SamplingClient, SamplingParams

    client = SamplingClient(MODEL)

    def sample(tokens: int) -> None:
        asyncio.run(client.sample(PROMPT, rows, SamplingParams(max_tokens=tokens, stop=())))
        client.clear_cache()

    return sample


def vllm(rows: int):
    from vllm import LLM, SamplingParams

    engine = LLM(MODEL, dtype="float32", enforce_eager=True, max_model_len=1024, enable_prefix_caching=True)

    def sample(tokens: int) -> None:
        params = SamplingParams(n=rows, max_tokens=tokens, logprobs=0, detokenize=False, ignore_eos=True)
        engine.generate([{"prompt_token_ids": PROMPT}], params, use_tqdm=False)
        engine.reset_prefix_cache()

    return sample


if __name__ == "__main__":
    rows, steps, seconds = int(sys.argv[1]), int(sys.argv[2]), []
    sample = {"sapwood": sapwood, "vllm": vllm}[sys.argv[3]](rows)
    for _ in range(steps):
        began = time.perf_counter()
        sample(1)
        prefilled = time.perf_counter()
        sample(1 + DECODED)
        seconds.append(time.perf_counter() - prefilled - (prefilled - began))
        workloads.end_turn()
    workloads.report(seconds, [rows * DECODED] * steps, workloads.children_memory())
