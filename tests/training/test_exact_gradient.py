import re

import numpy as np
import pytest
import tiny
import torch
from engines import MockEngine
from hypothesis import given, strategies as st
from resuming import outcome, stop_after

from sapwood import Datum, InputError, Model, SamplingParams, TrainingClient, register_reward, resume, train
from sapwood.algorithms.advantages import GroupRewards, above_worst
from sapwood.chat.template import ChatTemplate
from sapwood.cli.checkup import _episodes
from sapwood.commands.check import check
from sapwood.runs.diagnosis import History, diagnose
from sapwood.service.job_sizes import check_sizes
from sapwood.text.setup import TextSetup

EXACT = ("loop.exact_gradient=true", "loop.group_size=8")
COSTS = {"a": -5.0, "ab": 0.0, "d": -1.0, "ad": -2.0}
"""The tiny tokenizer has one spelling for each, so their probabilities add up to 1."""


@register_reward("costs")
def costs(completion, row):
    return COSTS[completion] * (1 + len(row["prompt"]) % 2)


def test_the_gradient_is_that_of_the_expected_reward_in_plain_pytorch(config_of, tmp_path, monkeypatch):
    (tmp_path / "rows.csv").write_text("prompt\nOne?\nFour?\n")
    settings = ("env.choices=[a, ab, a, d, ad]", "env.reward=costs", "env.holdout=0", "sampling.temperature=0.7")
    config, seen = config_of(*EXACT, *settings, "loop.iterations=1", "scoring.workers=1"), {}

    def optim_step(client, adam):
        seen.update(gradient=tiny.take_gradients(client), plain=tiny.plain_model(client, tmp_path / "plain"))
        return 1.0

    monkeypatch.setattr(TrainingClient, "optim_step", optim_step)
    (line,) = train(config).metrics()
    tokenizer, expected = tiny.make_tokenizer(), 0
    a, b, d = tokenizer.convert_tokens_to_ids(list("abd"))
    paths = {"a": [a, tiny.EOS], "ab": [a, b], "ad": [a, d], "d": [d]}
    for task in TextSetup(config).builder.tasks:
        prompt = list(ChatTemplate(tokenizer).encode(task.messages))
        for choice, tokens in paths.items():
            places, allowed = range(len(prompt) - 1, len(prompt) + len(tokens) - 1), [[a, d], [b, d, tiny.EOS]]
            datum = Datum(prompt + tokens[:-1], tokens, positions=places, allowed=allowed, temperature=0.7)
            expected += tiny.plain_logprobs(seen["plain"], datum).sum().exp() * costs(choice, task.row) / 2
    (-expected).backward()
    named = seen["plain"].named_parameters()
    plain = {n.removeprefix("base_model.model.").replace(".default", ""): x.grad for n, x in named if x.requires_grad}
    assert max(x.abs().max() for x in plain.values()) > 1e-3
    torch.testing.assert_close(seen["gradient"], plain, atol=1e-5, rtol=1e-3)
    assert (line["episodes"], line["episodes_masked"]) == (2, 2)


def test_it_learns_after_a_warm_start_and_resumes_exactly(config_of, tmp_path):
    settings = (*EXACT, "warm_start.steps=1", "warm_start.learning_rate=1e-6", "loop.learning_rate=0.03")
    settings += ("loop.iterations=8", "eval.temperature=1", "eval.samples=32")
    run = train(config_of(*settings))
    assert run.evaluations()[1]["reward_mean"] < 0.4 < 0.6 < run.evaluations()[-1]["reward_mean"]
    assert outcome(resume(stop_after(config_of(*settings, f"output_dir={tmp_path}/cut"), 4).folder)) == outcome(run)


@pytest.fixture(scope="module")
def model(folder_of):
    return Model(folder_of("llama"), device="cpu")


WORDS = st.lists(st.sampled_from(["c", "a", "t", "yes", "no", " ", "é", "è", "🌳", "</s>"]), min_size=1, max_size=4)


@given(st.lists(WORDS.map("".join), min_size=2, max_size=5, unique=True))
def test_every_choice_is_spelt_as_its_grammar_allows(model, choices):
    for choice in choices:
        tokens, allowed = model.grammars.spell(SamplingParams(choices=choices), choice)
        assert (model.tokenizer.decode(tokens[:-1]), tokens[-1]) == (choice, tiny.EOS)
        assert all(token in ids for token, ids in zip(tokens, allowed, strict=True))


