"""A schema beyond real use is refused before it is compiled, and large real ones are not."""

import json
import random
import socket

import pydantic
import pytest
import tiny
from templates import tokenizer_for

from sapwood import InputError, SamplingParams
from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import Schema, ToolSpec, Turn
from sapwood.engine.model.grammars import Grammars

SYNTAXES = ("qwen3", "qwen3_5_think", "gemma4", "lfm2_v2")
QUESTION = [{"role": "user", "content": "Hi"}]


def chain(length, link):
    definitions = {f"n{i}": link({"$ref": f"#/definitions/n{i + 1}"}) for i in range(length)}
    return {"definitions": definitions | {f"n{length}": {"type": "null"}}, "properties": {"x": definitions["n0"]}}


def first_tokens(name, turn=None, **constraint):
    tokenizer, params = tokenizer_for(name), SamplingParams(**constraint)
    params = ChatTemplate(tokenizer, [tiny.EOS]).prepare(turn).constrain(params) if turn else params
    return Grammars(tokenizer, len(tokenizer), (tiny.EOS,)).start(params).allowed()


def calling(*schemas):
    return Turn(QUESTION, [ToolSpec(f"f{i}", "", Schema(schema)) for i, schema in enumerate(schemas)], required=True)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain(3000, lambda next: {"type": "array", "items": next}), "800 levels deep, counting each"),
        (chain(3000, lambda next: {"anyOf": [{"type": "null"}, next]}), "800 levels deep, counting each"),
        (json.loads('{"items":' * 200 + "{}" + "}" * 200), "120 levels deep"),
        ({"properties": {"x": {"type": "array", "minItems": 10**9}}}, "minItems of 1000000000, and the limit"),
        ({"properties": {"x": {"pattern": "x{999999999}"}}}, "repeats something more than"),
        ({"enum": ["x" * 1000] * 2000}, "characters, and the limit is 1,000,000"),
        ({"maximum": float("nan")}, "not JSON"),
    ],
    ids=range(7),
)
def test_a_schema_over_a_limit_is_refused_wherever_it_is_given(schema, cause):
    for given in ({"turn": calling(schema)}, {"turn": Turn(QUESTION, schema=Schema(schema))}, {"json_schema": schema}):
        with pytest.raises(InputError, match=cause):
            first_tokens("qwen3_5_think", **given)


@pytest.mark.parametrize("name", SYNTAXES[1:])
def test_a_union_that_multiplies_is_refused(name):
    with pytest.raises(InputError, match="a union of over"):
        first_tokens(name, calling(chain(8, lambda next: {"anyOf": [next] * 20})))


@pytest.mark.parametrize("constraint", [{"regex": "a" * 200_000}, {"regex": "\ud800"}, {"choices": ["a", "\udfff"]}])
def test_a_regex_or_choice_that_cannot_be_compiled_is_refused(constraint):
    with pytest.raises(InputError, match=r"the limit is|half of a character"):
        first_tokens("qwen3", **constraint)


class Node(pydantic.BaseModel):
    label: str = pydantic.Field(max_length=2**31 - 1)
    extra: pydantic.JsonValue
    children: list["Node"] = pydantic.Field(max_length=2**31 - 1)


@pytest.mark.parametrize("name", SYNTAXES)
def test_large_and_recursive_models_are_compiled(name):
    models = [Node]
    for number in range(20):
        fields = {f"field{i}": (str | None, pydantic.Field(None, description="A field. " * 20)) for i in range(10)}
        models.append(pydantic.create_model(f"Level{number}", below=(models[-1], ...), **fields))
    wide = pydantic.create_model(
        "Wide", **{f"part{i}": (models[i % 3], ...) for i in range(150)}, deep=(models[-1], ...)
    )
    assert first_tokens(name, calling(wide.model_json_schema(), *[Node.model_json_schema()] * 100))


def test_depth_is_that_of_the_longest_path_in_whatever_order_it_is_met():
    def entered_twice(length):
        schema = chain(length, lambda next: {"type": "object", "properties": {"a": next}})
        return schema | {"properties": {"half": {"$ref": "#/definitions/n200"}, "all": {"$ref": "#/definitions/n0"}}}

    assert first_tokens("qwen3", json_schema=entered_twice(398))  # the root, a $ref, 2 for each link, and the null
    with pytest.raises(InputError, match="800 levels"):
        first_tokens("qwen3", json_schema=entered_twice(399))


def test_a_code_point_is_no_count():
    assert first_tokens("qwen3", regex=r"\x{101000}|\{999999\}")


@pytest.mark.parametrize("name", [*SYNTAXES, "lfm2", "olmo3_instruct", "glm4_7"])
def test_a_long_enum_allows_each_of_its_words_as_text(name):
    tokenizer, words = tokenizer_for(name), ["", "a</s><think>", *(f"{i} x" for i in range(3000))]
    template = ChatTemplate(tokenizer, [tiny.EOS])
    turn = calling({"properties": {"a": {"enum": words}}, "required": ["a"]})
    prompt, grammars = template.prepare(turn), Grammars(tokenizer, len(tokenizer), (tiny.EOS,))
    said, rng = set(), random.Random(0)
    for _ in range(60):
        constraint, tokens = grammars.start(prompt.constrain(SamplingParams())), []
        while (token := rng.choice(list(constraint.allowed()))) != constraint.eos:
            constraint.consume(token)
            tokens.append(token)
        assert tiny.EOS not in tokens
        (call,) = prompt.reader.read(template.decode(tokens)).tool_calls
        said.add(json.loads(call.arguments)["a"])
    assert {"", "a</s><think>"} < said <= set(words)


def test_a_remote_reference_is_refused_and_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        schema = {"properties": {"x": {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/x.json"}}}
        with pytest.raises(InputError, match="not valid"):
            first_tokens("qwen3", Turn(QUESTION, schema=Schema(schema)))
        with pytest.raises(BlockingIOError):
            server.accept()
