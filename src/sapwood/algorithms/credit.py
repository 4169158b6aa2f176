"""From scored episodes to episodes with advantages: the penalties, the estimator, and the checks on what it returns."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sapwood.algorithms.advantages import Estimator, Floats, GroupRewards, standardise
from sapwood.config.sections import LoopConfig
from sapwood.core.errors import InputError
from sapwood.core.records import Episode, Group, StepSignals


def assign_advantages(groups: Sequence[Group], config: LoopConfig, beta_kl: float) -> list[Group]:
    """Returns the groups with `advantages` set. Episodes that aren't trained on get none, and skip the estimator."""
    kl_penalty = beta_kl if config.kl_mode == "reward" else 0.0
    roles = [group[0].role for group in groups]
    # Per role, since an estimator may use the whole batch's mean, and different roles' rewards aren't comparable.
    by_role = {role: [group for group in groups if group[0].role == role] for role in dict.fromkeys(roles)}
    assigned = {role: iter(_assign(own, config, kl_penalty)) for role, own in by_role.items()}
    return [next(assigned[role]) for role in roles]


def add_teacher_advantages(groups: Sequence[Group], coef: float) -> list[Group]:
    """On-policy distillation: each token's advantage gains `coef` times the teacher's log-prob minus the sampler's."""

    def taught(episode: Episode) -> Episode:
        if episode.advantages is None:
            return episode
        pairs = zip(episode.advantages, episode.teacher_kl, strict=True)
        return replace(episode, advantages=tuple(advantage - coef * kl for advantage, kl in pairs))

    return [tuple(map(taught, group)) if coef else group for group in groups]


def _assign(groups: Sequence[Group], config: LoopConfig, kl_penalty: float) -> list[Group]:
    trained = [episodes for group in groups if (episodes := [episode for episode in group if episode.is_trained])]
    if not trained:
        return list(groups)
    rewards = [_group_rewards(episodes, kl_penalty, config.length_penalty) for episodes in trained]
    estimates = _estimate(config.advantage.bind(), rewards)
    finals = standardise(estimates) if config.normalize_advantages else estimates
    remaining = (pair for group in zip(estimates, finals, strict=True) for pair in zip(*group, strict=True))

    def assign(episode: Episode) -> Episode:
        if not episode.is_trained:
            return episode
        (estimate, final), values = next(remaining), _signals(episode).values
        returns = None if values is None else tuple((estimate + values).tolist())
        return replace(episode, advantages=tuple(final.tolist()), returns=returns)

    return [tuple(map(assign, group)) for group in groups]


def _signals(episode: Episode) -> StepSignals:
    assert episode.signals is not None, "the learner adds signals to every episode that is trained on"
    return episode.signals


def _group_rewards(episodes: Sequence[Episode], kl_penalty: float, length_penalty: float) -> GroupRewards:
    signals = [_signals(episode) for episode in episodes]
    penalties = [np.full(len(a.rewards), length_penalty) + kl_penalty * np.array(a.kl or 0.0) for a in signals]
    return GroupRewards(
        np.array([episode.score.reward for episode in episodes], float) - [penalty.sum() for penalty in penalties],
        [np.array(a.rewards, float) - penalty for a, penalty in zip(signals, penalties, strict=True)],
        None if signals[0].values is None else [np.array(a.values, float) for a in signals],
        np.array([a.final_value for a in signals]),
    )


def _estimate(estimator: Estimator, groups: Sequence[GroupRewards]) -> list[list[Floats]]:
    results = estimator(groups)
    try:
        shapes = ([rewards.shape for rewards in group.per_action] for group in groups)
        pairs = (zip(*both, strict=True) for both in zip(results, shapes, strict=True))
        estimates = [[np.broadcast_to(np.asarray(value, float), shape) for value, shape in own] for own in pairs]
    except (TypeError, ValueError):
        raise InputError(
            "an advantage function must return, for each group, a number or an array of its actions for each episode"
        ) from None
    if not all(np.isfinite(values).all() for group in estimates for values in group):
        raise InputError("the advantage function returned NaN or infinity")
    return estimates
