"""Writes docs/reference/cli.md, and the keys in docs/reference/configuration.md, from the code: make docs"""

import ast
import inspect
import json
import os
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import typer

from sapwood.cli.main import app
from sapwood.config.base import Section
from sapwood.config.choice import Choice
from sapwood.config.schema import Config

DOCS = Path(__file__).resolve().parents[1] / "docs" / "reference"
CLI_OPENING = """# Commands

`make docs` writes this page from the code. The exit status is 0 when done, 2 when the input is wrong, and 1 for
anything else, a stop by signal included.

Text from a file, a model or a server can't drive the terminal. A control character, or one that
overrides the direction of text, is printed as `\\u001b` and the like, which in JSON output is the same value.
[Secrets](configuration.md#secrets) are masked.
"""
KEYS_OPENING = "## Keys\n\n`make docs` writes this table from the code.\n\n| key | default | meaning |\n|---|---|---|\n"


def commands(group: Any = None, prefix: str = "sapwood") -> Iterator[tuple[str, Any]]:
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def parameters(command: Any) -> list[Any]:
    return [parameter for parameter in command.params if not getattr(parameter, "hidden", False)]


def written(parameter: Any) -> str:
    """As it is typed."""
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper()
    return f"{parameter.opts[0]} {parameter.metavar or ''}".strip()


def cli_page() -> str:
    page = CLI_OPENING
    for name, command in commands():
        arguments = [written(each) for each in parameters(command) if each.param_type_name == "argument"]
        page += f"\n## {name}\n\n`{' '.join([name, *arguments])}`\n\n{command.help}\n"
        if described := [each for each in parameters(command) if each.help]:
            page += "\n| | default | |\n|---|---|---|\n"
        for each in described:
            default = "" if each.default is None or each.default is False or each.required else _shown(each.default)
            page += f"| `{written(each)}` | {default} | {each.help} |\n"
    return page


def _shown(value: Any) -> str:
    if isinstance(value, Choice):
        return f"`{value.name}`"
    if isinstance(value, str | Path):
        return f"`{value}`"
    if value is None or value in ((), {}):
        return "none"
    return f"{value:g}" if isinstance(value, float) else json.dumps(value)


def _docstrings(section: type[Section]) -> dict[str, str]:
    pairs = pairwise(ast.parse(inspect.getsource(section)).body[0].body)
    documented = ((a, b) for a, b in pairs if isinstance(a, ast.AnnAssign) and isinstance(b, ast.Expr))
    return {field.target.id: _linked(" ".join(text.value.value.split())) for field, text in documented}


def _linked(text: str) -> str:
    """A docstring links to a page by its file name alone."""
    return re.sub(
        r"\]\(([\w-]+\.md)", lambda link: f"]({os.path.relpath(next(DOCS.parent.rglob(link[1])), DOCS)}", text
    )


def key_rows(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    """A key with no docstring must be a section, whose own keys are then listed."""
    meanings = _docstrings(section)
    for name, field in section.model_fields.items():
        if name in meanings:
            default = "required" if field.is_required() else _shown(field.get_default(call_default_factory=True))
            yield f"| `{prefix}{name}` | {default} | {meanings[name]} |\n"
            continue
        kind = (get_args(field.annotation) or [field.annotation])[0]
        if not (isinstance(kind, type) and issubclass(kind, Section)):
            raise SystemExit(f"{prefix}{name} needs a docstring")
        yield from key_rows(kind, f"{prefix}{name}.")


def pages() -> dict[Path, str]:
    opening = (DOCS / "configuration.md").read_text().partition("## Keys\n")[0]
    return {DOCS / "cli.md": cli_page(), DOCS / "configuration.md": opening + KEYS_OPENING + "".join(key_rows())}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
