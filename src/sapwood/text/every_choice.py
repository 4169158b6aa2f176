"""For `loop.exact_gradient`: a task's episode is played once with each of its choices, in place of sampling them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from sapwood.chat.turn import Turn
from sapwood.config.sections import LoopConfig
from sapwood.core.errors import InputError
from sapwood.core.records import NOT_SAMPLED, Group, Sample, SamplingParams, Watcher
from sapwood.text.envs.env import Env, SingleTurnEnv
from sapwood.text.groups import EnvGroup
from sapwood.text.rollout.lockstep import Complete

if TYPE_CHECKING:
    from sapwood.engine.model.grammars import Grammars

NEEDS_CHOICES = (
    "loop.exact_gradient needs episodes of one reply, which is held to choices and has no thinking. "
    "For any other task, set it to false."
)


def require_choices(loop: LoopConfig, env: Env) -> None:
    """Refuses before a warm start is spent. An environment that runs its own episodes is checked at RL's first step."""
    if not (isinstance(env, SingleTurnEnv) and type(env).episode is SingleTurnEnv.episode):
        return
    if loop.exact_gradient and loop.iterations and not env.with_constraints(Turn(())).choices:
        raise InputError(NEEDS_CHOICES)


def with_every_choice(groups: Sequence[EnvGroup], sampled: Sequence[Group]) -> list[EnvGroup]:
    """Each group with an episode for each choice that its sample had. The choice's number stands as its seed."""
    calls = [group[0].calls for group in sampled if group[0].score.reward is not None]
    if len(groups) != len(sampled) or not all(len(own) == 1 and own[0].choices for own in calls):
        raise InputError(NEEDS_CHOICES)
    counts = (len(set(group[0].calls[0].choices or ())) if group[0].calls else 0 for group in sampled)
    return [replace(x, sampling_seeds=tuple(range(count))) for x, count in zip(groups, counts, strict=True) if count]


def replying(grammars: "Grammars", number: int) -> Complete:
    """Stands in for the sampler, and gives the choice with this number."""

    async def complete(prompt: Sequence[int], params: SamplingParams, watcher: Watcher | None) -> Sample:
        choices = tuple(dict.fromkeys(params.choices or ()))  # one that is listed twice is no likelier
        if params.thought or number >= len(choices):
            raise InputError(NEEDS_CHOICES)
        return _spelt(grammars, choices, params.end_token, number)

    return complete


@lru_cache(maxsize=4096)
def _spelt(grammars: "Grammars", choices: tuple[str, ...], end_token: int | None, number: int) -> Sample:
    tokens, allowed = grammars.spell(SamplingParams(choices=choices, end_token=end_token), choices[number])
    return Sample(tokens, (0.0,) * len(tokens), allowed, choices[number], "stop")


def for_exact_gradient(sampled: Sequence[Group], enumerated: Sequence[Group]) -> list[Group]:
    """The samples are only logged, and the choices only trained on."""
    if any(len(episode.calls) > 1 or episode.role for group in enumerated for episode in group):
        raise InputError(NEEDS_CHOICES)
    logged = [tuple(replace(episode, masked=True) for episode in group) for group in sampled]
    return logged + [
        tuple(
            replace(e, is_reported=False, calls=tuple(replace(x, version=NOT_SAMPLED) for x in e.calls)) for e in group
        )
        for group in enumerated
    ]
