"""Tool calls and thinking, through a model's own template and through the fallback."""

import json

import jsonschema
import pytest
import tiny
from hypothesis import given, strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sapwood import Model, SamplingClient
from sapwood.chat.calls.call_format import FALLBACK
from sapwood.chat.families import THINK
from sapwood.chat.reader import ReplyReader
from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import Reply, Schema, ToolCall, ToolSpec, Turn

HELLO = [{"role": "user", "content": "Hi"}]
SIDE = {
    "type": "object",
    "properties": {"side": {"enum": ["a", "b"]}, "sure": {"type": "boolean"}},
    "required": ["side"],
}
TOOLS = [ToolSpec("pick", "Picks.", Schema(SIDE)), ToolSpec("wait")]


def template_with(calls, opening=""):
    """In the manner of the templates that models come with. `calls` writes `m.tool_calls`."""
    return (
        "{% for t in tools or [] %}TOOL {{ t.function.name }}\n{% endfor %}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{% if m.tool_calls %}"
        + calls
        + "{% endif %}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}assistant:" + opening + "{% endif %}"
    )


_EACH = "{% for c in m.tool_calls %}"
_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
STYLES = {
    "tags": f'{_EACH}<call> {{"name": "{_NAME}", "arguments": {_ARGUMENTS}}} </call>{{% endfor %}}',
    "one bare object": "{% if m.tool_calls[1:] %}{{ raise_exception('one') }}{% endif %}"
    f'{_EACH}{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}{{% endfor %}}',
    "a list with ids": f'[CALLS][{_EACH}{{"name": "{_NAME}", "arguments": {_ARGUMENTS}, "id": "{{{{ c.id }}}}"}}'
    "{{ '' if loop.last else ', ' }}{% endfor %}]",
}


