"""Times sampling alone, from the base model: python benchmarks/step_sampling.py WORKLOAD STEPS sapwood|vllm|generate"""

import asyncio
import sys
import time

import workloads
from transformers import AutoTokenizer
from workloads import GROUP_SIZE, MODEL, PROMPTS_PER_STEP


def sapwood(max_tokens: int):
    from sapwood import SamplingClient, SamplingParams
    from sapwood.system.memory import keep_freed_memory

    client, params = SamplingClient(MODEL), SamplingParams(max_tokens=max_tokens)
    keep_freed_memory()

    async def sample(prompts):
        groups = await asyncio.gather(*(client.sample(prompt, GROUP_SIZE, params) for prompt in prompts))
        client.clear_cache()  # as after each batch of a run
        return sum(len(sample.tokens) for group in groups for sample in group)

    return lambda prompts: asyncio.run(sample(prompts))


def vllm(max_tokens: int):
    from vllm import LLM, SamplingParams

    engine = LLM(MODEL, dtype="float32", enforce_eager=True, max_model_len=1024, enable_prefix_caching=True)
    params = SamplingParams(n=GROUP_SIZE, max_tokens=max_tokens, temperature=1.0, logprobs=0, detokenize=False)

    def sample(prompts):
        groups = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        engine.reset_prefix_cache()  # a step's keys are of no use under the next step's weights
        return sum(len(sample.token_ids) for group in groups for sample in group.outputs)

    return sample


def generate(max_tokens: int):
    import step_plain

    model, tokenizer = step_plain.load()
    return lambda prompts: int(step_plain.generate(model, tokenizer, prompts, max_tokens)[2].sum())


if __name__ == "__main__":
    workload, steps, engine = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    sample = {"sapwood": sapwood, "vllm": vllm, "generate": generate}[engine](workloads.MAX_NEW_TOKENS[workload])
    chats, seconds, sampled = workloads.prompts(workload, steps), [], []
    ids = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    for step in range(steps):
        prompts, began = ids[step * PROMPTS_PER_STEP :][:PROMPTS_PER_STEP], time.perf_counter()
        sampled.append(sample(prompts))
        seconds.append(time.perf_counter() - began)
    distinct = len({tuple(prompt[: length + 1]) for prompt in prompts for length in range(len(prompt))})
    fed = distinct + sampled[-1] - PROMPTS_PER_STEP * GROUP_SIZE
    workloads.report(seconds, sampled, workloads.children_memory(), gflop=workloads.gflop(fed, sampled[-1]))
