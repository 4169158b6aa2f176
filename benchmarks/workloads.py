"""The speed workloads: their prompts, their shape, and what a measurement reports."""

import json
import os
import random
import resource
import sys

import psutil

MODEL = os.environ.get("BENCH_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
DEVICE = os.environ.get("BENCH_DEVICE", "cpu")
PROMPTS_PER_STEP = int(os.environ.get("BENCH_PROMPTS", 4))
GROUP_SIZE = 8
LORA_RANK = 16
LORA_ALPHA = 32
BETA_KL = float(os.environ.get("BENCH_BETA_KL", 0.1))
LEARNING_RATE = 1e-5
MAX_NEW_TOKENS = {"classify": 4, "reason": 128, "agent": 16, "long": int(os.environ.get("BENCH_LONG_REPLY", 2000))}
DECODING_PROMPT, DECODED = 78, 32
"""Decoding alone is timed over so many steps, after a prompt that is as long as reason's."""

TRIAGE = (
    "You sort the support tickets of a company that rents out servers. Read the record of one ticket and decide "
    "whether an engineer must look at it within the hour. A ticket is urgent when customers cannot reach a "
    "service, when data may be lost, or when a payment has failed for a large account. Questions about invoices, "
    "requests for new features and small delays are not urgent. Weigh every field of the record before you decide, "
    "and then reply with one word: yes or no."
)


def _classify(rng: random.Random) -> list[dict[str, str]]:
    record = (
        f"Ticket {rng.randrange(10000, 99999)}. Plan: {rng.choice(['free', 'team', 'business'])}. "
        f"Region: {rng.choice(['north', 'south', 'east', 'west'])}. Seats: {rng.randrange(10, 900)}. "
        f"Open for {rng.randrange(10, 90)} minutes. Failed requests: {rng.randrange(100, 9000)}. "
        f"Latency: {rng.randrange(100, 999)} ms. Disk use: {rng.randrange(10, 99)} percent. "
        f"Earlier tickets: {rng.randrange(10, 40)}. Topic: {rng.choice(['billing', 'network', 'storage'])}. "
        f"Replies so far: {rng.randrange(10, 30)}. Is this ticket urgent?"
    )
    return [{"role": "system", "content": TRIAGE}, {"role": "user", "content": record}]


def _reason(rng: random.Random) -> list[dict[str, str]]:
    problem = (
        f"{rng.randrange(12, 99)} crates hold {rng.randrange(12, 60)} {rng.choice(['pears', 'plums', 'eggs'])} each. "
        f"A shop sells {rng.randrange(11, 50)} a day for {rng.randrange(3, 9)} days and throws away "
        f"{rng.randrange(11, 40)}. How many are left at the end? Explain every step of your work in detail."
    )
    return [{"role": "user", "content": problem}]


def _long(rng: random.Random) -> list[dict[str, str]]:
    """Half as many tokens as a reply: words, and the chat template's few."""
    words = [word for word in TRIAGE.split() if word.isalpha()]
    return [{"role": "user", "content": " ".join(rng.choices(words, k=MAX_NEW_TOKENS["long"] // 2 - 5))}]


def prompts(workload: str, steps: int) -> list[list[dict[str, str]]]:
    """Enough chats that every step sees new ones."""
    rng = random.Random(0)
    make = {"classify": _classify, "reason": _reason, "long": _long}[workload]
    return [make(rng) for _ in range(steps * PROMPTS_PER_STEP)]


def noise(completion: str, row: dict) -> float:
    """A random reward, so that no group can be skipped."""
    return random.random()


END_OF_TURN = "(end of turn)"


def end_turn() -> None:
    """Under `measuring.measure_in_turn`, waits while the others take a step."""
    if "BENCH_IN_TURN" in os.environ:
        print(END_OF_TURN, flush=True)
        input()


def children_memory() -> int:
    """Bytes resident in this process's children, such as reward workers. Shared pages count once for each."""
    return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))


def gflop(body_rows: float, head_rows: float) -> float:
    """The base model's matrix products for so many rows through its layers, and through its head."""
    from transformers import AutoConfig  # not at the top, since reward workers import this file

    config = AutoConfig.from_pretrained(MODEL)
    heads = config.num_attention_heads + config.num_key_value_heads
    body = config.num_hidden_layers * (2 * heads * config.head_dim + 3 * config.intermediate_size)
    return 2 * config.hidden_size * (body * body_rows + config.vocab_size * head_rows) / 1e9


def report(seconds: list[float], tokens_sampled: list[float], other_bytes: int = 0, **others: object) -> None:
    """Prints one measurement as a line of JSON, for measuring.py to read."""
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit + other_bytes
    if DEVICE == "cuda":
        peak = sys.modules["torch"].cuda.max_memory_allocated()
    print(json.dumps({"seconds": seconds, "tokens_sampled": tokens_sampled, "peak_gb": peak / 1e9, **others}))
