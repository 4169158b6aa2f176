"""Overrides mean what the same keys in a file mean, in whatever order and form they are typed."""

import json
import re
from collections.abc import Sequence

import pytest
from hypothesis import given, settings, strategies as st

from sapwood import InputError, load_config, register_env
from sapwood.commands.sweep import _split_values
from sapwood.config.choice import RewardChoice
from sapwood.config.loading import compose, load_continued_config
from sapwood.config.saving import config_to_yaml
from sapwood.config.schema import Config
from sapwood.config.syntax import to_yaml


@register_env("with_referees")
def with_referees(*, referee: RewardChoice | None = None, panel: Sequence[RewardChoice] = (), note: str = ""): ...


class Named(dict):
    """A section that has a short form: its name or its placement alone."""


TEXTS = st.sampled_from(
    [
        "{q}",
        "Q: {a} # {b}",
        "a=b",
        "- x",
        "[Q] {a}",
        "[a] # b",
        '"a" # b',
        "it's",
        "007",
        "yes",
        " a ",
        "a\nb",
        "é😀",
        "main",
        "*a",
        "&a b",
        "!a",
        "<<",
        "{x:.2f}",
        "a,b",
        "\\n",
    ]
)


def named(name, required=None, **options):
    return st.fixed_dictionaries({"name": st.just(name), **(required or {})}, optional=options).map(Named)


def section(**keys):
    return st.fixed_dictionaries({}, optional=keys).filter(bool)


def rewards(**extra):
    regex = named("regex", {"pattern": st.sampled_from(["a+", "[a-z]{2} # x"])}, whole=st.booleans(), **extra)
    return regex | named("number_match", format_reward=st.just(0.25), **extra)


PARTS = st.tuples(rewards(weight=st.just(2.5)), named("token_f1", weight=st.just(3), label=TEXTS)).map(list)
REWARDS = rewards() | named("weighted", {"parts": PARTS})
LOSSES = named("ppo", dual_clip=st.just(3)) | named("dro", beta=st.just(0.5)) | named("importance_sampling")
PLACED = st.fixed_dictionaries({"placement": st.just("0-1")}, optional={"resource": st.just("cpu")}).map(Named)
TEXT_RUNS = st.fixed_dictionaries(
    {
        "env": named("dataset", {"path": st.just("/d/rows.csv")}, system=TEXTS, reward=REWARDS)
        | named("arithmetic", count=st.just(9), reward=REWARDS)
        | named("with_referees", referee=REWARDS, panel=st.lists(rewards(), min_size=1, max_size=2), note=TEXTS)
    },
    optional={
        "loop": section(loss=LOSSES, advantage=named("raw", gamma=st.just(0.5)), learning_rate=st.just(1e-5)),
        "sampling": section(stop=st.lists(TEXTS, min_size=1, max_size=2), top_k=st.just(5)),
        "chat": section(template_options=section(effort=TEXTS, nested=section(a=st.none(), b=st.integers(0, 3)))),
        "cluster": section(component_placement=section(actor=PLACED), max_restarts=st.just(1)),
    },
)
POLICIES = named("flow", chunk=st.just(8), steps=st.just(2)) | named("cnn", hidden=st.just([8, 4]), chunk=st.just(2))
CONTROL_RUNS = st.fixed_dictionaries(
    {"env": named("gymnasium", {"id": st.just("Pendulum-v1")}, workers=st.just(2)), "policy": POLICIES},
    optional={"control": section(world_model=section(members=st.just(2), hidden=st.just([4])))},
)
REPLACED = {
    "env": {"name": "math_tasks", "tasks": [{"prompt": "1", "answer": 1}], "reward": "exact_match"},
    "policy": {"name": "mlp", "learn_std": False},
    "loss": {"name": "cispo", "clip_low_threshold": 0.5},
}
"""What the base file may have in place of a choice. None of it may survive."""


def split(draw, value, path):
    """Divides a value between the base file and overrides. Gives the file's part (or `...`) and (key, value) pairs."""
    form = draw(st.sampled_from(["parts", "parts", "parts", "override", "file"] if path else ["parts"]))
    if form != "parts" or not isinstance(value, dict | list):
        return (value, []) if form == "file" else (..., [(path, value)])
    if isinstance(value, list):
        parts = [split(draw, item, f"{path}.{index}") for index, item in enumerate(value)]
        items, pairs = ["token_f1" if own is ... else own for own, _ in parts], [x for _, xs in parts for x in xs]
        return (items, pairs) if draw(st.booleans()) else (..., [(path, items), *pairs])
    parts = {key: split(draw, item, f"{path}.{key}".lstrip(".")) for key, item in value.items()}
    own = {key: part for key, (part, _) in parts.items() if part is not ...}
    pairs = [pair for _, more in parts.values() for pair in more]
    if isinstance(value, Named) and draw(st.booleans()):
        first = "name" if "name" in value else "placement"
        pairs = [(path, item) if key == f"{path}.{first}" else (key, item) for key, item in pairs]
        own = value[first] if list(own) == [first] else own
    return own or REPLACED.get(path.rpartition(".")[2], ...), pairs


