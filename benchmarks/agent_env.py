"""The agent workload: a long system prompt, then four turns that each add an observation."""

import random

import sapwood

PARTS = ["pump", "boiler", "turbine", "filter", "cooler", "valve", "mixer", "heater"]
RULE = (
    "Rule {}: when the {} raises an alarm, read its log, compare it with the last report, and write a long account of "
    "what changed and what you will check next."
)


def observation(rng: random.Random) -> dict[str, str]:
    parts = ", ".join(f"{part} {rng.randrange(100, 999)}" for part in ("pump", "boiler", "filter", "valve", "heater"))
    request = "Describe this in detail. Leave nothing out of your account."
    return {"role": "user", "content": f"{rng.randrange(1000, 9999)} seconds in: {parts}. {request}"}


class Plant(sapwood.Env):
    holdout = 0.0

    def __init__(self, *, tasks: int, warm_up_episodes: int, turns: int = 4, rules: int = 8) -> None:
        self._count, self._warm_ups, self._turns = tasks, warm_up_episodes, turns
        self._system = " ".join(RULE.format(number + 1, PARTS[number % len(PARTS)]) for number in range(rules))

    def tasks(self) -> list[sapwood.Task]:
        return [sapwood.Task([observation(random.Random(n))], system=self._system) for n in range(self._count)]

    async def episode(self, task, policy, rng) -> dict[str, float]:
        """A group shares its first observation. Each episode's later ones are its own."""
        chat, turns = task.messages, self._turns
        if self._warm_ups:  # the first step isn't timed, so it needn't take minutes
            chat, turns, self._warm_ups = chat[-1:], 1, self._warm_ups - 1
        for _ in range(turns):
            reply = await policy.chat(chat)
            chat += [{"role": "assistant", "content": reply.text}, observation(random.Random())]
        first, last = len(policy.calls[0].prompt), policy.calls[-1]
        merged = len(last.prompt) + len(last.sample.tokens)
        return {"reward": random.random(), "merged_tokens": merged, "first_tokens": first}
