"""A user's entry that declares a trait is treated as a built-in one with that trait is."""

import functools
import os
from pathlib import Path

import pytest

import sapwood
from sapwood import InputError, Traits
from sapwood.algorithms.objective import needs_every_action
from sapwood.core.traits import traits_of

SOURCE = """
import os

from sapwood import Traits, get_env_cls

@Traits(compares_group=True)
def comparing(groups): ...

@Traits(imitates=True)
def imitating(groups): ...

@Traits(needs_extra=("a_module_that_is_missing", "rewards"))
def needy(groups): ...

@Traits(needs_values=True)
def with_critic(groups): ...

@Traits(on_policy_only=True, per_sequence=True, skips_without_advantage="action")
def fussy(batch): ...

def plain_loss(batch): ...

@Traits(answer="number")
def numeric(completion, row): ...

@Traits(is_inline=True)
def inline_pid(completion, row):
    return os.getpid()

def pid(completion, row):
    return os.getpid()

@Traits(scores_itself=True)
class Scoring(get_env_cls("arithmetic")): ...

@Traits(fixed_entropy=True)
def fixed(spaces): ...
"""
CARTPOLE = "env={name: gymnasium, id: CartPole-v1}"


@pytest.fixture(autouse=True)
def own_entries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(SOURCE)


def load(*overrides):
    return sapwood.load_config({"env": "arithmetic"}, overrides)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["loop.advantage=own.py:comparing", "loop.group_size=1"], "group_size must be at least 2"),
        (["loop.advantage=own.py:imitating", "loop.length_penalty=0.1"], "doesn't use the reward"),
        (["loop.advantage=own.py:needy"], r"sapwood\[rewards\]"),
        (["loop.loss=own.py:fussy", "loop.max_staleness=1", "cluster={}"], "needs a loss with importance weights"),
        (["loop.loss=own.py:fussy", CARTPOLE], "needs each episode in one substep"),
        (["env=own.py:Scoring", "scoring.workers=7"], "scoring"),
        (["policy=own.py:fixed", "loop.entropy_coef=0.1", CARTPOLE], "entropy_coef would be ignored"),
    ],
)
def test_a_config_that_contradicts_a_trait_is_refused(overrides, words):
    with pytest.raises(InputError, match=words):
        load(*overrides)


def test_a_trait_brings_a_critic_or_skips_actions():
    assert load("loop.advantage=own.py:with_critic").loop.has_critic
    needs = [needs_every_action(load(f"loop.loss=own.py:{name}").loop, False, True) for name in ("fussy", "plain_loss")]
    assert needs == [False, True]


def test_rows_are_checked_for_the_answer_that_a_reward_needs(config_of):
    with pytest.raises(InputError, match="the answer 'no' is not a number"):
        sapwood.train(config_of("env.reward=own.py:numeric"))


@pytest.mark.parametrize(("name", "is_here"), [("inline_pid", True), ("pid", False)])
def test_only_an_inline_reward_runs_in_the_trainers_process(config_of, name, is_here):
    run = sapwood.train(config_of(f"env.reward=own.py:{name}", "loop.iterations=1", "eval.every_steps=0"))
    assert (run.metrics()[0]["reward"] == os.getpid()) == is_here


def test_a_wrapper_or_subclass_inherits_attributes_and_not_declared_traits():
    @Traits(is_inline=True)
    def quick(completion, row): ...

    @Traits(scores_itself=True)
    class Parent:
        runs_code = True

    class Child(Parent): ...

    assert traits_of(functools.wraps(quick)(lambda completion, row: 0)) == Traits()
    assert (traits_of(Parent), traits_of(Child)) == (Traits(scores_itself=True, runs_code=True), Traits(runs_code=True))


def test_the_page_lists_every_trait_and_its_example_is_refused_a_group_of_one():
    page = (Path(__file__).parents[2] / "docs/reference/traits.md").read_text()
    assert [name for name in vars(Traits()) if f"| `{name}=" not in page] == []
    Path("example.py").write_text(page.partition("```python")[2].partition("```")[0])
    with pytest.raises(InputError, match="group_size must be at least 2"):
        load("loop.advantage=example.py:above_median", "loop.group_size=1")
