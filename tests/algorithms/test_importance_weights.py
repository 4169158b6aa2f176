"""Truncated importance sampling, against numbers worked by hand and expectations summed over every token."""

import math
from dataclasses import replace

import pytest
import tiny
import torch
from engines import MockEngine

import sapwood
from sapwood import InputError, LoopConfig, TrainingClient
from sapwood.algorithms.losses import TokenBatch
from sapwood.algorithms.objective import loss_metrics, total_loss
from sapwood.config.saving import saved_form
from sapwood.config.upgrade import values_before_keys
from sapwood.config.warm_start import Phase
from sapwood.core.records import Call, Episode, Sample, Score
from sapwood.text.datums import scoring_datum
from sapwood.text.learner import TextLearner

LOSSES = ("ppo", "gspo", "cispo", "importance_sampling", "dro", "cross_entropy")


def logs(*probabilities):
    return torch.tensor(probabilities, dtype=torch.float64).log()


def test_ppo_clips_against_the_trainer_and_the_weight_is_capped():
    now = logs(0.44, 0.3, 0.1).requires_grad_()
    inputs = {"logprobs": logs(0.5, 0.05, 0.08), "old_logprobs": logs(0.4, 0.2, 0.1)}
    batch = TokenBatch(now, torch.arange(3), inputs | {"advantages": torch.tensor([1.0, 1.0, -2.0])})
    loss = total_loss(LoopConfig(), 0, tis_cap=2)(batch)
    loss.sum().backward()
    # The weights are 0.8, 4 capped to 2, and 1.25. The ratios are 1.1, 1.5 clipped to 1.2, and 1.
    assert loss.tolist() == pytest.approx([-0.88, -2.4, 2.5]) and now.grad.tolist() == pytest.approx([-0.88, 0, 2.5])
    totals = {name: values.sum().item() for name, values in batch.logged.items()}
    assert loss_metrics(totals, 6) == pytest.approx({"clip_fraction": 1 / 6, "tis_weight": 1.35, "tis_capped": 1 / 3})


def test_gspo_takes_its_mean_over_the_trainers_ratios_and_each_token_has_its_own_weight():
    inputs = {"logprobs": logs(0.2, 0.1), "old_logprobs": logs(0.1, 0.15), "advantages": torch.ones(2)}
    batch = TokenBatch(logs(0.4, 0.15), torch.tensor([0, 0]), inputs)
    config = LoopConfig(loss={"name": "gspo", "clip_high_threshold": 3})
    assert total_loss(config, 0, tis_cap=2)(batch).tolist() == pytest.approx([-0.5 * 2, -1.5 * 2])


def test_the_kl_loss_is_weighted_and_the_entropy_and_value_terms_are_not():
    inputs = {"logprobs": logs(0.4), "reference_logprobs": logs(0.4), "advantages": torch.zeros(1)}
    inputs |= {"entropy": torch.tensor([3.0]), "values": torch.ones(1), "returns": torch.tensor([3.0])}
    config = LoopConfig(advantage="gae", value_clip=None, entropy_coef=0.1)
    loss = total_loss(config, 0.2, tis_cap=2)(TokenBatch(logs(0.2), torch.tensor([0]), inputs))
    assert loss.item() == pytest.approx(0.5 * 0.2 * (2 - math.log(2) - 1) - 0.1 * 3 + 0.5 * 2)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("cap", "reach"), [(10, (0.5, 0.3, 0.2)), (2, (0.2, 0.3, 0.2))])
def test_the_expected_gradient_is_the_policy_gradient_but_for_what_the_cap_cuts(name, cap, reach):
    """The engine draws from (0.1, 0.3, 0.6), and the trainer has (0.5, 0.3, 0.2). A token counts min(p, cap q)."""
    logits, engine, rewards = logs(0.5, 0.3, 0.2).requires_grad_(), logs(0.1, 0.3, 0.6), torch.tensor([1.0, -2.0, 0.5])
    inputs = {"logprobs": engine, "advantages": rewards, "weights": rewards}
    loss = total_loss(LoopConfig(loss=name), 0, cap)(TokenBatch(logits.log_softmax(0), torch.arange(3), inputs))
    (engine.exp() * loss).sum().backward()
    gains = [share * reward for share, reward in zip(reach, rewards.tolist(), strict=True)]
    expected = [p * sum(gains) - gain for p, gain in zip((0.5, 0.3, 0.2), gains, strict=True)]
    assert logits.grad.tolist() == pytest.approx(expected)


