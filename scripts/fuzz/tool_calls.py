"""Replies in every call format, damaged as a model may damage them, read whole and as a stream. None is refused."""

import json
import re
import time

from call_formats import NAMES, template_for
from hypothesis import strategies as st

from sapwood.chat.history import parsed
from sapwood.chat.turn import Schema, ToolSpec, Turn

REFUSALS = ()
MAX_LENGTH = 200_000
"""Characters, which is some 50,000 tokens."""
READ_SECONDS = 2
TYPES = {"text": "string", "count": "integer", "ratio": "number", "items": "array", "place": "object"}
TOOLS = [
    ToolSpec("look", "", Schema({"properties": {key: {"type": kind} for key, kind in TYPES.items()}})),
    ToolSpec("odd name/2"),
]
QUESTION = {"role": "user", "content": "Hi"}
PIECES = [
    *"[]{}()<>\"'\\,:= \n\t-+.*#0ax\0é",
    *(
        '"""',
        "'''",
        "9",
        "1e999",
        "0x",
        "1j",
        "NaN",
        "-Infinity",
        "None",
        "\\ud800",
        "\\N{",
        "\\x",
        "not ",
        "a.",
        "a b",
    ),
    *('{"a":', "a=", "a=1,", 'a="', "{a:", "1+", "f'{", "lambda:", "b'", "{1}", "{[]:1}", "...", "<think>", "</think>"),
    *("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "to=functions.", '<|"|>', "<|python_tag|>", ', "id": "'),
]

_words = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(list(TYPES)), inner, max_size=3),
    max_leaves=5,
)
_edits = st.fixed_dictionaries(
    {
        "at": st.integers(0, 200),
        "span": st.integers(0, 12) | st.integers(0, 60),
        "text": st.none() | st.sampled_from(PIECES) | _words,
        "times": st.sampled_from([0, 1, 2, 150, 1200, 5000, MAX_LENGTH]),
        "cuts": st.booleans(),
    }
)
INPUTS = st.fixed_dictionaries(
    {
        "template": st.sampled_from(NAMES),
        "calls": st.lists(st.dictionaries(st.sampled_from([*TYPES, "other"]), _values), min_size=1, max_size=2),
        "edits": st.lists(_edits, min_size=1, max_size=3),
    }
)


def warm_up():
    for name in NAMES:
        template_for(name).prepare(Turn([QUESTION], TOOLS))


def reply_of(value):
    """The calls as the template writes them. Each edit then repeats a span of that, or puts text in its place."""
    template = template_for(value["template"])
    made = value["calls"] if template.dialect.calls.joint else value["calls"][:1]
    calls = [{"id": "call00000", "function": {"name": "look", "arguments": arguments}} for arguments in made]
    tokens = template.demonstration([QUESTION], {"role": "assistant", "tool_calls": calls}, TOOLS)[1]
    text = template.decode(tokens[:-1])
    for edit in value["edits"]:
        words = re.findall(r"\w+|\W", text)
        start = edit["at"] % (len(words) + 1)
        end = start + (edit["span"] if edit["text"] is None else edit["span"] % 2)
        piece = "".join(words[start:end]) if edit["text"] is None else edit["text"]
        repeated = piece * min(edit["times"], MAX_LENGTH // (len(piece) + 1))
        text = ("".join(words[:start]) + repeated + "".join(words[end:]) * (not edit["cuts"]))[:MAX_LENGTH]
    return text


def run(value):
    template, text = template_for(value["template"]), reply_of(value)
    reader, start = template.prepare(Turn([QUESTION], TOOLS)).reader, time.process_time()
    reply = reader.read(text)
    reader.has_broken_call(reply)
    reader.completion(text)
    for call in reply.tool_calls:
        assert parsed(call.arguments) is not call.arguments, "the arguments are not JSON"
    json.dumps(reply.message(), ensure_ascii=False).encode()
    for end in range(0, len(text), len(text) // 8 + 1):
        reader.read(text[:end], whole=False)
    assert (seconds := time.process_time() - start) < READ_SECONDS, f"reading took {seconds:.1f} s"
