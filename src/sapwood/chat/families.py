"""The marks that each family of models uses. The spacing around them, and all the rest, is learnt from the template.

To support a new family, add the entry that it lacks. One with JSON calls and `<think>` tags needs none.
"""

from sapwood.chat.calls.arguments import BareKeys, Json, Python, Syntax, Tags
from sapwood.chat.calls.call_format import FALLBACK, CallFormat
from sapwood.chat.thinking import Channels, Thinking

SYNTAXES: tuple[Syntax, ...] = (
    Json(),  # Qwen2.5, Qwen3, Llama, Mistral, gpt-oss, DeepSeek-V3
    Tags("XML parameters", "<parameter=", ">", "</parameter>"),  # Qwen3.5 and later, Qwen3-Coder, Nemotron 3
    Tags("key and value tags", "<arg_key>", "</arg_key><arg_value>", "</arg_value>"),  # GLM
    Tags(  # DeepSeek-V4
        "DSML",
        '<｜DSML｜ parameter name="',  # noqa: RUF001
        '" string="true">',
        "</｜DSML｜ parameter>",  # noqa: RUF001
        '" string="false">',
    ),
    Python(),  # LFM2, OLMo 3
    BareKeys("Gemma 4's", '<|"|>'),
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
