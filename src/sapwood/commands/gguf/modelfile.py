"""Ollama's Modelfile: the chat template in Go's syntax, the system message, the stops and plain sampling."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sapwood.chat.renderer import THINKING_SWITCH
from sapwood.commands.gguf.prompts import Frame, Prompts
from sapwood.commands.gguf.source import Source, Unsupported, read_source
from sapwood.engine.model.ollama_keys import adds_bos
from sapwood.runs.prompting import Prompting

log = logging.getLogger(__name__)

PLAIN_SAMPLING = {"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
"""The model's own distribution. By default, Ollama cuts off its tail and penalises repeated tokens."""
_QWEN_3_5 = Frame(
    before_user="<|im_start|>user\n",
    before_system="<|im_start|>system\n",
    system_user="<|im_end|>\n<|im_start|>user\n",
    user_assistant="<|im_end|>\n<|im_start|>assistant\n",
    assistant_user="<|im_end|>\n<|im_start|>user\n",
    asking="<|im_end|>\n<|im_start|>assistant\n<think>\n",
)
"""What Ollama's built-in renderer writes by default. Unlike a template made from a `Frame`, it handles tools."""
_BUILT_IN = ["RENDERER qwen3.5", "PARSER qwen3.5"]
_DEFAULT_CONTEXT = 4096
"""Ollama's on most machines. Past it, the start of the prompt is dropped."""
_IMPORTED_TYPES = ("llama", "qwen2", "qwen3_5", "qwen3_5_moe")
_IMPORTED_PRE_TOKENIZERS = ("llama-bpe", "qwen2", "qwen35")
_ESCAPES = {"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t"}


def temperature(prompting: Prompting) -> int:
    """Where nothing keeps a reply to the choices, the likeliest one is the most often among them."""
    return 0 if prompting.choices else 1


def add_to_folder(merged: Path, prompting: Prompting) -> None:
    try:
        source = read_source(str(merged))
        write_modelfile(merged, ".", source, Prompts(source.vocabulary, prompting), known := [*_import_notices(source)])
    except Unsupported:
        return
    except OSError:
        raise
    except Exception as error:  # such as from an unusual chat template. The merge is of use without a Modelfile.
        log.warning("No Modelfile for Ollama was written: %s", error)
        return
    for notice in known:
        log.warning("%s", notice, extra={"label": "note"})


def _import_notices(source: Source) -> Iterator[str]:
    """What Ollama's own conversion of a folder refuses or gets wrong."""
    is_yarn = source.config.rope_parameters["rope_type"] == "yarn"
    if source.vocabulary.config.model_type not in _IMPORTED_TYPES or is_yarn:
        yield "Ollama 0.24 can't import this model from a folder. Export it with --gguf."
    elif source.pre_tokenizer not in _IMPORTED_PRE_TOKENIZERS:
        yield "Ollama splits some punctuation and digits wrongly when it imports this folder. Export it with --gguf."


def write_modelfile(
    folder: Path, weights: str, source: Source, prompts: Prompts, known: Sequence[str] = ()
) -> list[str]:
    """Returns notices of what Ollama can't apply, after the `known` ones. The file has them too, as comments."""
    prompting, notices = prompts.prompting, [*known]
    lines = [f"FROM {weights}", *_chat_lines(source, prompts, notices)]
    lines += [f"PARAMETER {key} {x}" for key, x in {"temperature": temperature(prompting), **PLAIN_SAMPLING}.items()]
    if prompting.max_tokens and prompting.max_tokens > _DEFAULT_CONTEXT // 2:
        lines.append(f"PARAMETER num_ctx {min(prompting.max_tokens + _DEFAULT_CONTEXT, source.vocabulary.context)}")
    texts = [*map(prompts.template.piece, prompts.stop_ids), *(x for x in prompting.stops if isinstance(x, str))]
    for stop in filter(None, dict.fromkeys(texts)):
        if quoted := _quoted(stop):
            lines.append(f"PARAMETER stop {quoted}")
        else:
            notices.append(f"A Modelfile can't hold the stop {_literal(stop)}. Send it with each request.")
    if prompting.choices:
        grammar = " | ".join(_literal(choice) for choice in prompts.choices)
        notices.append(
            "Ollama can't keep a reply to the run's choices, so it is set to give the likeliest reply. "
            f"llama.cpp can, with this grammar: root ::= {grammar}"
        )
    if prompting.thinking_budget is not None:
        notices.append(
            f"Ollama has no thinking budget. For llama.cpp, pass --reasoning-budget {prompting.thinking_budget}."
        )
    if source.architecture.startswith("qwen3") and source.config.rope_parameters["rope_type"] == "yarn":
        notices.append("Ollama 0.24 leaves out YaRN's attention factor for Qwen3 and later, so its replies may differ.")
    text = "\n".join([*(f"# {notice}" for notice in notices), *lines, ""])
    (folder / "Modelfile").write_text(text, "utf-8", newline="")
    return notices


