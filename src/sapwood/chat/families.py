"""The marks that each family of models uses. The spacing around them, and all the rest, is learnt from the template.

To support a new family, add the entry that it lacks. One with JSON calls and `<think>` tags needs none.
The terminal and the dashboard have no template to learn from, so they know the forms in `calls/any_format.py`.
"""

from sapwood.chat.calls.arguments import BareKeys, Json, Python, Syntax, Tags
from sapwood.chat.calls.call_format import FALLBACK, CallFormat
from sapwood.chat.thinking import Channels, Thinking

XML_PARAMETERS = Tags("XML parameters", "<parameter=", ">\n", "\n</parameter>")
KEY_AND_VALUE = Tags("key and value tags", "<arg_key>", "</arg_key><arg_value>", "</arg_value>")
DSML = Tags("DSML", '<｜DSML｜ parameter name="', '" string="true">', "</｜DSML｜ parameter>", '" string="false">')  # noqa: RUF001
GEMMA_4 = BareKeys("Gemma 4's", '<|"|>')
SYNTAXES: tuple[Syntax, ...] = (
    Json(),  # Qwen2.5, Qwen3, Llama, Mistral, gpt-oss, DeepSeek-V3
    XML_PARAMETERS,  # Qwen3.5 and later, Qwen3-Coder, Nemotron 3
    KEY_AND_VALUE,  # GLM
    DSML,  # DeepSeek-V4
    Python(),  # LFM2, OLMo 3
    GEMMA_4,
)

THINK = Thinking("<think>", "</think>", "\n", "\n", "\n\n")
THINKING: dict[str, Thinking] = {
    "<|channel|>": Channels(  # gpt-oss
        "<|channel|>analysis<|message|>", "<|end|>", gap="<|start|>assistant", answer_head="<|channel|>final<|message|>"
    ),
    "<|channel>": Thinking("<|channel>thought", "<channel|>", "\n", "\n"),  # Gemma 4
    "[THINK]": Thinking("[THINK]", "[/THINK]"),  # Mistral
    "<think>": THINK,
}
"""By a mark that the family's template or vocabulary has."""

UNWRITTEN_CALLS: dict[str, CallFormat] = {
    "<|tool_call_start|>": CallFormat("<|tool_call_start|>[", "(", "), ", ")]<|tool_call_end|>", Python()),  # LFM2
    "<tool_call>": FALLBACK,  # SmolLM3
}
"""For a template that lists tools, and leaves their calls to be written in a message's content. By a mark, too."""
