from dataclasses import replace

import pytest
import tiny
import torch

from sapwood import LoopConfig, TrainingClient, register_policy_loss
from sapwood.config.warm_start import Phase
from sapwood.core.records import Call, Episode, Sample, Score
from sapwood.core.token_set import TokenSet
from sapwood.text.learner import TextLearner


@register_policy_loss("the_advantage")
def the_advantage(batch):
    return batch.advantages + 0 * batch.logprobs


def episode(tokens, advantage, allowed=None):
    sample = Sample(tuple(tokens), (-5.0,) * len(tokens), allowed or (None,) * len(tokens), "", "length")
    score = Score(None if advantage is None else 0.0)
    call = Call((), (5, 6, 7), sample, 1.0, 0)
    return Episode(0, score, (call,), advantages=None if advantage is None else (advantage,) * len(call.free))


GROUPS = [(episode([8], 1.0), episode(range(10, 19), -0.5)), (episode([9, 9], 0.0), episode([3, 4], 0.0))]


@pytest.fixture
def update(model_of):
    """One update's metrics, and the gradient at each optimizer step, which is not taken."""

    def update(groups, model=None, version=0, **loop):
        client, gradients = tiny.perturb(TrainingClient(model or model_of())), []
        client._weights = replace(client._weights, version=version)
        client.optim_step = lambda adam: gradients.append(tiny.take_gradients(client)) or 0.0
        learner = TextLearner(client, lambda _: Phase(LoopConfig(**loop)), 20, 0)
        return learner.update(learner.add_reference_and_values(groups, 1), 1, 1e-3, loop.get("beta_kl", 0)), gradients

    return update


@pytest.mark.parametrize(("aggregation", "loss"), [("token_mean", 1), ("sequence_mean", 5), ("constant_length", 0.25)])
def test_aggregation_by_hand(update, aggregation, loss):
    groups = [(episode([8], 10.0), episode(range(10, 19), 0.0))]
    assert update(groups, loss="the_advantage", aggregation=aggregation)[0]["loss"] == pytest.approx(loss)


@pytest.mark.parametrize("loop", [{}, {"loss": "gspo", "aggregation": "sequence_mean", "entropy_coef": 0.1}], ids=str)
@pytest.mark.parametrize("settings", [{"token_budget": 1}, {"token_budget": 6}, {"share_prefixes": False}], ids=str)
def test_the_gradient_does_not_depend_on_how_the_batch_is_split(update, model_of, settings, loop):
    split, whole = (update(GROUPS, model, **loop)[1] for model in (model_of(**settings), model_of()))
    torch.testing.assert_close(split, whole, atol=1e-5, rtol=0)


def test_the_entropy_bonus_is_that_of_the_allowed_distribution(update, model_of, tmp_path):
    plain = tiny.plain_model(tiny.perturb(TrainingClient(model_of())), tmp_path)
    logits = plain(torch.tensor([[5, 6, 7, 8]])).logits[0]
    entropies = [torch.distributions.Categorical(logits=row).entropy() for row in (logits[2], logits[3, [9, 20, 30]])]
    (-0.5 * sum(entropies) / 2).backward()
    metrics, (gradients,) = update([(episode([8, 9], 0.0, (None, TokenSet.of([9, 20, 30]))),)], entropy_coef=0.5)
    assert metrics["loss"] == pytest.approx(-0.25 * sum(entropies).item(), abs=1e-5)
    expected = [x.grad for x in plain.parameters() if x.requires_grad]
    torch.testing.assert_close(list(gradients.values()), expected, atol=1e-5, rtol=0)


def test_a_masked_sample_changes_nothing_and_a_masked_batch_is_skipped(update):
    masked = episode([20, 21, 22], None)
    torch.testing.assert_close(update([(*GROUPS[0], masked), GROUPS[1]])[1], update(GROUPS)[1], atol=0, rtol=0)
    metrics, gradients = update([(masked, masked)])
    assert (metrics["updates"], gradients) == (0, [])


def test_forced_tokens_carry_no_loss_and_no_weight_in_the_mean(update):
    forced = episode([8, 30, 31], 1.0, (None, TokenSet.of([30]), TokenSet.of([31])))
    torch.testing.assert_close(update([(forced, GROUPS[0][1]), GROUPS[1]])[1], update(GROUPS)[1], atol=0, rtol=0)


@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_the_gradient_is_that_of_ppo_and_k3_written_out(update, model_of, tmp_path, beta):
    plain = tiny.plain_model(tiny.perturb(TrainingClient(model_of())), tmp_path)
    losses = []
    for played in (played for group in GROUPS for played in group):
        datum = tiny.sample_datum(played.calls[0].prompt, played.calls[0].sample)
        with plain.disable_adapter(), torch.no_grad():
            reference = tiny.plain_logprobs(plain, datum)
        logprobs = tiny.plain_logprobs(plain, datum)
        ratio, gap = (logprobs + 5).exp(), reference - logprobs
        policy = -torch.min(ratio * played.advantages[0], ratio.clamp(0.8, 1.2) * played.advantages[0])
        losses.append(policy + beta * (gap.exp() - gap - 1))
    loss = torch.cat(losses).mean()
    loss.backward()

    metrics, (gradients,) = update(GROUPS, version=1, beta_kl=beta, kl_mode="loss")
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    expected = [x.grad for x in plain.parameters() if x.requires_grad]
    torch.testing.assert_close(list(gradients.values()), expected, atol=1e-5, rtol=0)


def test_an_episodes_kl_is_sampled_minus_reference_summed(model_of):
    client = tiny.perturb(TrainingClient(model_of()))
    client._weights = replace(client._weights, version=1)
    played = episode([10, 11, 12], 0.0)
    reference = TrainingClient(model_of()).forward([tiny.sample_datum((5, 6, 7), played.calls[0].sample)]).logprobs[0]
    ((compared,),) = TextLearner(client, lambda _: Phase(LoopConfig(beta_kl=1)), 20, 0).add_reference_and_values(
        [(played,)], 1
    )
    assert compared.kl == pytest.approx(-15 - reference.sum().item(), abs=1e-5)


def test_substeps_split_the_batch_and_epochs_repeat_it(update):
    groups = [(episode([token], 1.0), episode([token + 1], -1.0)) for token in (10, 20, 30, 40)]
    metrics, parts = update(groups, num_substeps=2, epochs=3)
    _, (whole,) = update(groups)
    assert metrics["updates"] == len(parts) == 6
    for first, second in zip(parts[::2], parts[1::2], strict=True):
        torch.testing.assert_close({name: (first[name] + second[name]) / 2 for name in whole}, whole, atol=1e-5, rtol=0)
