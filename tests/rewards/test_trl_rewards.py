"""Every reward in `trl.rewards`, through the scorer and its worker, against TRL's own values."""

import asyncio

import pytest
import templates
import tiny
import trl.rewards

from sapwood import SamplingParams, SingleTurnEnv, Task, register_reward
from sapwood.chat.template import ChatTemplate
from sapwood.config.choice import RewardChoice
from sapwood.config.sections import ScoringConfig
from sapwood.core.records import Sample
from sapwood.rewards.pending import settle
from sapwood.rewards.rollout import TrainerState
from sapwood.text.rollout.policy import Policy

REWARDS = {
    "accuracy_reward": trl.rewards.accuracy_reward,
    "reasoning_accuracy_reward": trl.rewards.reasoning_accuracy_reward,
    "get_cosine_scaled_reward": trl.rewards.get_cosine_scaled_reward(max_len=60),
    "think_format_reward": trl.rewards.think_format_reward,
    "get_repetition_penalty_reward": trl.rewards.get_repetition_penalty_reward(ngram_size=2),
    "get_soft_overlong_punishment": trl.rewards.get_soft_overlong_punishment(45, 30),
}
QUICK = ("think_format_reward", "get_repetition_penalty_reward")
REPLIES = [
    "<think>\nHalf.\n</think>\n\n\\boxed{\\frac{1}{2}}",
    "<think>\nIs it \\boxed{0.5}?\n</think>\n\n\\boxed{3}",
    "Half, half, half.\n</think>\n\n\\boxed{0.5}",
    "<think>\nStill thinking of \\boxed{0.5} and on and on and on and on",
    "\\boxed{0.5}",
]
CHAT = [{"role": "user", "content": "What is 1/2?"}]


class Sums(SingleTurnEnv):
    def tasks(self):
        return [Task(CHAT, row={"solution": r"$\frac{1}{2}$"}), Task("Why?", row={"solution": "no idea"})]


class Weights:
    version = 0


def policy_that_says(tokenizer, text):
    async def complete(prompt, params, watcher):
        tokens = (*tokenizer.encode(text, add_special_tokens=False), tiny.EOS)
        return Sample(tokens, (0.0,) * len(tokens), (None,) * len(tokens), text, "stop")

    return Policy(complete, ChatTemplate(tokenizer, [tiny.EOS]), SamplingParams(), 0, Weights())


def test_these_are_all_of_trls_rewards():
    assert REWARDS.keys() == {name for name in dir(trl.rewards) if name.endswith("reward") or name.startswith("get_")}


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("gemma4", "<|channel>thought\nHalf.<channel|>0.5"),
        ("gptoss", "<|channel|>analysis<|message|>Half.<|end|><|start|>assistant<|channel|>final<|message|>0.5"),
    ],
)
def test_thinking_in_other_marks_is_kept_apart_from_the_content(template, reply):
    env = Sums(RewardChoice(name="trl.rewards:think_format_reward"), 0)
    env.configured_scorer = object()
    pending = asyncio.run(env.episode(env.tasks()[0], policy_that_says(templates.tokenizer_for(template), reply), None))
    assert pending.episode[1].rollout.turns == [{"role": "assistant", "content": "0.5", "reasoning_content": "Half."}]


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in REWARDS])
def test_a_reward_has_trls_values(name):
    """Qwen3 writes its own `<think>`, and Qwen3.5's prompt ends in it. TRL decodes the sampled ids in both cases."""
    register_reward(f"trl_{name}")(REWARDS[name])
    env, values = Sums(RewardChoice(name=f"trl_{name}"), 0), set()

    async def compare(tokenizer, task):
        policies = [policy_that_says(tokenizer, reply) for reply in REPLIES]
        scores = await settle([await env.episode(task, policy, None) for policy in policies], TrainerState())
        ids = [list(policy.calls[0].sample.tokens) for policy in policies]
        completions = [
            [{"role": "assistant", "content": x}] for x in tokenizer.batch_decode(ids, skip_special_tokens=True)
        ]
        expected = REWARDS[name](
            prompts=[CHAT] * 5, completions=completions, completion_ids=ids, solution=[task.row["solution"]] * 5
        )
        assert [score.reward for score in scores] == expected
        assert {score.failure for score in scores} <= {None, "unscored"}
        values.update(expected)

    async def run():
        await env.start(ScoringConfig(workers=1))
        try:
            for template in ("qwen3", "qwen3_5_think"):
                for task in env.tasks():
                    await compare(templates.tokenizer_for(template), task)
        finally:
            await env.close()

    asyncio.run(run())
    assert len(values - {None}) > 1
