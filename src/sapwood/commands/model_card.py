"""An export's README.md: how to load and prompt the model, what it scored, and the config that trained it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.config.syntax import to_yaml
from sapwood.core.figures import number
from sapwood.runs.export_record import RECORD_FILE, ExportRecord, HeldOutScore, Training, public_name
from sapwood.runs.prompting import Prompting

if TYPE_CHECKING:
    from sapwood.control.policies.pretrained_policy import Exported

CARD_FILE = "README.md"
_FOUR_BITS = 'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")'


@dataclass(frozen=True)
class Loader:
    """How Python loads an export. With none of these, it is an action policy's torch program."""

    auto_class: str | None = None
    """The `transformers` class of a language model, or of its base."""
    base: str | None = None
    """An adapter's base model."""
    is_four_bit: bool = False
    published: "Exported | None" = None
    """An action policy in the format that its base model was published in."""

    def in_short(self, folder: Path) -> str:
        if self.published:
            return self.published.loader.replace("{folder}", repr(str(folder)))
        if self.base:
            how = f", as an {self.auto_class}" * bool(self.auto_class) + f", with {_FOUR_BITS}" * self.is_four_bit
            return f"peft.PeftModel.from_pretrained(base, {str(folder)!r}), where base is {self.base}{how}"
        if self.auto_class:
            return f"transformers.{self.auto_class}.from_pretrained({str(folder)!r})"
        return f"torch.export.load({str(folder / 'policy.pt2')!r}).module()"

    def script(self, folder: str) -> str:
        """For the card, so a local base model has only the last part of its path."""
        if self.published:
            return self.published.code.replace("{folder}", repr(folder))
        base = self.base and public_name(self.base)
        if not self.auto_class:
            line = replace(self, base=base).in_short(Path(folder))
            return f"# {line}" if base else f"import torch\n\npolicy = {line}"
        source, bits = base or folder, f", quantization_config=transformers.{_FOUR_BITS}" * self.is_four_bit
        lines = [
            *["import peft"] * bool(base),
            "import transformers\n",
            f"tokenizer = transformers.AutoTokenizer.from_pretrained({source!r})",
            f"model = transformers.{self.auto_class}.from_pretrained({source!r}{bits})",
            *[f"model = peft.PeftModel.from_pretrained(model, {folder!r})"] * bool(base),
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class Contents:
    """What an export's folder has in it."""

    name: str
    loader: Loader | None
    """None if it has only a GGUF."""
    has_gguf: bool
    has_modelfile: bool
    is_rounded: bool

    @property
    def is_adapter(self) -> bool:
        return bool(self.loader and self.loader.base)


def model_card(record: ExportRecord, contents: Contents) -> str:
    training, base = record.training, record.base_model
    kind = "An action policy" if record.prompting is None else "A LoRA adapter" if contents.is_adapter else "A model"
    source = f" from {_text(base)}" if base else ""
    step = "" if training.step is None else f", as it was at step {training.step}"
    blocks = [
        f"---\n{to_yaml(_front_matter(record, contents))}---",
        f"# {_text(contents.name)}",
        f"{kind} trained{source} with Sapwood{step}. It was exported by Sapwood {version('sapwood')}.",
        *_result(training, contents),
        *_loading(record, contents),
        *(_prompting(record.prompting) if record.prompting else ()),
    ]
    if training.config:
        hidden = "Paths are shortened. Secrets, addresses, commands and the settings of machines and logs are left out."
        blocks += ["## Config", hidden, _code(to_yaml(training.config), "yaml")]
    return "\n\n".join(blocks) + "\n"


def _front_matter(record: ExportRecord, contents: Contents) -> dict[str, Any]:
    is_text, base = record.prompting is not None, record.base_model
    matter: dict[str, Any] = {"pipeline_tag": "text-generation" if is_text else "reinforcement-learning"}
    if contents.loader and (is_text or contents.is_adapter):
        matter["library_name"] = "peft" if contents.is_adapter else "transformers"
    if base and not base.startswith("…"):  # the hub refuses a base_model that is not one of its ids
        matter |= {"base_model": base, "base_model_relation": "adapter" if contents.is_adapter else "finetune"}
    return matter | {"tags": ["sapwood", *["lora"] * contents.is_adapter, *["gguf"] * contents.has_gguf]}


def _result(training: Training, contents: Contents) -> Iterator[str]:
    yield "## Held-out result"
    config, score, gain = training.config or {}, training.score, training.gain
    if score is None:
        yield "None: these weights were not scored on held-out tasks under this config."
    else:
        start = "starting weights" if config.get("model", {}).get("init_from") else "base model"
        rows = [_row(start if "policy" not in config else "starting policy", training.start)] if training.start else []
        header = ["| weights | mean reward (95% interval) | episodes |", "|---|---|---|"]
        yield "\n".join([*header, *rows, _row("this export", score)])
        if gain:
            verdict = "" if gain.low is not None and gain.low > 0 else " That doesn't show an improvement."
            yield f"The change, paired over {gain.tasks} tasks, is {number(gain.mean, gain.low, gain.high)}.{verdict}"
        elif training.start is None and score.step:
            yield "Step 0 was not scored in the same way, so there is nothing to compare this with."
        if config.get("env", {}).get("name") == "supervised":
            yield "The reward is the mean log-prob per token of the demonstrated replies."
        if contents.is_rounded:
            yield "The score is from before the weights were rounded to the base model's dtype."
    yield from map(_text, training.notes)


def _row(name: str, score: HeldOutScore) -> str:
    return f"| {name}, step {score.step} | {number(score.mean, score.low, score.high)} | {score.episodes} |"


def _loading(record: ExportRecord, contents: Contents) -> Iterator[str]:
    yield "## Loading"
    if contents.loader:
        yield _code(contents.loader.script(contents.name), "python")
    if contents.loader and record.prompting:
        yield f"With this folder as `EXPORT`, these commands take the settings below from `{RECORD_FILE}`:"
        commands = ["sapwood chat EXPORT", "sapwood serve --model EXPORT"]
        predict = ["sapwood predict EXPORT rows.csv --out labelled.csv"] if record.prompting.rows else []
        yield _code("\n".join(commands + predict), "sh")
    if contents.has_gguf:
        yield "llama.cpp runs `model.gguf`."
    if contents.has_modelfile:
        yield "For Ollama, run `ollama create NAME` in this folder. The `Modelfile` notes anything that it can't apply."


def _prompting(prompting: Prompting) -> Iterator[str]:
    yield "## Prompting"
    rows = prompting.rows
    if rows is None:
        yield "Its prompts were made by code, which this export doesn't hold."
    elif rows.prompt is None:
        yield "Each row of its data had its own prompt or chat."
    texts = {
        "The system message:": prompting.system,
        "The system message, with each `{column}` filled from a row:": prompting.system_template,
        "The user's message, with each `{column}` filled from a row:": rows and rows.prompt,
    }
    for label, text in texts.items():
        yield from (label, _code(text, "text")) if text else ()
    settings = {
        "choices": prompting.choices and list(prompting.choices),
        "chat_template_kwargs": prompting.chat.template_options or None,
        "thinking_budget": prompting.thinking_budget,
        "max_tokens": prompting.max_tokens,
        "stop": list(prompting.stops) or None,
        "image_column": rows and rows.image,
        "image_size": prompting.image_size,
    }
    if given := {key: value for key, value in settings.items() if value is not None}:
        yield from ("It was trained with these settings:", _code(to_yaml(given), "yaml"))
    if prompting.choices:
        yield "Decoding was constrained to the `choices`. Left to reply freely, the model may score far lower."


def _code(text: str, language: str) -> str:
    """A fenced block that no run of backticks in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    body = text.removesuffix("\n")
    return f"{fence}{language}\n{body}\n{fence}"


def _text(text: str) -> str:
    """One line that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]<>&|~#!$:@]", r"\\\g<0>", " ".join(text.split()))
