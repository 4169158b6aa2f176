"""A tool agent: the model can't do these sums in its head, and learns to use a calculator and report what it says."""

import operator
from random import Random
from typing import Annotated, Any, Literal

from pydantic import Field

from sapwood import Env, Policy, Task, tool
from sapwood.examples import recipe

OPERATIONS = {"plus": operator.add, "minus": operator.sub, "times": operator.mul}
Number = Annotated[int, Field(ge=0, le=9999)]


@tool()
def calculate(a: Number, operation: Literal["plus", "minus", "times"], b: Number) -> str:
    """Works out a sum."""
    return str(OPERATIONS[operation](a, b))


@tool()
def submit(answer: Number, context: Task) -> dict[str, Any]:
    """Gives the final answer."""
    return {"reward": float(answer == context.answer)}


class Sums(Env):
    holdout = 0.1

    def tasks(self) -> list[Task]:
        rng, tasks = Random(0), []
        for _ in range(600):
            (b, a), operation = sorted(rng.sample(range(12, 100), 2)), rng.choice(list(OPERATIONS))
            row = {"a": a, "operation": operation, "b": b}
            tasks.append(Task(f"Calculate {a} {operation} {b}.", OPERATIONS[operation](a, b), row=row))
        return tasks

    async def episode(self, task: Task, policy: Policy, rng: Random) -> dict[str, float]:
        played = await policy.use_tools(task.messages, [calculate, submit], required=True, max_turns=2, context=task)
        correct = played.result["reward"] if played.result else 0.0
        # The untrained model seldom gets all the way, so finding the answer earns a part. Only submitting it earns all.
        found = any(message["role"] == "tool" and message["content"] == str(task.answer) for message in played.messages)
        return {"reward": correct or 0.3 * found, "correct": correct, "calculated": found, "turns": played.turns}


if __name__ == "__main__":
    options = recipe.flags(__doc__, iterations=15, batch_size=4, group_size=8, lr=3e-4, beta_kl=0.0).parse_args()
    recipe.run("tool_agent", options, {"env": "sapwood.examples.tool_agent:Sums", "sampling.max_new_tokens": 64})
