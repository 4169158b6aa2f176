"""`Dialect`: how one template writes thinking, tool calls and a turn's end, learnt by rendering small chats."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any, TypeVar

from sapwood.chat.calls.arguments import Json, Python, Syntax
from sapwood.chat.calls.call_format import FALLBACK, ID_FIELD, PROBE_ID, CallFormat
from sapwood.chat.families import SYNTAXES, THINK, THINKING, UNWRITTEN_CALLS
from sapwood.chat.renderer import QUESTION, Renderer, shared_length
from sapwood.chat.thinking import Thinking
from sapwood.chat.turn import ToolSpec
from sapwood.core.records import REASONING_KEYS, Message

Entry = TypeVar("Entry")
_TOOL = ToolSpec("probe_tool")
_KEY, _VALUE, _THOUGHT, _SAID = "probe_key", "probe_value", "probe_thought", "\N{SNOWMAN}"
_REPLY: Message = {"role": "assistant", "content": _SAID}
_RESULT: Message = {"role": "tool", "tool_call_id": PROBE_ID, "content": "probe result"}


@dataclass(frozen=True)
class Dialect:
    thinking: Thinking = THINK
    has_thinking: bool = False
    """Whether the template has those marks. Any model's `<think>` is read."""
    reasoning_key: str | None = None
    """The key of a message from which the template takes its reasoning. With none, that goes in the content."""
    calls: CallFormat = FALLBACK
    lists_tools: bool = False
    """If not, they are described in the system message."""
    writes_calls: bool = False
    """If not, they go in the content."""
    wants_json_text: bool = False
    """Whether the template takes a call's arguments as text. Most take an object."""
    keeps_sampled_calls: bool = True
    """Whether calls may stay in the content, as they were sampled, without changing the rest of the prompt."""
    has_system_role: bool = True
    reply_ends: tuple[str, ...] = ()
    """The tokens that end an answer: where it is the last message, and where the user's follows."""
    call_end: str | None = None
    is_unknown: bool = False
    """The template has tools, but in a form that no entry reads."""


def learn_dialect(renderer: Renderer, tokens: Collection[str], eos: Collection[str], json_only: bool) -> Dialect:
    """`tokens` are the tokenizer's added ones, `eos` among them. `json_only` knows only JSON calls and `<think>`."""
    if not renderer.source:
        return Dialect()
    system = renderer.probe([{"role": "system", "content": _SAID}, QUESTION], opens_turn=True)
    dialect = Dialect(has_system_role=_SAID in system)
    marks = _entry(THINKING, renderer.source, ())
    thinking = marks or _entry(THINKING, "", tokens) or THINK
    tails = (renderer.probe([QUESTION, _REPLY, *more]).partition(_SAID)[2] for more in ([], [QUESTION]))
    ends = (_turn_end(tail.partition(QUESTION["content"])[0], tokens, eos) for tail in tails)
    dialect = replace(dialect, reply_ends=tuple(dict.fromkeys(x for x in ends if x and x != thinking.close)))

    is_listed = _TOOL.name in renderer.probe([QUESTION], [_TOOL], opens_turn=True)
    listing = replace(dialect, lists_tools=is_listed)
    written = _learn_calls(renderer, tokens, listing)
    if json_only:
        is_json = written and is_listed and isinstance(written.calls.syntax, Json)
        return replace(written, keeps_sampled_calls=True) if written and is_json else dialect
    if written := written or _learn_calls(renderer, tokens, replace(listing, wants_json_text=True)):
        dialect = written
    elif is_listed:
        is_dropped = _TOOL.name not in renderer.probe([QUESTION, _calling(dialect)])
        calls = _entry(UNWRITTEN_CALLS, renderer.source, tokens) if is_dropped else None
        dialect = replace(dialect, calls=calls, lists_tools=True) if calls else replace(dialect, is_unknown=True)
    return _learn_thinking(renderer, replace(dialect, thinking=thinking, has_thinking=marks is not None))


def control_tokens(
    renderer: Renderer, dialect: Dialect, tokens: Collection[str], special: Collection[str]
) -> frozenset[str]:
    """The special tokens, and the marks of a role or a turn's end, which DeepSeek's vocabulary doesn't call special.

    A system prompt may name the marks of a thought, as Mistral's own does, so those are left out.
    """
    system, marks = {"role": "system", "content": _SAID}, dialect.thinking
    chats = ([*first, QUESTION, _REPLY, QUESTION] for first in ([], [system]))
    frame = "".join(renderer.probe(chat, opens_turn=True) for chat in chats) + (dialect.call_end or "")
    roles = {token for token in tokens if re.fullmatch(r"<.+>|\[.+]", token) and token in frame}
    if marks.answer_head:  # Harmony's marks begin and end every message
        return frozenset({*special, *roles})
    controls = {*special} | roles - reply_marks(dialect, roles)
    return frozenset(token for token in controls if token not in marks.open + marks.close)


