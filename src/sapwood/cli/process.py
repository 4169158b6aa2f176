"""Start-up and exit handling shared by Sapwood's commands: logging, `.env`, error messages and exit codes."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from sapwood.core.errors import InputError, SapwoodError
from sapwood.net.keys import load_env_file
from sapwood.system.secrets import remember_secrets_in
from sapwood.system.signals import interruptible
from sapwood.system.streams import guard_streams


class _TerminalHandler(logging.Handler):
    """Prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from sapwood.cli.terminal import err  # not at the top: `--help` needs no rich

        label, style = ("note", "dim") if record.levelno == logging.INFO else ("warning", "yellow")
        err.print(f"{getattr(record, 'label', label)}: {self.format(record)}", style=style)


@contextmanager
def as_command() -> Iterator[None]:
    """Exits with 0 when done, 2 when the user's input is wrong, and 1 for anything else."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a reply may hold characters that the terminal lacks
    logging.getLogger("sapwood").addHandler(_TerminalHandler())
    logging.getLogger("sapwood").setLevel(logging.INFO)
    try:
        try:
            load_env_file()
        finally:  # the guard needs the secrets of .env, and an error about that file needs the guard
            remember_secrets_in([sys.argv, dict(argument.partition("=")[::2] for argument in sys.argv)])
            guard_streams()
        with interruptible():
            yield
    except typer.Exit as stop:
        sys.exit(stop.exit_code)
    except KeyboardInterrupt:
        sys.exit("Stopped.")
    except (SapwoodError, OSError) as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
