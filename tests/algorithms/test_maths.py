import math

import numpy as np
import pytest
import torch

from sapwood import GroupRewards, InputError, LoopConfig, TokenBatch, register_advantage
from sapwood.algorithms.advantages import gae, raw, reinforce_plus_plus
from sapwood.algorithms.credit import assign_advantages
from sapwood.algorithms.losses import (
    cispo,
    clipped_value_loss,
    cross_entropy,
    dro,
    gspo,
    importance_sampling,
    kl_k3,
    ppo,
)
from sapwood.core.records import Episode, Score, StepSignals


def advantages(*groups, kl=None, **loop):
    """Of episodes of one action each."""

    def episode(i, reward):
        score = Score.of(reward)
        return Episode(0, score, signals=StepSignals((score.reward or 0,), (kl[i],) if kl else None))

    config = LoopConfig(**loop)
    assigned = assign_advantages([[episode(i, r) for i, r in enumerate(g)] for g in groups], config, config.beta_kl)
    return [[episode.advantages and episode.advantages[0] for episode in group] for group in assigned]


def group(*per_action, values=None):
    arrays = [np.array(rewards, float) for rewards in per_action]
    return GroupRewards(np.array([a.sum() for a in arrays]), arrays, values and [np.array(v, float) for v in values])


def loss_and_gradient(loss, current, datum=None, **inputs):
    current = torch.tensor(current, requires_grad=True)
    values = loss(
        TokenBatch(current, torch.tensor(datum or [0] * len(current)), {k: torch.tensor(v) for k, v in inputs.items()})
    )
    values.sum().backward()
    return values.tolist(), current.grad.tolist()


def test_rewards_are_centred_within_their_group():
    assert advantages([1, 0, 0, 1], [10, 20]) == [[0.5, -0.5, -0.5, 0.5], [-5, 5]]


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.3, 0.1 + 0.2], [0, 0], [7]])
@pytest.mark.parametrize("advantage", ["grpo", {"name": "grpo", "scale_by_std": True}, "rloo", "reinforce++"], ids=str)
def test_equal_rewards_give_advantages_of_exactly_zero(rewards, advantage):
    assert advantages(rewards, advantage=advantage) == [[0.0] * len(rewards)]


def test_small_rewards_still_give_a_signal():
    assert advantages([0, 2e-12]) == [[-1e-12, 1e-12]]


@pytest.mark.parametrize("missing", [None, math.nan, math.inf, -math.inf, {"reward": None}])
def test_a_missing_reward_is_excluded_and_never_counts_as_zero(missing):
    assert advantages([3, missing, 5], [missing], [missing, 4]) == [[-1, None, 1], [None], [None, 0]]


def test_the_kl_penalty_is_subtracted_before_centring():
    assert advantages([1, 1], kl=[4, 0], beta_kl=0.5) == [[-1, 1]]
    assert advantages([1, 1], kl=[4, 0], beta_kl=0.5, kl_mode="loss") == [[0, 0]]


@pytest.mark.parametrize(
    "estimator", [lambda groups: groups[0].totals, lambda groups: [g.totals * np.nan for g in groups]]
)
def test_a_faulty_estimator_is_refused(estimator):
    register_advantage("faulty")(estimator)
    with pytest.raises(InputError, match="advantage function"):
        advantages([1, 2], advantage="faulty")


def test_cross_entropy_by_hand():
    assert loss_and_gradient(cross_entropy, [-1.0, -2.0], weights=[1.0, -0.5]) == ([1, -1], [-1, 0.5])


def test_importance_sampling_and_ppo_by_hand():
    current = [math.log(ratio) for ratio in (1.5, 1.5, 0.5, 0.5, 1.1)]
    inputs = {"logprobs": [0.0] * 5, "advantages": [2.0, -2.0, 2.0, -2.0, 1.0]}
    unclipped = pytest.approx([-3, 3, -1, 1, -1.1])
    assert loss_and_gradient(importance_sampling, current, **inputs) == (unclipped, unclipped)
    assert loss_and_gradient(ppo, current, **inputs) == (
        pytest.approx([-2.4, 3, -1, 1.6, -1.1]),
        pytest.approx([0, 3, -1, 0, -1.1]),
    )


def test_k3_by_hand():
    values, gradient = loss_and_gradient(kl_k3, [-1.0, -2.0], reference_logprobs=[-1.0, -1.0])
    assert (values, gradient) == (pytest.approx([0, math.e - 2]), pytest.approx([0, 1 - math.e]))


@pytest.mark.parametrize("loss", [ppo, importance_sampling, kl_k3, gspo, cispo, dro])
@pytest.mark.parametrize("mask", [1.0, 0.0], ids=["live", "masked"])
def test_extreme_log_ratios_stay_finite(loss, mask):
    other = [-1.0, -120.0]
    inputs = {"logprobs": other, "reference_logprobs": other, "advantages": [-1.0, -1.0]}
    assert np.isfinite(loss_and_gradient(lambda batch: mask * loss(batch), [-120.0, -1.0], **inputs)).all()


