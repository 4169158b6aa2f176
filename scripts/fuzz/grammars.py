"""Schemas, tools, regexes and choices, taken as the service takes a request's, and then followed for some tokens."""

import asyncio
import json
import random
from dataclasses import replace
from functools import cache

from call_formats import NAMES, template_for, tokenizer_for
from hypothesis import strategies as st
from pydantic import ValidationError
from schemas import NAMES as WORDS, REGEXES, SCHEMAS, SIZES, built

from sapwood import InputError, SamplingParams
from sapwood.api.openai_requests import ChatRequest
from sapwood.chat.token_limit import TokenLimit
from sapwood.engine.model.isolated_grammars import IsolatedGrammars
from sapwood.net.server import MAX_BODY_BYTES

REFUSALS = (InputError, ValidationError)
TOKENS = 150

_tools = {
    "tool": SCHEMAS,
    "as_argument": st.booleans(),
    "count": st.sampled_from([1, 1, 2, 128]),
    "auto": st.booleans(),
}
INPUTS = st.builds(
    lambda own, **common: own | common,
    st.one_of(
        st.fixed_dictionaries({"response_format": SCHEMAS}),
        st.fixed_dictionaries(_tools),
        st.fixed_dictionaries(_tools | {"auto": st.just(False)}),
        st.fixed_dictionaries({"regex": REGEXES})
        | st.fixed_dictionaries({"json_schema": SCHEMAS})
        | st.fixed_dictionaries({"choices": st.lists(WORDS, min_size=1, max_size=3), "count": SIZES, "length": SIZES}),
    ),
    template=st.sampled_from(NAMES),
    strict=st.booleans(),
    seed=st.integers(0, 99),
)


@cache
def grammars_for(name):
    tokenizer = tokenizer_for(name)
    return IsolatedGrammars(tokenizer, len(tokenizer), (tokenizer.eos_token_id,))


def warm_up():
    for name in NAMES:
        template_for(name).token_limit = TokenLimit(32_768, "--max-prompt-tokens")
        run({"response_format": {}, "template": name, "strict": False, "seed": 0})


def body_of(value):
    body, strict = {"messages": [{"role": "user", "content": "Hi"}]}, value["strict"]
    if "response_format" in value:
        named = {"schema": value["response_format"], "strict": strict}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    if schema := value.get("tool"):
        if value["as_argument"]:
            schema = {"$defs": schema.pop("$defs", {}), "properties": {"a": schema}, "required": ["a"]}
        count = min(value["count"], MAX_BODY_BYTES // len(json.dumps(schema)))
        body["tools"] = [{"function": {"name": f"t{i}", "parameters": schema, "strict": strict}} for i in range(count)]
        body["tool_choice"] = "auto" if value["auto"] else "required"
    if "choices" in value:
        words = (word * min(value["length"], 300) for word in value["choices"])
        body["choices"] = [f"{word}{i}" for word in words for i in range(min(value["count"], 400))]
    return body


def run(value):
    if len(json.dumps(value := built(value))) > MAX_BODY_BYTES:
        raise InputError("the body is too large")
    template, grammars = template_for(value["template"]), grammars_for(value["template"])
    turn = ChatRequest.model_validate(body_of(value)).turn()
    prompt = template.prepare(replace(turn, pattern=value.get("regex")))
    params = prompt.constrain(SamplingParams(regex=value.get("regex"), json_schema=value.get("json_schema")))
    tokens, rng = [], random.Random(value["seed"])
    asyncio.run(grammars.prepare(params))
    constraint = grammars.start(params)
    while (
        constraint and len(tokens) < TOKENS and (token := int(rng.choice(constraint.allowed().ids()))) != constraint.eos
    ):
        constraint.consume(token)
        tokens.append(token)
    prompt.reader.read(template.decode(tokens) if constraint else call_in(template))


def call_in(template):
    """A call of the first tool, whose schema the reader then consults."""
    call = {"id": "call00000", "function": {"name": "t0", "arguments": {"a": 1, "p0": "x"}}}
    reply = {"role": "assistant", "tool_calls": [call]}
    return template.decode(template.demonstration([{"role": "user", "content": "Hi"}], reply)[1])
