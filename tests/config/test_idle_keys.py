"""A key that has no effect gets a warning."""

import logging

import pytest

from sapwood import load_config
from sapwood.commands.starters import templates
from sapwood.config.idle_keys import warn_of_idle_keys
from sapwood.config.schema import Config
from sapwood.control.envs.spaces import Spaces
from sapwood.control.notices import say_once
from sapwood.control.policies import builtin
from sapwood.sdk.clients import RLJob
from sapwood.text import factories

SUPERVISED = "env={name: supervised, path: a.jsonl}"


@pytest.mark.parametrize(
    ("key", "value", "idle_with", "used_with"),
    [
        ("loop.kl_mode", "loss", "seed=0", "loop.beta_kl=0.1"),
        ("loop.lr_schedule", "cosine", "loop.warmup_steps=30", "loop.warmup_steps=29"),
        ("loop.mask_cut_off", "true", SUPERVISED, "seed=0"),
        ("sampling.max_new_tokens", "9", SUPERVISED, "seed=0"),
        ("eval.max_tasks", "9", "eval.every_steps=0", "seed=0"),
        ("model.cuda_graphs", "true", "model.device=cpu", "model.device=cuda"),
        ("model.kv_cache_gb", "1", "engine={name: vllm, url: 'http://localhost:1'}", "seed=0"),
        ("model.activation_cache_gb", "1", "engine={name: vllm, url: 'http://localhost:1'}", "seed=0"),
        ("model.activation_cache_gb", "1", "cluster={}", "seed=0"),
        ("scoring.workers", "2", "env.reward=[exact_match, token_f1]", "env.reward=[{name: regex, pattern: a}]"),
        ("cluster.node_groups.big", "{a: b}", "seed=0", "cluster.component_placement.actor.node_group=big"),
    ],
)
def test_a_key_is_warned_of_only_where_it_is_idle(caplog, key, value, idle_with, used_with):
    warn_of_idle_keys(load_config({"env": "arithmetic"}, [f"{key}={value}", used_with]))
    warn_of_idle_keys(load_config({"env": "arithmetic"}, [idle_with]))
    assert not caplog.messages
    warn_of_idle_keys(load_config({"env": "arithmetic"}, [f"{key}={value}", idle_with]))
    assert [message.partition(",")[0] for message in caplog.messages] == [f"{key} has no effect"]


def test_the_defaults_of_a_simulator_and_the_first_run_get_no_warning(caplog):
    warn_of_idle_keys(Config.parse({"env": {"name": "gymnasium", "id": "CartPole-v1"}, "eval": {"every_steps": 0}}))
    warn_of_idle_keys(load_config(templates()["first_run"]))
    assert not caplog.messages


@pytest.mark.parametrize("key", ["lora_experts", "lora_routers"])
def test_a_mixtures_key_is_warned_of_for_a_dense_model(config_of, caplog, key):
    config = config_of(f"model.{key}=true")
    factories.new_learner(factories.load_model(config.model), config)
    assert f"model.{key} has no effect" in caplog.text


def test_a_key_of_synth_that_a_native_one_hides_is_warned_of(caplog):
    config = {"algorithm": {}, "loop": {"learning_rate": 0.1}}
    load_config(config | {"hyperparameters": {"learning_rate": 0.2}}, ["loop.learning_rate=0.3"])
    assert "no effect" not in caplog.text
    load_config(config, ["hyperparameters.learning_rate=0.2"])
    assert "hyperparameters.learning_rate has no effect, because config sets loop.learning_rate" in caplog.text


def test_a_key_for_a_service_that_is_embedded_is_warned_of(caplog):
    RLJob.from_job_id("a-job")
    assert not caplog.messages
    RLJob.from_job_id("a-job", api_key="for-no-one")
    assert "api_key has no effect" in caplog.text


@pytest.mark.parametrize("policy", [builtin.cnn, builtin.flow])
def test_normalize_is_warned_of_once_where_there_are_only_images(caplog, policy):
    say_once.cache_clear()
    policy(Spaces({"image": (8, 8, 3), "state": (2,)}, (-1.0,), (1.0,)), normalize=False)
    assert not caplog.records
    for _ in range(2):
        policy(Spaces({"image": (8, 8, 3)}, (-1.0,), (1.0,)), normalize=False)
    assert [(record.levelno, record.message[:16]) for record in caplog.records] == [
        (logging.WARNING, "policy.normalize")
    ]
