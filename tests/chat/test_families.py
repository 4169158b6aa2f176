"""Seeded properties of every real template. What they must hold to is `transformers`' own rendering of it."""

import json
import random

import jsonschema
import pytest
import tiny
from templates import EVERY_TEMPLATE, tokenizer_for

from sapwood import InputError, SamplingParams
from sapwood.chat.calls.arguments import Python
from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import Schema, ToolSpec, Turn
from sapwood.engine.model.grammars import Grammars

pytestmark = pytest.mark.parametrize("name", EVERY_TEMPLATE)

PLACE = {"type": "object", "properties": {"city": {"type": "string"}, "open": {"type": "boolean"}}}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer", "minimum": -5, "maximum": 500},
    "ratio": {"type": "number"},
    "sure": {"type": "boolean"},
    "limit": {"type": ["integer", "null"]},
    "side": {"type": "string", "enum": ["left", "left over", "1"]},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    "place": PLACE | {"required": ["city"]},
}
PROPERTIES = {key: schema | {"description": "An argument."} for key, schema in PROPERTIES.items()}
TOOLS = [
    ToolSpec("look", "Looks.", Schema({"type": "object", "properties": PROPERTIES, "required": ["text"]})),
    ToolSpec("look_up.v-2", "Takes nothing."),
]
DEFINITIONS = [{"type": "function", "function": tool.function} for tool in TOOLS]
AWKWARD = [
    *("", " ", "\n", "\t", "007", "12", "true", "None", "null", "1e3", '"', "'", "\\", "\\n", ",", ":", "=", "(", ")"),
    *("{", "}", "[", "]", "<", "</b>", "é", "漢", "\N{GRINNING FACE}", '{"a": 1}', "def f(x):\n    return x\n", "a b"),
]
WORDS = ["Well", "2 < 3", "so,", '"yes"', "{x}", "é", "one\ntwo", "to do", "[a]"]


def words(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))


def arguments(rng, is_escaped):
    """A template that escapes nothing writes some strings with a quote in them as it does two arguments."""

    def text():
        return "".join(rng.choices([x for x in AWKWARD if is_escaped or not set(x) & set("'\"")], k=rng.randint(0, 4)))

    values = {
        "text": text(),
        "count": rng.randint(-5, 500),
        "ratio": rng.choice([0.5, -1.25e-7, 3]),
        "sure": rng.random() < 0.5,
        "limit": rng.choice([None, 0, 7]),
        "side": rng.choice(PROPERTIES["side"]["enum"]),
        "tags": [text() for _ in range(rng.randint(0, 3))],
        "place": {"city": text(), "open": rng.random() < 0.5},
    }
    return {key: value for key, value in values.items() if key == "text" or rng.random() < 0.5}


def reply(rng, dialect, count):
    """An assistant's message with `count` calls, or one if the template takes no more."""
    is_escaped = not isinstance(syntax := dialect.calls.syntax, Python) or syntax.escapes
    message = {"role": "assistant", "content": words(rng)}
    if rng.random() < 0.7:
        message["reasoning_content"] = f"Hm. {words(rng)}"
    for number in range(count if dialect.calls.joint else min(count, 1)):
        tool = TOOLS[rng.random() < 0.2]
        function = {"name": tool.name, "arguments": arguments(rng, is_escaped) if tool is TOOLS[0] else {}}
        message.setdefault("tool_calls", []).append(
            {"id": f"call{number:05d}", "type": "function", "function": function}
        )
    # Llama's and gpt-oss's templates have no place for text beside a call.
    return message | ({"content": ""} if count and (rng.random() < 0.6 or not dialect.calls.joint) else {})


def chats(name, template):
    """Each is the messages so far, and the reply that follows them."""
    rng = random.Random(name)
    for _ in range(12):
        chat = [{"role": "system", "content": "Be brief."}] * (rng.random() < 0.5)
        chat.append({"role": "user", "content": words(rng)})
        for count in rng.choices([0, 1, 2], k=rng.randint(0, 2)):
            chat.append(said := reply(rng, template.dialect, count))
            results = [{"role": "tool", "tool_call_id": x["id"], "content": "ok"} for x in said.get("tool_calls", ())]
            chat += results or [{"role": "user", "content": words(rng)}]
        yield chat, reply(rng, template.dialect, rng.randint(0, 3))


