"""GRPO spelled out on `TrainingClient` and `SamplingClient`, with no config and no loop of Sapwood's."""

import asyncio
from argparse import Namespace
from dataclasses import replace
from random import Random
from statistics import fmean, stdev

from torch import tensor

from sapwood import AdamParams, Datum, SamplingParams, TrainingClient
from sapwood.cli.process import as_command
from sapwood.examples import recipe

EXAMPLE = [
    {"role": "system", "content": "You are a calculator. Reply with the result only."},
    {"role": "user", "content": "23 + 14"},
    {"role": "assistant", "content": "37"},
]


async def main(options: Namespace) -> None:
    trainer = TrainingClient(options.model, lora_rank=16, seed=options.seed)
    tokenizer, rng = trainer.model.tokenizer, Random(options.seed)
    sums = Random(0).sample([(a, b) for a in range(50) for b in range(a) if (a, b) != (23, 14)], 1200)
    held_out, training = sums[:150], sums[150:]

    async def play(a: int, b: int, count: int, temperature: float) -> tuple[list[float], list[Datum]]:
        """Samples one group, and returns its rewards and its datums."""
        chat = [*EXAMPLE, {"role": "user", "content": f"{a} + {b}"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        params = SamplingParams(max_tokens=6, temperature=temperature, seed=rng.getrandbits(32))
        samples = await sampler.sample(prompt, count, params)
        rewards = [1.0 if sample.text == str(a + b) else 0.1 * sample.text.isdecimal() for sample in samples]
        return rewards, [
            Datum(
                model_input=[*prompt, *sample.tokens[:-1]],
                target_tokens=sample.tokens,
                positions=range(len(prompt) - 1, len(prompt) - 1 + len(sample.tokens)),
                logprobs=sample.logprobs,
                advantages=[reward - fmean(rewards)] * len(sample.tokens),  # against the rest of its group
            )
            for sample, reward in zip(samples, rewards, strict=True)
        ]

    async def evaluate() -> list[float]:
        return [rewards[0] for rewards, _ in await asyncio.gather(*(play(*pair, 1, 0) for pair in held_out))]

    sampler = trainer.save_weights_and_get_sampling_client()
    before = await evaluate()
    for step in range(1, options.iterations + 1):
        pairs = rng.choices(training, k=options.batch_size)
        groups = await asyncio.gather(*(play(*pair, options.group_size, 1) for pair in pairs))
        data = [datum for _, datums in groups for datum in datums]
        if options.beta_kl and step > 1:  # subtract each token's KL penalty from its advantage
            starts = trainer.forward(data, reference=True).logprobs
            paid = (
                tensor(d.advantages) - options.beta_kl * (tensor(d.logprobs) - x)
                for d, x in zip(data, starts, strict=True)
            )
            data = [replace(datum, advantages=values.tolist()) for datum, values in zip(data, paid, strict=True)]
        trainer.forward_backward(data, "ppo")
        trainer.optim_step(AdamParams(learning_rate=options.lr, eps=1e-8, grad_clip_norm=1))
        sampler = trainer.save_weights_and_get_sampling_client()
        print(f"step {step}  reward {fmean(reward for rewards, _ in groups for reward in rewards):.3f}", flush=True)

    gains = [after - start for after, start in zip(await evaluate(), before, strict=True)]
    margin = 1.96 * stdev(gains) / len(gains) ** 0.5
    print(f"Held-out reward {fmean(before):.3f}, then a gain of {fmean(gains):.3f} ± {margin:.3f} (paired, 95%)")
    if options.output_dir:
        trainer.save_state(options.output_dir)


if __name__ == "__main__":
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser = recipe.flags(__doc__, iterations=25, batch_size=8, group_size=8, lr=3e-4, beta_kl=0.0, seed=0, model=model)
    with as_command():
        asyncio.run(main(recipe.checked(parser.parse_args())))