def typed(draw, key, value):
    forms = [{key: value}, f"{key}={json.dumps(value)}"]
    if "." in key and not key.rpartition(".")[2].isdecimal():
        parent, _, last = key.rpartition(".")
        forms.append(f"{parent}={json.dumps({last: value})}")
    return draw(st.sampled_from([f"{key}={value}"] * 3 + forms if isinstance(value, str) else forms))


def as_plain(value):
    return json.loads(json.dumps(value))


@settings(max_examples=150)
@given(TEXT_RUNS | CONTROL_RUNS, st.data())
def test_overrides_in_any_order_and_form_give_what_a_file_gives(tmp_path_factory, wanted, data):
    folder = tmp_path_factory.mktemp("overrides")
    wanted = wanted | {"output_dir": str(folder / "main")}
    base, pairs = split(data.draw, wanted, "")
    base = {} if base is ... else base
    overrides = [typed(data.draw, key, as_plain(value)) for key, value in pairs]
    sections = [key for key, value in base.items() if isinstance(value, dict) and key not in dict(pairs)]
    for key in [key for key in sections if data.draw(st.booleans())]:
        (folder / key).mkdir()
        (folder / key / "group.yaml").write_text(to_yaml(as_plain(base[key])))
        base[key] = {"replaced": "whole"}
        overrides.append(f"{key}=group")
    for name, content in (("main.yaml", base), ("wanted.yaml", wanted)):
        (folder / name).write_text(to_yaml(as_plain(content)))
    overrides = data.draw(st.permutations(overrides))
    assert Config.parse(*compose(folder / "main.yaml", overrides)) == load_config(folder / "wanted.yaml")


def test_of_two_overrides_of_one_key_the_later_wins():
    def loop(*overrides):
        return load_config({"env": "arithmetic"}, overrides).loop

    assert loop("loop.epochs=3", "loop={epochs: 4}").epochs == loop("loop={epochs: 3}", "loop.epochs=4").epochs == 4
    assert loop("loop.loss={name: dro, beta: 1}", "loop.loss=importance_sampling").loss.options == {}
    assert loop({"loop.loss": "dro", "loop.loss.beta": 1}, "loop.loss=importance_sampling").loss.options == {}
    assert load_config({"env": "arithmetic"}, ["cluster.fsdp=true", "cluster=null"]).cluster is None


def test_the_parts_of_a_list_of_rewards_are_set_by_either_path():
    base = {"env": {"name": "arithmetic", "reward": [{"name": "number_match", "weight": 2}, "token_f1"]}}
    config = load_config(base, ["env.reward.0=exact_match", "env.reward.parts.1.weight=3"])
    parts = config.env.options["reward"].options["parts"]
    assert [(part.name, part.weight) for part in parts] == [("exact_match", 2), ("token_f1", 3)]


def test_an_environment_in_a_file_declares_its_own_choices(tmp_path):
    (tmp_path / "duel.py").write_text(
        "from sapwood.config.choice import RewardChoice\ndef duel(*, second: RewardChoice, label: str): ..."
    )
    (tmp_path / "a.yaml").write_text("env: {name: 'duel.py:duel', second: number_match, label: a}")
    second = load_config(tmp_path / "a.yaml", ["env.second.format_reward=0.5"]).env.options["second"]
    assert (second.name, second.options) == ("number_match", {"format_reward": 0.5})


def test_a_resumed_run_keeps_its_options_unless_another_entry_is_named(tmp_path):
    config = load_config({"env": "arithmetic", "loop": {"loss": {"dual_clip": 3}}})
    (saved := tmp_path / "config.yaml").write_text(config_to_yaml(config))
    assert load_continued_config(saved, ["loop.loss=ppo"], saved) == config
    assert load_continued_config(saved, ["loop.loss.beta=1", "loop.loss=dro"], saved).loop.loss.options == {"beta": 1}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampling.stop.2=c", "sampling.stop has 2 items, which are numbered from 0, so it has no item 2"),
        ("chat.template_options.b.c=1", "chat.template_options.b is a ${...}, so a part of it can't be set"),
    ],
)
def test_an_override_that_would_lose_what_is_there_is_refused(override, message):
    chat = {"template_options": {"a": {"d": 1}, "b": "${.a}"}}
    with pytest.raises(InputError, match=re.escape(f"command line: {message}")):
        load_config({"env": "arithmetic", "sampling": {"stop": ["a", "b"]}, "chat": chat}, [override])


def test_a_sweep_splits_its_values_at_commas_outside_quotes_and_brackets():
    assert _split_values("it's a,it's b,'c,d',[e,'f]']") == ["it's a", "it's b", "'c,d'", "[e,'f]']"]