def _chat_lines(source: Source, prompts: Prompts, notices: list[str]) -> list[str]:
    system, frame = prompts.prompting.system, prompts.frame()
    quoted = _quoted(system) if system else None
    lines = [f"SYSTEM {quoted}"] if quoted else []
    if frame is None:
        notices.append("The chat template can't be put in Ollama's syntax. Add a TEMPLATE, or Ollama may use none.")
        return lines
    if source.is_hybrid and frame == _QWEN_3_5 and (quoted or not system):
        return _BUILT_IN + lines
    if source.is_hybrid and replace(frame, asking=_QWEN_3_5.asking) == _QWEN_3_5:
        notices.append(
            f"This TEMPLATE takes no tools. For those, replace it with the lines {' and '.join(_BUILT_IN)}, which "
            "think unless a request has think: false."
        )
    if system and not quoted:  # the template can spell what a SYSTEM line can't
        frame = replace(frame, before_user=frame.before_system + system + frame.system_user)
    tokenizer = source.vocabulary.tokenizer
    return [
        f'TEMPLATE """{_go_template(frame, prompts, tokenizer.bos_token if adds_bos(tokenizer) else "")}"""',
        *lines,
    ]


def _go_template(frame: Frame, prompts: Prompts, added_bos: str) -> str:
    """Fixed text is written as Go's string literals, which can hold any character."""

    def text(value: str) -> str:
        return "{{ " + _literal(value) + " }}"

    asking, thought = text(frame.asking), ""
    unthinking = prompts.frame({THINKING_SWITCH: False}) if prompts.template.dialect.has_thinking else None
    if unthinking and unthinking != frame:
        marks, off = prompts.template.dialect.thinking, text(unthinking.asking)
        asking = "{{ if and $.IsThinkSet (not $.Think) }}" + off + "{{ else }}" + asking + "{{ end }}"
        # Ollama finds the tags of a thought in the plain text around .Thinking.
        thought = "{{ if and $last .Thinking }}" + marks.write("{{ .Thinking }}") + "{{ end }}"
    before_system, before_user = (text(x.removeprefix(added_bos)) for x in (frame.before_system, frame.before_user))
    lines = [
        "{{- if .System }}" + before_system + "{{ .System }}" + text(frame.system_user),
        "{{- else }}" + before_user + "{{ end }}",
        "{{- range $i, $_ := .Messages }}",
        "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if eq .Role "assistant" }}' + thought + "{{ .Content }}",
        "  {{- if not $last }}" + text(frame.assistant_user) + "{{ end }}",
        '{{- else if ne .Role "system" }}{{ .Content }}',
        "  {{- if $last }}" + asking + "{{ else }}" + text(frame.user_assistant) + "{{ end }}",
        "{{- end }}",
        "{{- end }}",
    ]
    return "\n".join(lines)


def _quoted(text: str) -> str | None:
    """None if no Modelfile can hold it: the format has no escapes, and Ollama drops characters that don't print."""
    is_safe = '"""' not in text and all(char.isprintable() or char in "\n\r\t" for char in text)
    return f'"""{text}"""' if is_safe else None


def _literal(text: str) -> str:
    """A quoted string on one printable line, as both Go and llama.cpp's grammars read it."""
    return '"' + "".join(_ESCAPES.get(x, x if x.isprintable() else f"\\U{ord(x):08x}") for x in text) + '"'
