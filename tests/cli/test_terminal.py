"""Whatever a command prints, and by whatever means, its text can't drive the terminal and holds no secret."""

import io
import json
import re
import subprocess
import sys

from rich.progress import Progress
from rich.table import Table

from sapwood.cli.terminal import _PlainConsole
from sapwood.system.secrets import remember_secrets
from sapwood.system.streams import GuardedStream, guard_streams

HOSTILE = "a\x1b]52;c;QQ==\x07b\x1b[2Jc\x9b1Ad\re\u202ef\x1b]8;;http://x\x1b\\g\x08"
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


def sapwood(folder, *arguments):
    done = subprocess.run([sys.executable, "-m", "sapwood", *arguments], cwd=folder, capture_output=True, timeout=120)
    return done.stdout.decode(), done.stderr.decode()


def test_a_preview_is_lossless_json_with_no_control_in_it(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": HOSTILE, "answer": "\x7f\x85z"}))
    (tmp_path / "a.yaml").write_text("env: {name: dataset, path: rows.jsonl, holdout: 0}")
    shown, _ = sapwood(tmp_path, "preview", "a.yaml")
    assert not CONTROLS.search(shown)
    assert json.dumps(HOSTILE) in json.dumps(json.loads(shown))


def test_prints_logs_and_an_uncaught_traceback_are_all_cleaned(tmp_path):
    (tmp_path / "broken.py").write_text(
        "import logging, warnings\n"
        "def env(*, note: str, token: str):\n"
        "    for say in print, warnings.warn, logging.error, logging.getLogger('sapwood').error:\n"
        "        say(note + token)\n"
        "    raise KeyError(note, token)\n"
    )
    (tmp_path / "a.yaml").write_text(json.dumps({"env": {"name": "broken.py:env", "note": HOSTILE}}))
    shown = "".join(sapwood(tmp_path, "preview", "a.yaml", "env.token=t0ken-on-the-line"))
    assert "KeyError" in shown and shown.count("[hidden]") >= 5
    assert "t0ken" not in shown and not CONTROLS.search(shown)


def test_a_console_writes_its_own_styles_and_nothing_else(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", sys.stdout)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    guard_streams()
    remember_secrets(["wrapped-over-two-lines"])
    console, table = _PlainConsole(stderr=True), Table(HOSTILE, width=16)
    table.add_row("wrapped-over-two-lines")
    console.print(table)
    with Progress(console=console):
        print(HOSTILE, "wrapped-over-two-lines")
    assert "\x1b[1m" in screen.getvalue() and "wrapped" not in screen.getvalue()
    own = r"\x1b\[(\d*m|\?25[hl])|\r\x1b\[2K"
    assert not CONTROLS.search(re.sub(own, "", screen.getvalue()))


def test_a_library_keeps_its_progress_bar_and_loses_its_colours():
    stream = GuardedStream(screen := io.StringIO(), has_progress_bars=True)
    for text in ("\r 10%", "\x1b[A", "\x1b[36m(worker)\x1b[0m a\rb\r\n"):
        stream.write(text)
    assert screen.getvalue() == "\r 10%\x1b[A(worker) a\\u000db\n"
