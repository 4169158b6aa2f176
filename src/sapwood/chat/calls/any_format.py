"""Reads the tool calls in a reply whose model isn't at hand, to show them."""

# ruff: noqa: RUF001 (DeepSeek's marks have full-width bars)
from sapwood.chat.calls.arguments import Python
from sapwood.chat.calls.call_format import FALLBACK, CallFormat
from sapwood.chat.families import DSML, GEMMA_4, KEY_AND_VALUE, THINKING, UNWRITTEN_CALLS, XML_PARAMETERS
from sapwood.chat.turn import ToolCall
from sapwood.core.completion import answer_of

_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_FORMATS = (
    FALLBACK,
    CallFormat("<tool_call><function=", ">", None, "</function></tool_call>", XML_PARAMETERS),
    CallFormat("<tool_call>", "", None, "</tool_call>", KEY_AND_VALUE),
    CallFormat('<｜DSML｜ invoke name="', '">', None, "</｜DSML｜ invoke>", DSML),
    CallFormat("<|tool_call>call:", "", None, "<tool_call|>", GEMMA_4),
    UNWRITTEN_CALLS["<|tool_call_start|>"],
    CallFormat("<|tool_call_start|>[", "(", "),", ")]<|tool_call_end|>", Python(escapes=False)),
    CallFormat("<function_calls>", "(", ")", ")</function_calls>", Python()),  # OLMo 3
    CallFormat("to=functions.", "<|channel|>commentary json<|message|>", None, ""),  # gpt-oss
    CallFormat("[TOOL_CALLS]", "[ARGS]", None, ""),  # Mistral
    CallFormat(f"{_BEGIN}function{_SEPARATOR}", "```json", None, f"```{_END}"),  # DeepSeek-V3
    CallFormat(_BEGIN, _SEPARATOR, None, _END),  # DeepSeek-V3.1
    CallFormat('{"name": "', '", "parameters": ', None, "}"),  # Llama
)


def calls_in(reply: str) -> list[ToolCall]:
    """The calls after any thought, in the known format that finds the most. With no schema, `7` reads as a number."""
    channels = THINKING["<|channel|>"]
    text = channels.split(reply)[1] if channels.begins(reply) else answer_of(reply)
    return max((form.read(text)[1] for form in _FORMATS if form.is_opened_in(text)), key=len, default=[])