@pytest.fixture
def model(folder_of, tmp_path):
    """Its markers are added tokens, one of them special, as in real vocabularies."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<call>", "</call>"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["[CALLS]"]})
    tiny.save_model("llama", tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return Model(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("style", "start"),
    [("tags", "<call>"), ("one bare object", '{"name"'), ("a list with ids", "[CALLS]"), (None, "<t")],
)
def test_a_random_model_makes_valid_required_calls_in_its_templates_own_form(model, style, start):
    if style:
        model.tokenizer.chat_template = template_with(STYLES[style])
    template = ChatTemplate(model.tokenizer, model.eos_ids)
    prompt = template.prepare(Turn(HELLO, TOOLS, required=True))
    assert ("TOOL pick" if style else "You can call these tools") in template.decode(prompt.tokens)
    tokens = prompt.tokens[-100:]
    samples = tiny.sample(
        SamplingClient(model), tokens, 12, grammar=prompt.grammar, max_tokens=30 + prompt.frame_tokens
    )
    replies = [prompt.reader.read(sample.text) for sample in samples]
    assert {reply.tool_calls[0].name for reply in replies} == {"pick", "wait"}
    for sample, reply in zip(samples, replies, strict=True):
        (call,) = reply.tool_calls
        assert sample.text.startswith(start) and (reply.content, sample.stop_reason) == ("", "stop")
        closed = SIDE if call.name == "pick" else {"maxProperties": 0}
        jsonschema.validate(json.loads(call.arguments), closed | {"additionalProperties": False})
        assert sum(len(allowed) > 1 for allowed in sample.allowed) <= 4  # the tool, the side, whether and how sure


@pytest.mark.parametrize("style", ["tags", "a list with ids"])
def test_several_calls_are_read_back_as_the_template_writes_them(style):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template_with(STYLES[style])
    made = [{"id": f"id{i}", "function": {"name": "pick", "arguments": f'{{"side": "{i}"}}'}} for i in range(2)]
    template = ChatTemplate(tokenizer)
    prompt = template.prepare(Turn([*HELLO, {"role": "assistant", "content": "So ", "tool_calls": made}], TOOLS))
    written = template.decode(prompt.tokens).split("assistant:")[1].removesuffix("</s>")
    assert prompt.reader.read(written) == Reply("So", "", tuple(ToolCall(**call["function"]) for call in made))


def test_the_fallback_writes_tools_calls_and_results_as_documented():
    call = {"function": {"name": "wait", "arguments": "{}"}}
    results = [{"role": "tool", "content": text} for text in "12"]
    template = ChatTemplate(tiny.make_tokenizer())
    turn = Turn([*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, *results], TOOLS[1:])
    assert template.decode(template.prepare(turn).tokens) == (
        "<s>system:You can call these tools:\n"
        '{"name": "wait", "description": "", "parameters": {"type": "object", "properties": {}}}\n'
        'Write a call as:\n<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call></s>user:Hi</s>'
        'assistant:<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call></s>'
        "user:<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response></s>assistant:"
    )


def test_a_call_that_is_cut_off_stays_text():
    text = 'Well <tool_call>\n{"name": "pick", "arguments": {"side": "'
    assert ReplyReader(calls=FALLBACK).read(text) == Reply(text)


@pytest.mark.parametrize("opening", ["{{ '<think></think>' if enable_thinking is false }}", "<think>"])
def test_thinking_is_kept_out_of_content_and_is_off_for_a_required_call(opening):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template_with(STYLES["tags"], opening)
    template = ChatTemplate(tokenizer)
    text = ("" if opening == "<think>" else "<think>") + "\nHm.\n</think>\n\nYes"
    assert template.prepare(Turn(HELLO)).reader.read(text) == Reply("Yes", "Hm.")
    assert template.prepare(Turn(HELLO)).reader.read(text[:-14]) == Reply("", "Hm.")
    assert template.decode(template.prepare(Turn(HELLO, TOOLS, required=True)).tokens).rstrip().endswith("</think>")


PIECES = [
    "<think>",
    "</think>",
    "<",
    " ",
    "\n",
    "a",
    "<tool_call>",
    FALLBACK.open,
    FALLBACK.write([ToolCall("a", "{}")]),
]


@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join), st.booleans())
def test_what_is_streamed_is_never_taken_back(text, is_thinking):
    reader = ReplyReader(THINK, "<think>" * is_thinking, FALLBACK)
    whole = reader.read(text)
    for end in range(len(text) + 1):
        part = reader.read(text[:end], whole=False)
        assert whole.content.startswith(part.content) and whole.reasoning.startswith(part.reasoning)


def test_a_template_with_no_system_role_gets_it_in_the_first_turn():
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('no') if messages[0].role == 'system' }}" + tiny.CHAT_TEMPLATE
    template = ChatTemplate(tokenizer)
    prompt = template.encode([{"role": "system", "content": "Be brief."}, *HELLO])
    assert template.decode(prompt) == "<s>user:Be brief.\n\nHi</s>assistant:"


def test_a_sentencepiece_token_keeps_its_space():
    inner = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}, "c"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    template = ChatTemplate(PreTrainedTokenizerFast(tokenizer_object=inner))
    assert (template.decode([1]), template.piece(1), template.piece(2)) == ("b", " b", "c")


def test_a_template_that_lists_tools_and_writes_no_calls_keeps_its_own_list():
    """As SmolLM3's does."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "{{ 'Use <tool_call> tags. ' if tools }}" + template_with("")
    template, call = ChatTemplate(tokenizer), {"function": {"name": "wait", "arguments": "{}"}}
    chat = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    assert template.decode(template.prepare(Turn(chat, TOOLS[1:])).tokens) == (
        "Use <tool_call> tags. TOOL wait\nuser:Hi</s>"
        'assistant:<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call></s>tool:1</s>assistant:'
    )


def test_a_template_with_no_field_for_thinking_gets_it_between_its_own_marks():
    """As Ministral 3's does, which takes it only as a part of the content."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "{# [THINK] #}" + template_with(STYLES["tags"])
    template = ChatTemplate(tokenizer, [tiny.EOS])
    _, target = template.demonstration(HELLO, {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"})
    assert template.decode(target) == "[THINK]Hm[/THINK]Yes</s>"
    assert template.prepare(Turn(HELLO)).reader.read(template.decode(target[:-1])) == Reply("Yes", "Hm")
