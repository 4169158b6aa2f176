"""A secret is masked wherever it came from, and however it is spelt."""

import json
from urllib.parse import quote, quote_plus

import pytest

from sapwood import InputError, load_config, register_env
from sapwood.config.choice import RewardChoice
from sapwood.config.saving import saved_form
from sapwood.net.keys import load_env_file
from sapwood.system import secrets
from sapwood.system.secrets import hide_secrets, json_without_secrets, remember_secrets


@register_env("calls_out")
def calls_out(*, url: str = "", options: dict | None = None, password: str = "", answer_key: str = ""): ...


@pytest.fixture(autouse=True)
def forget_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_remembered", ())


@pytest.mark.parametrize(
    ("override", "secret"),
    [
        ("env.password=hunter2", "hunter2"),
        ("env.url=postgres://me:p%40ss-word@db/x", "p@ss-word"),
        ("env.url=https://me:sesame-12@host/", "bWU6c2VzYW1lLTEy"),
        ("env.url=https://host/?a=1&X-Amz-Signature=0f9e8d7c6b", "0f9e8d7c6b"),
        ("env.options={headers: {Authorization: Bearer tok.en.value}}", "tok.en.value"),
        ("env.options.headers.Vendor-Key=vendor-only", "vendor-only"),
        ("env.options.apiKeys=[first-of-two, second-of-two]", "second-of-two"),
        ("env.options.api_key=123456789012", "123456789012"),
        ("engine={name: vllm, url: 'http://localhost:1', api_key: of-the-engine}", "of-the-engine"),
    ],
)
def test_a_loaded_config_makes_its_secrets_known(override, secret):
    assert hide_secrets(secret) == secret
    load_config({"env": "calls_out"}, [override])
    assert hide_secrets(f"401 for {secret}.") == "401 for [hidden]."


def test_so_do_a_reward_that_is_made_in_code_and_a_dot_env_file(tmp_path, monkeypatch):
    RewardChoice(name="judge", url="http://localhost:1", model="m", rubric="r", api_key="made-in-code")
    (tmp_path / ".env").write_text("A_DATABASE=mysql://me:from-dot-env@db\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("A_DATABASE", "")
    load_env_file()
    assert hide_secrets("made-in-code from-dot-env") == "[hidden] [hidden]"


@pytest.mark.parametrize("spell", [str, repr, json.dumps, quote, quote_plus, lambda text: json.dumps(repr(text))])
def test_a_secret_is_masked_in_every_spelling(spell, monkeypatch):
    typed, variable = "t/y'p\"e\\d é+1", 'in "the" environment\\'
    load_config({"env": {"name": "calls_out", "password": typed}})
    monkeypatch.setenv("SOME_TOKEN", variable)
    assert hide_secrets(spell(typed)).strip("'\"") == "[hidden]"
    assert hide_secrets(spell(variable)).strip("'\"") == "${oc.env:SOME_TOKEN}"


@pytest.mark.parametrize("override", ["env.password=none", "env.password=anything", "env.answer_key=solution_1"])
def test_an_ordinary_word_is_left_alone(override):
    load_config({"env": "calls_out"}, [override])
    assert hide_secrets(override) == override


@pytest.mark.parametrize(
    ("name", "value"), [("SORT_KEY", "question"), ("EOS_TOKEN", "<|im_end|>"), ("SSH_KEY", "~/.ssh/id_ed25519")]
)
def test_so_is_a_variable_that_is_only_named_like_a_secret(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    monkeypatch.setenv("DB_PASSWORD", "swordfish")
    assert hide_secrets(f"{value} swordfish") == value + " ${oc.env:DB_PASSWORD}"


def test_masked_json_keeps_its_numbers_escapes_and_names():
    remember_secrets(["12345678", "messages", "nabc1234", "ends-with\\"])
    record = {"messages": ["a\nabc1234", "ends-with\\", "key 12345678"], "tokens": [12345678, 0.12345678]}
    assert json.loads(json_without_secrets(record)) == record | {"messages": ["a\nabc1234", "[hidden]", "key [hidden]"]}


def test_what_is_saved_does_not_depend_on_the_secrets_that_are_known():
    config = load_config({"env": {"name": "calls_out", "password": "also-a-column", "answer_key": "also-a-column"}})
    assert [saved_form(config)["env"][key] for key in ("password", "answer_key")] == ["???", "also-a-column"]


@pytest.mark.parametrize(
    "override",
    [
        "env.password=[k3y]",
        "env.password=${k3y",
        "env.password:k3y",
        "env.url={token: k3y}",
        "env.url=[https://me:k3y@host]",
        "loop=[{api_key: k3y}]",
        "seed=https://host/?key=k3y-k3y-k3y",
    ],
)
def test_an_error_in_a_config_quotes_no_secret(override):
    with pytest.raises(InputError) as refusal:
        load_config({"env": "calls_out"}, [override])
    assert "k3y" not in str(refusal.value)