def template_for(name):
    return ChatTemplate(tokenizer_for(name), [tiny.EOS])


def as_message(read):
    calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in read.tool_calls]
    return read.content.strip(), read.reasoning, json.dumps(calls, sort_keys=True)


def test_what_is_rendered_is_read_back(name):
    template = template_for(name)
    for chat, said in chats(name, template):
        prompt, target = template.demonstration(chat, said, TOOLS)
        assert target[-1] in template.eos_ids and not set(target[:-1]) & set(template.eos_ids)
        opened = template.dialect.thinking.opened_by(template.decode(prompt))
        reader = template.prepare(Turn(chat, TOOLS)).reader
        text = template.decode(target[:-1])
        if opened != reader.opened:  # the template wrote this turn with its thinking switched the other way
            reader = type(reader)(**vars(reader) | {"opened": opened})
        calls = json.dumps([call["function"] for call in said.get("tool_calls", ())], sort_keys=True)
        assert as_message(whole := reader.read(text)) == (said["content"], said.get("reasoning_content", ""), calls)
        for end in range(0, len(text), 3):
            part = reader.read(text[:end], whole=False)
            assert whole.content.startswith(part.content) and whole.reasoning.startswith(part.reasoning)


def test_supervised_targets_are_the_templates_own_tokens(name):
    template, tokenizer = template_for(name), tokenizer_for(name)
    dialect, compared = template.dialect, 0

    def as_templates_take(message):
        """Those with no field for it are given their thinking, and DeepSeek's its arguments, as text."""
        message = json.loads(json.dumps(message))
        for call in message.get("tool_calls", ()) if dialect.wants_json_text else ():
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if thought := message.pop("reasoning_content", None):
            inline = {"content": dialect.thinking.write(thought) + message["content"]}
            message |= {dialect.reasoning_key: thought} if dialect.reasoning_key else inline
        return message

    for chat, said in chats(name, template):
        if not dialect.writes_calls:  # then it has no tokens of its own for a call
            chat, said = (
                chat[: 1 + (chat[0]["role"] == "system")],
                {k: x for k, x in said.items() if k != "tool_calls"} | {"content": "Yes"},
            )
        tools = DEFINITIONS if dialect.lists_tools else None
        text = tokenizer.apply_chat_template([*map(as_templates_take, [*chat, said])], tools=tools, tokenize=False)
        prompt, target = template.demonstration(chat, said, TOOLS if tools else ())
        own = tokenizer.encode(text, add_special_tokens=False)
        own += target[-1:] if name.startswith("glm") else []  # its turns end with the token that begins the next
        end = len(own) - own[::-1].index(target[-1])
        if (thought := said.get("reasoning_content")) and thought not in tokenizer.decode(own[end - len(target) : end]):
            assert name.startswith(("deepseek", "gemma4", "llama"))  # these may drop even the last turn's thought
            assert thought in template.decode(target)
            continue
        assert own[end - len(target) : end] == target
        # Some drop earlier thoughts once a reply follows. The prompt has them, as it did when the model replied.
        asked = tokenizer.apply_chat_template(
            [*map(as_templates_take, chat)], tools=tools, tokenize=False, add_generation_prompt=True
        )
        assert prompt == own[: end - len(target)] or template.decode(prompt) == asked
        compared += 1
    assert compared


