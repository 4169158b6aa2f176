"""From an episode's calls to the trainer's datums."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sapwood.core.records import Call, Episode
from sapwood.engine.scoring.datum import Datum


def sampled_logprobs(call: Call) -> list[float]:
    return [call.sample.logprobs[i] for i in call.free]


def scoring_datum(call: Call) -> Datum:
    free, sample = call.free, call.sample
    return Datum(
        model_input=call.prompt + sample.tokens[:-1],
        target_tokens=[sample.tokens[i] for i in free],
        positions=[len(call.prompt) - 1 + i for i in free],
        allowed=[sample.allowed[i] for i in free],
        temperature=call.temperature,
        logprobs=sampled_logprobs(call),
        reference_logprobs=call.reference_logprobs,
    )


def training_data(episode: Episode, loss_scale: float) -> Iterator[tuple[Call, Datum]]:
    """A datum for each call with an unforced token, carrying that call's slice of the episode's advantages."""
    assert episode.signals is not None
    per_action = {"advantages": episode.advantages, "weights": episode.advantages}
    per_action |= {"old_values": episode.signals.values, "returns": episode.returns}
    start = 0
    for call in episode.calls:
        stop = start + len(call.free)
        if stop > start:
            inputs = {name: values[start:stop] for name, values in per_action.items() if values is not None}
            yield call, replace(scoring_datum(call), loss_scale=loss_scale, **inputs)  # type: ignore[arg-type]
        start = stop


def action_rewards(calls: Sequence[Call], total: float) -> tuple[float, ...]:
    """A reward for each unforced sampled token. Prompts and forced tokens get no entry, so discounting skips them."""
    rewards = [0.0] * sum(len(call.free) for call in calls)
    if rewards:
        stop = 0
        for call in calls:
            stop += len(call.free)
            rewards[max(0, stop - 1)] += call.reward
        rewards[-1] += total - sum(call.reward for call in calls)
    return tuple(rewards)
