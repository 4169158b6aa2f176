"""Configs through `load_config`: YAML and TOML files, config groups, overrides and Synth's tables.

An input is `{"files": {name: text}, "overrides": [text]}`, and its first file is the config. A text may be a list of
`[piece, repeats]`, which keeps a large one short. Each runs in a folder of its own, and may import no user code.
"""

import contextlib
import json
import logging
import tempfile
import warnings
from pathlib import Path

from hypothesis import strategies as st
from omegaconf.resolvers import oc

from sapwood import InputError, load_config
from sapwood.config import choice
from sapwood.config.saving import config_to_yaml
from sapwood.config.schema import Config
from sapwood.config.synth import SynthTables
from sapwood.core import registry

REFUSALS = (InputError,)
ROOT = Path(__file__).parents[2]
REAL = {
    str(path.relative_to(ROOT)): path.read_text()
    for folder in ("configs", "examples")
    for path in sorted((ROOT / folder).rglob("*"))
    if path.suffix in (".yaml", ".toml")
}
ENTRIES = sorted({name for own in registry.REGISTRIES.values() for name in own.builtins})
OPTIONS = "name path url api_key reward parts tasks prompt answer choices id hidden chunk weight schema pattern kwargs"
PATHS = [*Config.key_paths(), *SynthTables.key_paths(), "extends", "env.reward", "env.reward.parts.0", "env.tasks.0"]
WORDS = sorted({*OPTIONS.split(), *(path.rpartition(".")[2] for path in PATHS), "a", "b", "0", "1", "<<", ""})
MARKS = [
    *"[]{}:,'\"\\#&*!|>?%@`=.-~$\n\t\0\x1b\x85\xa0\ufeff\ufdd0",
    *["${", "\\${", "???", "<<: ", "&a ", "*a", "!!int ", "!!set ", "!!binary ", "!!timestamp ", "!!float ", "!!bool "],
    *["---\n", "- ", "? ", "\\ud83d", "\\ude00", "\\U7fffffff", "[[", '"""', "0x", "1e999", "inf", "nan", "~nobody/"],
]
RESOLVERS = ["oc.env", "oc.select", "oc.decode", "oc.create", "oc.dict.keys", "oc.dict.values", "oc.deprecated", "x"]

marks, words = st.sampled_from(MARKS), st.sampled_from(WORDS)
paths = st.sampled_from(PATHS) | st.builds("{}.{}".format, st.sampled_from(PATHS), words)
counts = st.sampled_from([1, 2, 10, 63, 65, 600, 5000, 20_000, 90_000, 180_000, 1_400_000, 7_900_000])
expressions = st.recursive(
    paths | words,
    lambda inner: st.one_of(
        st.builds("${{{}{}}}".format, st.sampled_from(["", ".", ".."]), inner),
        st.builds("${{{}:{}}}".format, st.sampled_from(RESOLVERS), inner),
        st.builds(str.format, st.sampled_from(["{}{}", "{},{}", "[{},{}]", "'{}{}'", "{{{}:{}}}"]), inner, inner),
    ),
    max_leaves=6,
)
texts = st.one_of(st.sampled_from(ENTRIES), expressions, st.lists(marks | words, max_size=4).map("".join))
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(-2, 300), st.sampled_from([10**30, 10**400, 1e308, 0.5]), texts, texts
)
values = st.recursive(scalars, lambda x: st.lists(x, max_size=3) | st.dictionaries(words, x, max_size=3), max_leaves=6)
overrides = st.lists(st.builds("{}={}".format, paths, texts | values.map(json.dumps) | st.just("group")), max_size=4)
VALID = [
    {"env": "arithmetic"},
    {"env": {"name": "dataset", "path": "a.csv", "reward": ["exact_match", {"name": "regex", "pattern": "a"}]}},
    {"env": {"name": "math_tasks", "tasks": [{"prompt": "1 + 1", "answer": 2}]}, "cluster": {"address": "local"}},
    {"env": {"name": "gymnasium", "id": "CartPole-v1"}, "policy": "mlp"},
    {"env": {"name": "task_app"}, "engine": {"name": "vllm", "url": "http://localhost:1"}},
    {"algorithm": {"variety": "ppo"}, "hyperparameters": {"n_rollouts": 10}},
]


