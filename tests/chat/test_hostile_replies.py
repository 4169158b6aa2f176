"""Reading the calls in a reply: one that has degenerated, and one whose model is not known."""

import json

import pytest
import tiny
from templates import EVERY_TEMPLATE, tokenizer_for

from sapwood.chat.calls.any_format import calls_in
from sapwood.chat.calls.arguments import Python
from sapwood.chat.calls.call_format import FALLBACK, MAX_MALFORMED, CallFormat
from sapwood.chat.families import XML_PARAMETERS
from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import Schema, ToolCall, ToolSpec, Turn

QUESTION = [{"role": "user", "content": "Hi"}]
XML = CallFormat("<call=", ">", None, "</call>", XML_PARAMETERS)
PYTHON = CallFormat("<call>", "(", None, ")</call>", Python())


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_a_reply_is_read_for_display_without_its_template(name):
    template, tools = ChatTemplate(tokenizer_for(name), [tiny.EOS]), [ToolSpec("find")]
    made = [{"city": "São Paulo", "days": 3}, {"city": "it's far"}][: 2 if template.dialect.calls.joint else 1]
    calls = [{"id": "call00000", "function": {"name": "find", "arguments": arguments}} for arguments in made]
    reply = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls}
    text = template.decode(template.demonstration(QUESTION, reply, tools)[1][:-1])
    logged = str(template.prepare(Turn(QUESTION, tools)).reader.completion(text))
    assert [(call.name, json.loads(call.arguments)) for call in calls_in(logged)] == [("find", x) for x in made]


def test_prose_and_a_call_within_a_thought_are_not_shown_as_calls():
    assert calls_in("f(x=1) <tool_call> is how") == calls_in(f"<think>{FALLBACK.write([ToolCall('f', '{}')])}") == []


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (XML, "<call=f><parameter=a>" * 40_000),
        (XML, "<" * 800_000),
        (PYTHON, "<call>f(a=" + '\\"' * 400_000),
        (PYTHON, "<call>f(a=[" * 12_000),
        (PYTHON, "<call>f(a=" + "9" * 400 + "+1j)</call>"),
        (PYTHON, "<call>f(a=" + "[" * 500 + "]" * 500 + ")</call>"),
        (FALLBACK, '<tool_call>{"name": "f", "arguments": ' + '{"a":' * 500 + "1" + "}" * 501),
    ],
    ids=range(7),
)
def test_a_degenerate_reply_stays_text(form, text):
    """The long ones would take minutes, if reading were quadratic."""
    assert form.read(text) == (text, []) and text.startswith(form.before_calls(text))


def test_calls_are_read_among_a_few_malformed_ones():
    text = "<call>f(a=?) " * (MAX_MALFORMED - 1) + "<call>f(a='\\udc00')</call>."
    rest, (call,) = PYTHON.read(text)
    assert rest == "<call>f(a=?) " * (MAX_MALFORMED - 1) + "." and call.arguments.encode() == b'{"a": "\\udc00"}'


def test_an_argument_whose_union_never_ends_may_have_any_type():
    schema = {"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}] * 50}}}
    _, (call,) = XML.read("<call=f><parameter=a>7</parameter></call>", [ToolSpec("f", "", Schema(schema))])
    assert call.arguments == '{"a": 7}'
