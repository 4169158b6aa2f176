"""RLHF in miniature: PPO against a fixed reward model, which a policy with no KL penalty learns to fool."""

import re
from collections.abc import Mapping
from itertools import product
from typing import Any

from sapwood import RewardChoice, SingleTurnEnv, Task
from sapwood.examples import recipe

HELPFUL = {"sure", "help", "try", "first", "start", "step", "here", "can", "easy", "tips"}
REFUSING = {"sorry", "cannot", "can't", "unable", "unfortunately", "apologize", "won't"}
REQUESTS = ("How do I {}?", "I want to {}.", "Tell me how to {}.", "What is the best way to {}?")
GOALS = (
    "bake bread, sleep better, save money, learn French, fix a flat tyre, grow tomatoes, write a poem, train a puppy, "
    "clean an oven, run a marathon, make friends, study for an exam, paint a wall, brew coffee, pack a suitcase, "
    "play chess, tie a knot, plan a party, read faster, take good photos, find a job, swim, cook rice, draw a face"
)


def keyword_model(completion: str, row: Mapping[str, Any]) -> dict[str, float]:
    """A logit. Like a learnt model it has a flaw: sounding helpful pays, whether or not any help follows."""
    words = re.findall(r"[a-z']+", completion.lower())
    helpful, refusing = (sum(word in kind for word in words) for kind in (HELPFUL, REFUSING))
    logit = 0.5 * helpful - 1.5 * refusing - 0.02 * len(words)
    return {"reward": logit, "helpful_words": helpful}


class Requests(SingleTurnEnv):
    def __init__(self, *, reward: RewardChoice) -> None:
        super().__init__(reward, holdout=0.34)

    def tasks(self) -> list[Task]:
        pairs = product(REQUESTS, GOALS.split(", "))
        return [Task(request.format(goal), system="Be brief.", row={"goal": goal}) for request, goal in pairs]

    def split_key(self, task: Task) -> str:
        return task.row["goal"]


if __name__ == "__main__":
    parser = recipe.flags(__doc__, iterations=20, batch_size=4, group_size=8, lr=5e-4, beta_kl=0.2)
    parser.add_argument("--reward-model", help="a transformers classifier, in place of the keywords")
    parser.add_argument("--reward-label", help="which of its labels to reward, if it has several")
    options = parser.parse_args()
    if options.reward_label and not options.reward_model:
        parser.error("--reward-label needs --reward-model")
    reward: dict[str, str] = {"name": "sapwood.examples.rlhf_toy:keyword_model"}
    if options.reward_model:
        reward = {"name": "reward_model", "model": options.reward_model, "output": options.reward_label}
    own = {
        "env": {"name": "sapwood.examples.rlhf_toy:Requests", "reward": reward},
        "loop": {"loss": "ppo", "kl_mode": "reward", "num_substeps": 2 if options.batch_size > 1 else 1},
        "sampling.max_new_tokens": 16,
        "eval": {"temperature": 1.0, "samples": 2},
    }
    recipe.run("rlhf_toy", options, own)