def test_a_choice_takes_the_tokenizers_own_spelling(model):
    tokens, _ = model.grammars.spell(SamplingParams(choices=["cat", "car", "no"]), "cat")
    assert model.tokenizer.convert_ids_to_tokens(tokens) == ["cat", "</s>"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.choices=null", "needs episodes of one reply, which is held to choices"),
        ("loop.group_size=4", "group_size would be ignored"),
        ("loop.loss=cispo", "loss would be ignored"),
        ("loop.beta_kl=0.1", "beta_kl would be ignored"),
        ("teacher.hint=x", "takes no teacher"),
    ],
)
def test_what_needs_samples_is_refused(config_of, override, message):
    with pytest.raises(InputError, match=message):
        train(config_of(*EXACT, override))


def test_a_task_weighs_the_same_however_many_choices_it_has():
    groups = [GroupRewards(x, [np.zeros(1)] * len(x), None, 0 * x) for x in (np.eye(2)[0], np.eye(6)[0])]
    assert [values[0] / 8 for values in above_worst(groups)] == pytest.approx([1 / 2, 1 / 2])


def test_free_replies_are_refused_before_the_warm_start(config_of):
    settings = (*EXACT, "env.choices=null", "warm_start.steps=400")
    with pytest.raises(InputError, match="set it to false"):
        TextSetup(config_of(*settings))
    TextSetup(config_of(*settings, "loop.iterations=0"))


def test_a_warm_start_may_have_a_teacher(config_of):
    settings = (*EXACT, "warm_start={steps: 1, source: teacher}", "teacher.hint=x")
    with pytest.raises(InputError, match=r"teacher\.kl_coef=0"):
        config_of(*settings)
    assert config_of(*settings, "teacher.kl_coef=0").teacher and config_of(*settings, "loop.iterations=0").teacher


def test_the_diagnosis_advises_no_key_that_is_refused(config_of):
    well = {"reward": 0.5, "groups": 8, "updates": 1, "entropy": 1.0, "top_reply": 0.5}
    lines = [well] * 5 + [well | {"updates": 0, "entropy": 0.0, "top_reply": 1.0}] * 5
    found = diagnose(History(config_of(*EXACT, "loop.batch_size=8").model_dump(mode="json"), lines, []))
    assert [x.rule for x in found] == ["one_answer", "no_signal", "entropy_collapse"]
    assert {key for x in found for key in re.findall(r"loop\.(\w+)", x.advice)} == {"learning_rate"}


@pytest.mark.parametrize("choices", ["auto", str([f"c{i}" for i in range(100)])], ids=["auto", "listed"])
def test_the_service_counts_every_choice_as_an_episode(config_of, choices):
    check_sizes(config_of(*EXACT, f"env.choices={choices}"), {})
    with pytest.raises(InputError, match="batch_size times the number of choices"):
        check_sizes(config_of(*EXACT, f"env.choices={choices}", "loop.batch_size=4096"), {})


@pytest.mark.slow
def test_check_shows_each_task_once(config_of):
    assert _episodes(check(config_of(*EXACT), 2)).row_count == 2


@pytest.mark.slow
def test_a_resumed_run_switches_it_on_and_off(config_of):
    run = train(config_of("loop.iterations=1", "loop.group_size=8"))
    resume(run.folder, ["loop.exact_gradient=true", "loop.iterations=2"])
    resume(run.folder, ["loop.exact_gradient=false", "loop.iterations=3"])
    assert [(x["episodes"], x["updates"]) for x in run.metrics()] == [(16, 1), (2, 1), (16, 1)]


@pytest.mark.slow
def test_a_remote_engine_changes_no_gradient(config_of, folder_of, tmp_path):
    near = train(config_of(*EXACT, f"output_dir={tmp_path}/near"))
    with MockEngine(folder_of("llama")) as engine:
        far = train(config_of(*EXACT, f"engine={{name: vllm, url: '{engine.url}'}}"))
    assert [x["grad_norm"] for x in far.metrics()] == pytest.approx([x["grad_norm"] for x in near.metrics()], 1e-3)
