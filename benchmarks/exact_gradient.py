"""RL on choices from a reward alone: the exact expected gradient over all choices, against GRPO, for the same time.

python benchmarks/exact_gradient.py banking77_train.csv. It scores a quarter of the training rows, and no test row.
"""

import argparse
import asyncio
import time
from dataclasses import replace
from random import Random

import numpy as np
import pandas as pd
from banking import intents

from sapwood import AdamParams, Datum, Model, SamplingParams, TrainingClient
from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import Turn
from sapwood.core.records import Call
from sapwood.system.memory import keep_freed_memory
from sapwood.text.learner import scoring_datum

BATCH, REUSED_BYTES = 16, 4 * 10**9


def expected_reward(batch):
    """Each token carries its share of its choice's probability times the reward, negated."""
    zeros = batch.logprobs.new_zeros(len(batch.logprobs))
    probability = zeros.index_add(0, batch.datum, batch.logprobs).exp()[batch.datum]
    return -probability.detach() * batch.weights * batch.logprobs


class Task:
    def __init__(self, model: Model, choices: list[str]) -> None:
        self.template, self.params = ChatTemplate(model.tokenizer, model.eos_ids), SamplingParams(choices=choices)
        self.spellings = {}
        for choice in choices:
            _, tokens = self.template.answered(self.turn(""), choice)
            grammar, allowed = model.grammars.start(self.params), []
            for token in tokens:
                allowed.append(grammar.allowed())
                grammar.consume(token)
            self.spellings[choice] = tokens, allowed

    def turn(self, text: str) -> Turn:
        chat = [{"role": "system", "content": "Classify the text."}, {"role": "user", "content": text}]
        return Turn(chat, choices=self.params.choices)

    def prompt(self, text: str) -> list[int]:
        return list(self.template.prepare(self.turn(text)).tokens)

    def exact_step(self, client: TrainingClient, rows: list[tuple[str, str]], group_size: int, seed: int) -> None:
        """Every choice is scored, as a reward other than 0 or 1 would need."""
        data = []
        for text, answer in rows:
            prompt = self.prompt(text)
            for choice, (tokens, allowed) in self.spellings.items():
                free = [i for i, ids in enumerate(allowed) if len(ids) > 1]
                targets, sets = ([values[i] for i in free] for values in (tokens, allowed))
                weights, positions = (
                    [float(choice == answer) / len(rows)] * len(free),
                    [len(prompt) - 1 + i for i in free],
                )
                data.append(Datum(prompt + tokens[:-1], targets, weights, positions=positions, allowed=sets))
        client.forward_backward(data, expected_reward)

    def sampled_step(self, client: TrainingClient, rows: list[tuple[str, str]], group_size: int, seed: int) -> None:
        sampler, prompts = client.sampler_for_next_update(REUSED_BYTES), [self.prompt(text) for text, _ in rows]
        data = []
        for prompt, (_, answer), group in zip(
            prompts, rows, self.sample(sampler, prompts, group_size, seed), strict=True
        ):
            rewards = np.array([sample.text == answer for sample in group], float)
            for sample, advantage in zip(group, (rewards - rewards.mean()) / (group_size * len(rows)), strict=True):
                datum = scoring_datum(Call((), tuple(prompt), sample, 1.0, 0))
                data += [replace(datum, weights=[advantage] * len(datum.target_tokens))] * bool(advantage)
        if data:
            client.forward_backward(data, "cross_entropy")

    def sample(self, sampler, prompts: list[list[int]], count: int, seed: int, temperature: float = 1.0):
        async def main():
            settings = (replace(self.params, seed=seed + i, temperature=temperature) for i in range(len(prompts)))
            return await asyncio.gather(*map(sampler.sample, prompts, [count] * len(prompts), settings))

        groups = asyncio.run(main())
        sampler.clear_cache()
        return groups


def learn(model: Model, rows: list[tuple[str, str]], method: str, rate: float, seconds: float, seed: int) -> tuple:
    task, client, rng = Task(model, sorted({x for _, x in rows})), TrainingClient(model, seed=seed), Random(seed)
    scored, fitted = rows[: len(rows) // 4], rows[len(rows) // 4 :]
    step, began, steps = task.exact_step if method == "exact" else task.sampled_step, time.perf_counter(), 0
    while (done := (time.perf_counter() - began) / seconds) < 1:
        step(client, rng.sample(fitted, BATCH), 0 if method == "exact" else int(method), rng.getrandbits(32))
        client.optim_step(AdamParams(learning_rate=rate * (1 - done), eps=1e-8, grad_clip_norm=1))
        steps += 1
    replies = task.sample(client.save_weights_and_get_sampling_client(), [task.prompt(x) for x, _ in scored], 1, 0, 0)
    return np.mean([reply.text == answer for (reply,), (_, answer) in zip(replies, scored, strict=True)]), steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=pd.read_csv)
    parser.add_argument("--methods", nargs="+", default=["exact", "8"], help="exact, or a group size")
    parser.add_argument("--rate", type=float, default=5e-4)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    table = options.training[options.training.category.isin(intents(options.training, "ten"))]
    rows = Random(0).sample(list(zip(table.text, table.category, strict=True)), len(table))
    model = Model("HuggingFaceTB/SmolLM2-135M-Instruct")
    keep_freed_memory()
    for method in options.methods:
        results = [learn(model, rows, method, options.rate, options.seconds, seed) for seed in options.seeds]
        print(method, *(f"{accuracy:.3f} in {steps} steps" for accuracy, steps in results), sep="  ", flush=True)