@st.composite
def structured(draw):
    """A valid config with a few keys set to anything."""
    config = json.loads(json.dumps(draw(st.sampled_from(VALID))))
    for path, value in draw(st.lists(st.tuples(paths, values), max_size=3)):
        *parents, key = path.split(".")
        section = config
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[key] = value
    return {"main.yaml": json.dumps(config)} | (
        {"env/group.yaml": json.dumps(draw(values))} if draw(st.booleans()) else {}
    )


@st.composite
def mutated(draw):
    name = draw(st.sampled_from(sorted(REAL)))
    text = REAL[name]
    for _ in range(draw(st.integers(0, 4))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(marks | texts) + text[start + draw(st.integers(0, 12)) :]
    siblings = {Path(other).name: own for other, own in REAL.items() if Path(other).parent == Path(name).parent}
    return {f"main{Path(name).suffix}": text} | siblings


@st.composite
def repeated(draw):
    """One piece very many times, in a place where it may be valid."""
    name, start = draw(
        st.sampled_from(
            [("main.yaml", f"env: arithmetic\n{x}") for x in ("", "seed: ", "sampling: {stop: [", 'a: "', "a: '${x:")]
            + [("main.yaml", f"env: {{name: {x}") for x in ("math_tasks, tasks: [", "arithmetic, reward: [")]
            + [("main.yaml", f"env: {{name: {x}") for x in ("dataset, path: ", "task_app, env_config: {a: [")]
            + [("main.toml", f'env = "arithmetic"\n{x}') for x in ("", "a = ", "a = [", "[a", "a", "seed = 0x")]
        )
    )
    known = ["a,", "1,", "{},", "[", "{a: ", "- ", "1", ".a", "a:\n", "${seed}", "\\${", "{answer: 1},", "math,", "a/"]
    piece = draw(st.sampled_from(known) | texts.filter(bool))
    end = draw(st.sampled_from(["", "]", "]}", "]}}", "}", '"', "}'", " = 1"]))
    return {name: [[start, 1], [piece, max(1, draw(counts) // len(piece))], [end, 1]]}


@st.composite
def chained(draw):
    """Each level uses the one before several times: by interpolation, aliases, merge keys or `extends`."""
    levels, width = draw(st.sampled_from([3, 10, 40, 300, 3000])), draw(st.sampled_from([1, 2, 10]))
    use = draw(
        st.sampled_from(["${a#}", "${oc.select:a#}", "${oc.decode:'${a#}'}", "${oc.create:[${a#}]}", "${${a#}}"])
    )
    level = draw(
        st.sampled_from(
            [
                json.dumps(use * width),
                json.dumps([use] * width),
                json.dumps(f"${{oc.decode:'[{','.join([use] * width)}]'}}"),
                f"[{','.join(['*a#'] * width)}]",
                f"{{<<: [{','.join(['*a#'] * width)}]}}",
                None,
            ]
        )
    )
    first = json.dumps(draw(st.sampled_from(["", "a0", "x" * 1000, [], {}, {"a": 1}])))
    if level is None:
        return {f"{n}.yaml": json.dumps({"extends": [f"{n + 1}.yaml"] * width * (n < 40)}) for n in range(41)}
    lines = [f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} {level.replace('#', str(n))}" for n in range(levels))]
    return {"main.yaml": "\n".join(draw(st.sampled_from([lines, lines[::-1]])))}


INPUTS = st.fixed_dictionaries(
    {
        "files": st.one_of(structured(), structured(), mutated(), mutated(), repeated(), chained()),
        "overrides": st.just([]) | overrides,
    }
)


def _refuse_code(reference):
    raise InputError(f"the fuzzer imports no code ({reference})")


def warm_up():
    logging.disable()
    warnings.simplefilter("ignore")
    oc.coerce = lambda *args: _refuse_code("oc.coerce")  # it imports the type that it is given
    permit = choice.permit_code
    choice.permit_code = lambda name: _refuse_code(name) if ":" in name else permit(name)
    for own in registry.REGISTRIES.values():
        for name in own.builtins:
            own.get(name)
    for config in VALID:
        load_config(config, ["seed=${oc.env:SAPWOOD_FUZZ_SEED,0}"])


def run(value):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, text in value["files"].items():
            Path(name).parent.mkdir(exist_ok=True)
            text = text if isinstance(text, str) else "".join(piece * repeats for piece, repeats in text)
            Path(name).write_text(text, errors="surrogatepass")
        config = load_config(next(iter(value["files"])), value["overrides"])
        config_to_yaml(config).encode()  # what is valid can be saved
