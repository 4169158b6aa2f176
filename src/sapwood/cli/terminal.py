"""Output shared by the commands: consoles that don't interpret markup, and formats for numbers, paths and commands."""

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.padding import Padding

from sapwood.chat.calls.call_format import FALLBACK
from sapwood.core.completion import answer_of
from sapwood.core.records import Message

if TYPE_CHECKING:
    from sapwood.runs.diagnosis import Finding

out = Console(markup=False, highlight=False, emoji=False)
err = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def plain(text: str) -> str:
    """Replaces the control characters through which a model's or a file's text could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def excerpt(text: str, length: int) -> str:
    text = plain(" ".join(text.split()))
    return text if len(text) <= length else text[:length] + "…"


def shown_prompt(messages: Sequence[Message]) -> str:
    return excerpt(str(messages[-1]["content"]).strip().rpartition("\n")[2], 60)


def shown_reply(text: str) -> str:
    """A short excerpt of a reply's answer. For a tool call, only the arguments are shown: the rest is boilerplate."""
    text = answer_of(text) or text
    return excerpt(" ".join(made.arguments for made in FALLBACK.read(text)[1]) or text, 80)


def print_findings(findings: Sequence["Finding"]) -> None:
    for finding in findings:
        out.print(f"\n{finding.title}", style="bold yellow")
        out.print(Padding(f"{finding.evidence}\n{finding.advice}", (0, 0, 0, 2), expand=False))


def number(value: float | None, low: float | None = None, high: float | None = None) -> str:
    interval = "" if low is None or high is None else f" ({low:z.2f} to {high:z.2f})"
    return "none" if value is None else f"{value:z.3f}{interval}"


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def command(*arguments: str) -> str:
    """A command that works when pasted, even where the virtual environment is not active."""
    script = Path(sys.executable).with_name("sapwood")
    on_path = shutil.which("sapwood") or not script.exists()
    return shlex.join(["sapwood" if on_path else short_path(script), *arguments])