def test_scaled_grpo_and_rloo_by_hand():
    assert advantages([0, 2, 4], advantage={"name": "grpo", "scale_by_std": True}) == [[-1, 0, 1]]
    assert advantages([1, 0, 0], advantage="rloo") == [pytest.approx([1, -0.5, -0.5])]


def test_raw_and_reinforce_plus_plus_by_hand():
    assert raw([group([0, 1, 0, 2])], gamma=0.5)[0][0].tolist() == [0.75, 1.5, 1, 2]
    # The returns are 4, 4 | 0 | 0, with mean 2 and standard deviation 2 over the whole batch.
    (first,), (second, third) = reinforce_plus_plus([group([0, 4]), group([0], [0])])
    assert (first.tolist(), second.tolist(), third.tolist()) == ([1, 1], [-1], [-1])


def test_gae_by_hand():
    # The errors are 0 + 0.9 * 2 - 1 = 0.8 and 1 - 2 = -1.
    ((estimate,),) = gae([group([0, 1], values=[[1, 2]])], gamma=0.9, lam=0.5)
    assert estimate.tolist() == pytest.approx([0.8 - 0.45, -1])


def test_the_critics_targets_are_taken_before_normalising():
    episodes = [Episode(0, Score(r), signals=StepSignals((0, r), values=(0.5, 0.5))) for r in (0.0, 1.0)]
    config = LoopConfig(advantage={"name": "gae", "lam": 1}, normalize_advantages=True)
    ((lost, won),) = assign_advantages([episodes], config, 0)
    assert (lost.returns, won.returns, lost.advantages, won.advantages) == ((0, 0), (1, 1), (-1, -1), (1, 1))


def test_a_length_penalty_is_paid_for_each_action_and_a_masked_episode_is_no_baseline():
    episodes = [Episode(0, Score(1), signals=StepSignals((0,) * (n - 1) + (1,))) for n in (1, 5)]
    masked = Episode(0, Score(100), masked=True)
    ((short, long, left_out),) = assign_advantages([[*episodes, masked]], LoopConfig(length_penalty=0.25), 0)
    assert (short.advantages, long.advantages, left_out.advantages) == ((0.5,), (-0.5,) * 5, None)


def test_asymmetric_and_dual_clipping_by_hand():
    current = [math.log(ratio) for ratio in (1.25, 1.5, 2, 5)]
    inputs = {"logprobs": [0.0] * 4, "advantages": [1.0, 1.0, -1.0, -1.0]}
    values, gradient = loss_and_gradient(lambda b: ppo(b, clip_high_threshold=1.28, dual_clip=3), current, **inputs)
    assert (values, gradient) == (pytest.approx([-1.25, -1.28, 2, 3]), pytest.approx([-1.25, 0, 2, 0]))


def test_cispo_keeps_the_gradient_of_a_clipped_token():
    values, gradient = loss_and_gradient(cispo, [-1.0, -1.0], logprobs=[-1 - math.log(2), -4.0], advantages=[3.0, 3.0])
    assert (values, gradient) == (pytest.approx([6, 12]), pytest.approx([-6, -12]))


def test_gspo_clips_whole_sequences():
    # The first sequence's ratios are 4 and 1/4, with geometric mean 1. The second's are 1 and 4, with mean 2.
    current = [math.log(ratio) for ratio in (4, 0.25, 1, 4)]
    values, gradient = loss_and_gradient(gspo, current, [0, 0, 1, 1], logprobs=[0.0] * 4, advantages=[2.0] * 4)
    assert (values, gradient) == (pytest.approx([-2, -2, -2.0008, -2.0008]), pytest.approx([-2, -2, 0, 0]))


def test_dro_by_hand():
    assert loss_and_gradient(lambda b: dro(b, beta=0.5), [-1.0], logprobs=[-3.0], advantages=[2.0]) == ([3], [-1])


def test_the_clipped_value_loss_by_hand():
    values = torch.tensor([0.1, 0.9, -1.0], requires_grad=True)
    batch = TokenBatch(values, values, {"values": values, "old_values": torch.zeros(3), "returns": torch.ones(3)})
    loss = clipped_value_loss(batch, 0.2)
    loss.sum().backward()
    assert (loss.tolist(), values.grad.tolist()) == (pytest.approx([0.405, 0.32, 2]), pytest.approx([-0.9, 0, -2]))


def test_one_roles_reward_is_no_baseline_for_another():
    def part(reward, role):
        return Episode(0, Score(reward), signals=StepSignals((reward,)), role=role)

    groups = [[part(0, None), part(1, None)], [part(100, "judge"), part(101, "judge")]]
    first, second = assign_advantages(groups, LoopConfig(advantage="reinforce++"), 0)
    assert first[0].advantages == second[0].advantages < (0,) < first[1].advantages == second[1].advantages
