"""The Lark grammar of a turn that must call a tool or fit a schema."""

from collections.abc import Mapping

from sapwood.chat.calls.call_format import CallFormat
from sapwood.chat.grammar.argument_grammar import arguments_rule
from sapwood.chat.grammar.lark_rules import Rules
from sapwood.chat.turn import Turn


def turn_grammar(turn: Turn, calls: CallFormat, added_tokens: Mapping[str, int], answer_head: str = "") -> str | None:
    """`answer_head` is the text that begins an answer, where the prompt doesn't end in it."""
    if not turn.required and turn.schema is None:
        return None
    rules, starts = Rules(added_tokens), []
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
