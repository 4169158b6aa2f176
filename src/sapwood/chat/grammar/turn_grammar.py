"""The Lark grammar of a turn that must call a tool or fit a schema."""

from collections.abc import Mapping
from itertools import accumulate

from sapwood.chat.calls.call_format import CallFormat
from sapwood.chat.grammar.argument_grammar import arguments_rule
from sapwood.chat.grammar.lark_rules import Rules
from sapwood.chat.turn import Turn
from sapwood.core.errors import InputError
from sapwood.core.schema_limits import MAX_SCHEMA_LENGTH, check_schema


def turn_grammar(turn: Turn, calls: CallFormat, added_tokens: Mapping[str, int], answer_head: str = "") -> str | None:
    """`answer_head` is the text that begins an answer, where the prompt doesn't end in it."""
    if not turn.required and turn.schema is None:
        return None
    lengths = (check_schema(tool.parameters.body, f"the schema of {tool.name}") for tool in turn.tools)
    if any(total > MAX_SCHEMA_LENGTH for total in accumulate(lengths)):
        raise InputError(f"the tools' schemas have over {MAX_SCHEMA_LENGTH:,} characters in all")
    if turn.schema is not None:
        check_schema(turn.schema.body, "the schema")
    try:
        return _grammar(turn, calls, Rules(added_tokens), answer_head)
    except RecursionError:
        raise InputError("a tool's schema is nested too deeply, through $ref, for this model's syntax") from None


def _grammar(turn: Turn, calls: CallFormat, rules: Rules, answer_head: str) -> str:
    starts = []
    if turn.tools:
        options = (
            f"{rules.literal(tool.name + calls.middle)} {arguments_rule(calls.syntax, tool, rules)}"
            for tool in turn.tools
        )
        call = rules.add(" | ".join(options))
        more = f"({rules.literal(calls.joint)} {call})*" if turn.parallel and calls.joint else ""
        starts.append(f"{rules.literal(calls.open)} {call} {more} {rules.literal(calls.close)}")
    if turn.schema is not None and not turn.required:
        starts.append(f"{rules.literal(answer_head)} {rules.json(turn.schema)}")
    return rules.grammar(" | ".join(starts))
