"""A client's grammar can end the process that runs it, and nothing else."""

import asyncio
import random

import psutil
import pytest
import tiny
from servers import service

from sapwood import InputError, SamplingParams
from sapwood.engine.model.grammars import Grammars
from sapwood.engine.model.isolated_grammars import IsolatedGrammars

TOKENIZER = tiny.make_tokenizer()
PAIR = SamplingParams(json_schema={"type": "array", "items": {"type": "string", "minLength": 9}, "minItems": 2})
# The limits follow a reference by its path alone, so they don't see a chain of anchors.
LINKS = {f"d{i}": {"$anchor": f"a{i}", "type": "array", "items": {"$ref": f"#a{i + 1}"}} for i in range(9000)}
OVERFLOWING = {"$defs": LINKS | {"last": {"$anchor": "a9000"}}, "$ref": "#a0"}
ENDLESS = SamplingParams(regex="(((cd){9999}){9999}){9999}")


@pytest.fixture
def grammars():
    return IsolatedGrammars(TOKENIZER, tiny.VOCAB, (tiny.EOS,))


def follow_together(own, isolated, rng, steps):
    for _ in range(steps):
        allowed = own.allowed()
        assert isolated.allowed() == allowed
        own.consume(token := rng.choice(list(allowed)))
        isolated.consume(token)


def test_a_grammar_that_ends_a_child_is_refused_and_another_goes_on_from_where_it_was(grammars):
    pair, rng = (Grammars(TOKENIZER, tiny.VOCAB, (tiny.EOS,)).start(PAIR), grammars.start(PAIR)), random.Random(0)
    follow_together(*pair, rng, 8)
    with pytest.raises(InputError, match="too complex"):
        asyncio.run(grammars.prepare(SamplingParams(json_schema=OVERFLOWING)))
    for untried in (grammars.start(ENDLESS), grammars.start(ENDLESS)):  # it ends the child that holds the other
        with pytest.raises(InputError, match="too complex"):
            untried.allowed()
    follow_together(*pair, rng, 12)


def test_children_that_are_killed_while_idle_are_replaced_and_no_grammar_is_blamed(grammars):
    others = psutil.Process().children()
    asyncio.run(grammars.prepare(PAIR))
    children = [child for child in psutil.Process().children() if child not in others]
    assert len(children) == 2
    for child in children:
        child.kill()
    asyncio.run(grammars.prepare(params := SamplingParams(choices=["x", "z"])))
    assert TOKENIZER.decode(list(grammars.start(params).allowed())) == "xz"
    with pytest.raises(InputError, match="not valid"):
        asyncio.run(grammars.prepare(SamplingParams(regex="(")))


@pytest.mark.slow
def test_the_service_outlives_a_schema_that_overflows_the_stack(tmp_path):
    with service(tmp_path / "data", "--model", str(tiny.save_model("llama", tmp_path / "model"))) as server:

        def ask(schema):
            form = {"type": "json_schema", "json_schema": {"schema": schema}}
            body = {"messages": [{"role": "user", "content": "Hi"}], "response_format": form}
            return server.client.post("/v1/chat/completions", json=body)

        assert (refusal := ask(OVERFLOWING)).status_code == 400 and "too complex" in refusal.text
        assert ask({"type": "boolean"}).json()["choices"][0]["message"]["content"] in ("true", "false")