def test_a_constrained_call_is_valid_in_the_native_form(name):
    """A random walk through the grammar is read as calls that fit, and the template writes them with the same marks."""
    template, tokenizer, rng = template_for(name), tokenizer_for(name), random.Random(name)
    grammars, chat = Grammars(tokenizer, len(tokenizer), (tiny.EOS,)), [{"role": "user", "content": "Hi"}]
    prompt = template.prepare(Turn(chat, TOOLS, required=True, parallel=True))
    marks = set(tokenizer.get_added_vocab().values())
    in_strings = {id for mark, id in tokenizer.get_added_vocab().items() if mark.startswith("[")}  # there, mere text
    closers = marks - in_strings | set(tokenizer.encode("\"'\n,]}", add_special_tokens=False))
    (newline,) = tokenizer.encode("\n", add_special_tokens=False)
    plain = set(tokenizer.encode("abc 12", add_special_tokens=False))

    def walk():
        constraint, tokens = grammars.start(prompt.constrain(SamplingParams())), []
        while True:
            allowed = list(constraint.allowed())
            if len(allowed) > 100:  # inside a string, which only a long mark may end
                ending = tokenizer.encode(getattr(template.dialect.calls.syntax, "after", ""), add_special_tokens=False)
                if ending and newline in allowed and rng.random() < 0.4:
                    for token in ending:
                        assert token in constraint.allowed()
                        constraint.consume(token)
                    tokens += ending
                    continue
                allowed = [x for x in allowed if x in plain or x in closers]
            if (token := rng.choice(allowed)) == constraint.eos:
                return tokens, token
            tokens.append(token)
            constraint.consume(token)

    for tokens, end in (walk() for _ in range(4)):
        read = prompt.reader.read(template.decode(tokens))
        assert read.tool_calls and not read.content.strip() and not read.reasoning
        for call in read.tool_calls:
            schema = next(tool.parameters.body for tool in TOOLS if tool.name == call.name)
            jsonschema.validate(json.loads(call.arguments), schema | {"additionalProperties": False})
        _, written = template.demonstration(chat, read.message(), TOOLS)
        own = [token for token in [*tokens, end] if token in marks]
        assert [token for token in written if token in marks][-len(own) :] == own


def test_a_call_that_the_template_wrote_fits_the_grammar(name):
    template, tokenizer, rng = template_for(name), tokenizer_for(name), random.Random(name)
    grammars, chat = Grammars(tokenizer, len(tokenizer), (tiny.EOS,)), [{"role": "user", "content": "Hi"}]
    values = {
        "text": "a\nb",
        "count": 3,
        "sure": True,
        "limit": None,
        "side": "left",
        "tags": ["x"],
        "place": {"city": "c"},
    }
    if name in ("qwen3_coder_v2", "lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2"):
        del values["tags"], values["place"]  # these print a list as Python does, and the grammar has it as JSON
    said = reply(rng, template.dialect, 2) | {"content": "", "reasoning_content": None}
    for call in said["tool_calls"]:
        call["function"] = {"name": "look", "arguments": values}
    constraint = grammars.start(template.prepare(Turn(chat, TOOLS, True, True)).constrain(SamplingParams()))
    text = template.decode(template.demonstration(chat, said, TOOLS)[1])
    for token in tokenizer.encode(text[text.index(template.dialect.calls.open) :], add_special_tokens=False):
        assert token in constraint.allowed()
        constraint.consume(token)
    assert token == constraint.eos


def test_a_prefill_is_continued(name):
    template = template_for(name)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "First, "}]
    prompt = template.prepare(template.turn(chat))
    own = tokenizer_for(name).apply_chat_template(chat, tokenize=False)
    assert template.decode(prompt.tokens) == own[: own.rindex("First,")] + "First, "
    assert prompt.reader.read("go").content == "go"


def test_parallel_calls_are_never_lost(name):
    template = template_for(name)
    calls = [{"id": f"call0000{i}", "function": {"name": "look", "arguments": {"text": f"place{i}"}}} for i in (0, 1)]
    results = [{"role": "tool", "tool_call_id": f"call0000{i}", "content": f"result{i}"} for i in (0, 1)]
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": calls}]
    text = template.decode(template.prepare(Turn([*chat, *results], TOOLS)).tokens)
    assert all(text.count(f"{word}{i}") == 1 for word in ("place", "result") for i in (0, 1))
    if template.dialect.calls.joint is None:
        with pytest.raises(InputError, match="writes one in a turn"):
            template.demonstration(chat[:1], chat[1], TOOLS)