def groups_sampled_at(client, shift):
    """Each token's recorded log-prob is the trainer's own minus `shift`."""

    def episode(tokens, advantage):
        sample = Sample(tokens, (0.0,) * len(tokens), (None,) * len(tokens), "", "length")
        (own,) = client.forward([scoring_datum(call := Call((), (5, 6, 7), sample, 1.0, 0))]).logprobs
        call = replace(call, sample=replace(sample, logprobs=tuple((own - shift).tolist())))
        return Episode(0, Score(0.0), (call,), advantages=(advantage,) * len(tokens))

    return [(episode((8 + i, 9), 1.0), episode((20, 21 + i, 22), -1.0), episode((30 + i,), 0.0)) for i in range(2)]


@pytest.mark.parametrize(
    ("loop", "extra_passes"),
    [
        ({}, 0),
        ({"num_substeps": 2}, 1),
        ({"num_substeps": 2, "epochs": 2, "loss": "dro"}, 2),
        ({"epochs": 3, "beta_kl": 0.5, "kl_mode": "loss"}, 1),
    ],
    ids=str,
)
def test_an_update_is_the_on_policy_one_times_the_weight(model_of, loop, extra_passes):
    """Plain gradient descent at 1/1.5 of the rate undoes a weight of 1.5, over any number of steps."""

    def update(shift, rate, tis_cap):
        client, passes = TrainingClient(model_of()), []

        def descend(adam):
            for name, gradient in tiny.take_gradients(client).items():
                client.parameters[name].data -= rate * gradient
            client._weights = replace(client._weights, version=client.version + 1)
            return 1.0

        learner = TextLearner(client, lambda _: Phase(LoopConfig(**loop, tis_cap=tis_cap)), 20, 0)
        groups, forward = learner.add_reference_and_values(groups_sampled_at(client, shift), 1), client.forward
        client.optim_step, client.forward = descend, lambda data: passes.append(data) or forward(data)
        return learner.update(groups, 1, rate, loop.get("beta_kl", 0)), dict(client.parameters), len(passes)

    (plain, expected, none), (metrics, weights, passes) = update(0, 0.03, "auto"), update(math.log(3), 0.02, 1.5)
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)
    assert (none, passes, "tis_weight" in plain) == (0, extra_passes, False)
    assert (metrics["tis_weight"], metrics["tis_capped"]) == pytest.approx((1.5, 1))
    assert metrics.get("clip_fraction") == plain.get("clip_fraction")


def test_the_key_is_refused_where_it_would_be_ignored(config_of):
    for keys, message in (
        (["loop.tis_cap=0.5"], "loop.tis_cap should be 1 or more, null, or auto, not 0.5"),
        (["loop.advantage=imitate"], "supervised learning has no sampler"),
        (["loop.iterations=0", "warm_start.steps=2"], "iterations is 0"),
    ):
        with pytest.raises(InputError, match=message):
            config_of("loop.tis_cap=2", *keys)
    with pytest.raises(InputError, match=r"loop\.tis_cap would be ignored"):
        sapwood.load_config({"env": {"name": "gymnasium", "id": "CartPole-v1"}, "loop": {"tis_cap": 2}})


def test_auto_leaves_alone_a_warm_start_and_a_run_from_before_the_key(config_of):
    config = config_of("engine={name: vllm, url: 'http://127.0.0.1:1'}", "warm_start={steps: 1, source: samples}")
    assert [config.phase_at(step).loop.resolved_tis_cap(True) for step in (1, 2)] == [None, 2]
    saved = saved_form(config)
    assert "loop" not in values_before_keys(saved)
    del saved["loop"]["tis_cap"]
    assert values_before_keys(saved)["loop"] == {"tis_cap": None}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_it_is_on_for_an_engine_in_half_precision(config_of, folder_of, caplog, dtype):
    keys = f"model.dtype={dtype}", "loop.loss=gspo", "loop.batch_size=6"
    with MockEngine(folder_of("llama"), dtype=getattr(torch, dtype)) as server:
        lines = sapwood.train(config_of(*keys, f"engine={{name: vllm, url: '{server.url}'}}")).metrics()
    assert [line["clip_fraction"] for line in lines] == [0] * 3 and "clip range" not in caplog.text
    assert all(0 < abs(x["tis_weight"] - 1) < 0.05 if dtype == "bfloat16" else "tis_weight" not in x for x in lines)