def reply_marks(dialect: Dialect, tokens: Collection[str]) -> set[str]:
    """Those of the `tokens` that the model writes around its thoughts and calls."""
    calls, marks = dialect.calls, dialect.thinking
    parts = [*calls.openings, calls.middle, calls.joint, calls.close, *astuple(calls.syntax), *astuple(marks)]
    written = " ".join(map(str, parts)) + "<|constrain|>" * bool(marks.answer_head)
    return {token for token in tokens if token in written}


def _entry(entries: Mapping[str, Entry], source: str, tokens: Collection[str]) -> Entry | None:
    return next((entry for mark, entry in entries.items() if mark in source or mark in tokens), None)


def _turn_end(tail: str, tokens: Collection[str], eos: Collection[str]) -> str | None:
    """Of the marks after a reply, the model's own EOS if that is one: an earlier one may end only a part of a turn."""
    return min((token for token in eos if token in tail), key=tail.index, default=None) or _leading_token(tail, tokens)


def _leading_token(text: str, tokens: Collection[str]) -> str | None:
    return max((token for token in tokens if token.strip() and text.lstrip().startswith(token)), key=len, default=None)


def _calling(dialect: Dialect, value: Any = _VALUE, count: int = 1) -> Message:
    arguments = json.dumps({_KEY: value}) if dialect.wants_json_text else {_KEY: value}
    call = {"id": PROBE_ID, "type": "function", "function": {"name": _TOOL.name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def _learn_calls(renderer: Renderer, tokens: Collection[str], dialect: Dialect) -> Dialect | None:
    """None if the template writes no calls, or none in a known syntax."""
    before, _, after = renderer.probe([QUESTION, _REPLY], [_TOOL]).rpartition(_SAID)

    def turn(*messages: Message) -> str:
        text = renderer.probe([QUESTION, *messages], [_TOOL])
        return text[shared_length(before, text) :]

    calling = _calling(dialect)
    whole, answered = turn(calling), turn(calling, _RESULT)
    if not dialect.lists_tools and not turn(calling, _RESULT, calling).endswith(whole):
        return None  # as in DeepSeek-R1's, which has no tools and leaves the opening out of every call but the first
    if not after.strip():  # the turn ends with the token that begins the next
        ending, end = after, _leading_token(answered.removeprefix(whole), tokens)
    elif whole.endswith(after):
        ending, end = after, next(iter(dialect.reply_ends), None)
    elif dialect.lists_tools:  # a call has an end of its own
        end = max((token for token in tokens if whole.endswith(token)), key=len, default=None)
        ending = end or ""
    else:
        return None

    def written(value: Any = _VALUE, count: int = 1) -> str:
        return re.sub(ID_FIELD, "", turn(_calling(dialect, value, count)).removesuffix(ending))

    one = written()
    opening, _, rest = one.partition(_TOOL.name)
    found = next(filter(None, (syntax.learn(rest, _KEY, _VALUE) for syntax in SYNTAXES)), None)
    if not found or not opening.strip():
        return None
    syntax, start, stop = found
    two = written(count=2).split(_TOOL.name + rest[:stop])
    calls = CallFormat(opening, rest[:start], two[1] if len(two) == 3 else None, rest[stop:], syntax)

    def spelling(value: Any) -> str:
        return written(value).partition(_KEY)[2].removesuffix(calls.close)

    as_text = turn({"role": "assistant", "content": whole.removesuffix(ending).lstrip()}, _RESULT)
    calls = replace(calls, syntax=_with_spellings(syntax, "".join(map(spelling, (True, False, None))), spelling("\\")))
    return replace(dialect, calls=calls, writes_calls=True, keeps_sampled_calls=as_text == answered, call_end=end)


def _with_spellings(syntax: Syntax, constants: str, backslash: str) -> Syntax:
    """`constants` has true, false and null as the template writes them, and `backslash` a string of one."""
    if isinstance(syntax, Json):
        return syntax
    if isinstance(syntax, Python):
        syntax = replace(syntax, escapes="\\\\" in backslash)
    true, false, null = (
        python if python in constants else own
        for python, own in (("True", "true"), ("False", "false"), ("None", "null"))
    )
    return replace(syntax, constants=(true, false, null))


def _learn_thinking(renderer: Renderer, dialect: Dialect) -> Dialect:
    """Some templates write the reasoning only of a turn that calls a tool."""
    marks = dialect.thinking
    for message in (_REPLY, _calling(dialect)):
        for key in REASONING_KEYS:
            if _THOUGHT in (text := renderer.probe([QUESTION, {**message, key: _THOUGHT}], thinking=True)):
                pattern = rf"{re.escape(marks.open)}(\s*){_THOUGHT}(\s*){re.escape(marks.close)}(\s*)"
                if (found := re.search(pattern, text)) and not marks.answer_head:
                    marks = replace(marks, lead=found[1], trail=found[2], gap=found[3])
                return replace(dialect, thinking=marks, reasoning_key=key)
    return dialect
