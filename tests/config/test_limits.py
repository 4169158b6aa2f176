"""A config is read as the libraries read it, within limits."""

import json
import re

import pytest
import yaml
from hypothesis import given, settings, strategies as st
from omegaconf import OmegaConf

from sapwood import InputError, load_config
from sapwood.config.interpolation import interpolate
from sapwood.config.syntax import read_config_file, to_yaml


def chain(first, level, count=30):
    return "\n".join([f"k0: &k0 {first}", *(f"k{n + 1}: &k{n + 1} {level.replace('#', str(n))}" for n in range(count))])


HOSTILE = {
    "text": (chain("ab", '"${k#}${k#}${k#}"'), "over the limit of 3,000,000"),
    "one wide text": (chain("a" * 200_000, f'"{"${k#}" * 1000}"', 1), "over the limit of 3,000,000"),
    "lists": (chain("[]", '["${k#}", "${k#}"]'), "over the limit of 3,000,000"),
    "oc.select": (chain("ab", '"${oc.select:k#}${oc.select:k#}"'), "over the limit of 3,000,000"),
    "oc.decode": (chain("ab", '"${oc.decode:${k#}${k#}}"'), "over the limit of 10,000"),
    "oc.create": (chain("[1]", '"${oc.create:[${k#},${k#}]}"'), "over the limit of 3,000,000"),
    "empty texts": (chain("''", '"${k#}${k#}${k#}"', 60), "unknown key k0"),
    "many uses": (f'a: ""\nb: "{"${a}" * 25_000}"', "over the limit of 20,000 uses"),
    "many expressions": ("a: " + "".join(f"${{oc.select:k{n}}}" for n in range(999)), "together over the limit of"),
    "a long chain": ("\n".join(f"k{n}: ${{k{n + 1}}}" for n in range(500)), "can't be filled in: it "),
    "a circle": ("a: {b: '${c}'}\nc: ${a}", "refers to itself"),
    "nested expressions": (f"a: {'${' * 600}a{'}' * 600}", "10,000 characters or 16 ${"),
    "nested lists": (f"a: ${{x:{'[' * 900}}}", "nested too deeply"),
    "growing lists": (chain("''", "\"${oc.decode:'[${k#}]'}\"", 300), "together over the limit of 20,000"),
    "aliases": (chain("[a]", "[*k#, *k#]"), "over the limit of 1,500,000"),
    "merge keys": (chain("{a: 1}", "{<<: [*k#, *k#]}"), "over the limit of 1,500,000"),
    "an alias of itself": ("a: &a [*a]", "nested more than 64"),
    "depth": ("a: " + "[" * 100_000, "nest"),
    "digits": ("seed: " + "7" * 5000, "at most 1,000 digits"),
    "a long key": (f"? {'k' * 5000}\n: [a]", "a key of over 500 characters"),
    "many errors": (f"env: arithmetic\nsampling: {{stop_token_ids: [{'a,' * 500}]}}", "and 480 more errors"),
    "many parts": (f"env: {{name: arithmetic, reward: [{'[a, b],' * 30}]}}", "at most 64 parts"),
    "a long pattern": (f"env: {{name: arithmetic, reward: {{name: regex, pattern: {'a' * 100_001}}}}}", "100,000"),
    "a long path": (f"env: arithmetic\nmodel: {{name: {'m' * 300}}}", "File name too long"),
    "toml keys": ("a" + ".a" * 50_000 + " = 1", "nested more than 64"),
    "toml digits": ("seed = 0x" + "f" * 5000, "over 1,000 digits"),
    "toml size": ("a = [" + "1," * 200_000 + "]", "over the limit of 1,500,000"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_config_that_would_take_too_much_is_refused(tmp_path, name):
    text, message = HOSTILE[name]
    (path := tmp_path / ("a.toml" if "toml" in name else "a.yaml")).write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(path)


def test_files_that_each_extend_the_next_twice_are_refused(tmp_path):
    for n in range(40):
        (tmp_path / f"{n}.yaml").write_text(f"extends: [{n + 1}.yaml, {n + 1}.yaml]" if n < 39 else "")
    with pytest.raises(InputError, match="at most 100 files"):
        load_config(tmp_path / "0.yaml")


PIECES = ["${a}", "${b.c}", "${b.d[1]}", "${b.d.0}", "${.e}", "${..a}", "${b.${b.e}}", "${b.d}", "${oc.env:FILL_ME}"]
PIECES += ["${oc.env:UNSET_ONE,'}'}", "${oc.select:b.z,${a}}", "${oc.select:.e}", "${oc.decode:'[1, {k: 2.5}]'}"]
PIECES += ["${oc.dict.keys:g}", "${oc.create:{k: ${a}}}", "${twice:${b.c}}", "${absent}", "\\", "${", "$", "}", "é "]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join))
def test_interpolation_gives_what_omegaconf_gives(text):
    data = {"a": 3, "b": {"c": "\\${a}", "d": [None, "${a}"], "e": "c", "f": text}, "g": {"h": 1}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FILL_ME", "${a}\\")
        OmegaConf.register_resolver("twice", lambda value: value * 2, replace=True)
        try:
            wanted = OmegaConf.to_container(OmegaConf.create(data), resolve=True)
        except Exception:
            with pytest.raises(InputError):
                interpolate(data)
        else:
            if text == "${b.d}" or "${b.d}" not in text:  # inside text, OmegaConf leaves a list's items unfilled
                assert interpolate(data) == wanted


SCALARS = st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from(["\\ud83d", "😀", "<<", "1e5", "~"])
DATA = st.recursive(
    SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(), x, max_size=3), max_leaves=8
)


@settings(max_examples=60)
@given(DATA, st.sampled_from([to_yaml, json.dumps]))
def test_a_file_gives_back_what_was_written(tmp_path_factory, value, dump):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_text(dump({"a": value}).replace("\x7f", r"\u007f"))
    assert read_config_file(path) == {"a": value}


def test_aliases_merge_keys_and_tags_mean_what_pyyaml_says(tmp_path):
    text = (
        "a: &a {x: 1, y: 2}\nb: &b {y: 3, z: !!str 4}\nc: {w: !!int '0x10', <<: [*a, *b], x: *b, '<<': }\nd: |\n  e\n"
    )
    (tmp_path / "a.yaml").write_text(text)
    assert read_config_file(tmp_path / "a.yaml") == yaml.safe_load(text)


@pytest.mark.parametrize("text", ["a: {b:[1, {c:{d: 2}}], e:}", "a: 'b:[1]'\nc: d:[2]", "a: [http://b:80, {c:,}]"])
def test_a_colon_before_a_bracket_means_what_pyyaml_says(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    assert read_config_file(tmp_path / "a.yaml") == yaml.safe_load(text)


def test_a_resolver_of_the_users_can_read_the_rest_of_the_config():
    OmegaConf.register_resolver("total", lambda key, _parent_, _root_: _parent_[key] + _root_.b, replace=True)
    assert interpolate({"a": {"x": 2, "sum": "${total:x}"}, "b": 5})["a"]["sum"] == 7
