"""Output shared by the commands: consoles that show text as text, and formats for numbers, paths and commands."""

import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.segment import Segment
from rich.text import Text

from sapwood.system.secrets import hide_secrets
from sapwood.system.streams import plain, unguarded

if TYPE_CHECKING:
    from sapwood.runs.diagnosis import Finding


class _PlainConsole(Console):
    """Styles are the only escape codes that it writes. Text is cleaned before layout, which could split a secret."""

    def __init__(self, stderr: bool) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=stderr)

    @property
    def file(self) -> IO[str]:
        return unguarded(super().file)

    @file.setter
    def file(self, file: IO[str]) -> None:
        self._file = file

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(plain(hide_secrets(text)), **options)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        if isinstance(renderable, Text):  # such as what other code prints while a progress bar is up
            renderable = renderable.copy()
            renderable.plain = plain(hide_secrets(renderable.plain))
            renderable.spans = [span for span in renderable.spans if not getattr(span.style, "link", None)]
        return super().render(renderable, options)


out, err = _PlainConsole(stderr=False), _PlainConsole(stderr=True)


def print_findings(findings: Sequence["Finding"]) -> None:
    for finding in findings:
        out.print(f"\n{finding.title}", style="bold yellow")
        out.print(Padding(f"{finding.evidence}\n{finding.advice}", (0, 0, 0, 2), expand=False))


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def command(*arguments: str) -> str:
    """A command that works when pasted, even where the virtual environment is not active."""
    script = Path(sys.executable).with_name("sapwood")
    on_path = shutil.which("sapwood") or not script.exists()
    return shlex.join(["sapwood" if on_path else short_path(script), *arguments])
