"""What a notebook shows: a progress bar while a run trains, and then its account. It is plain HTML, with no widgets."""

import base64
import html
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from sapwood.config.python_objects import objects_to_pass, references_in
from sapwood.config.schema import Config
from sapwood.runs.account import Account
from sapwood.runs.excerpts import Table
from sapwood.runs.pace import Pace
from sapwood.runs.reports import OnStep, StepMetrics
from sapwood.runs.run_folder import Run
from sapwood.runs.summary import summary_tables
from sapwood.system.secrets import hide_secrets
from sapwood.system.streams import plain

TABLE_WIDTH = 150
"""In characters."""


@contextmanager
def showing_progress(config: Config, run: Run, on_step: OnStep | None) -> Iterator[OnStep | None]:
    """Yields what to call after each step, which outside a notebook is `on_step` itself."""
    ipython = sys.modules.get("IPython")  # a kernel has imported it
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        yield on_step
        return
    pace, total, start = Pace(config), config.total_steps, run.saved_step()

    def bar(status: str) -> dict[str, str]:
        step = pace.step or start
        text = f"step {step}/{total}  {status}"
        drawn = f'<progress value="{step}" max="{total}" style="width: 16em; vertical-align: middle"></progress>'
        return {"text/plain": text, "text/html": _block(f"{drawn} {_text(text)}")}

    shown = ipython.display.display(bar(pace.status), raw=True, display_id=True)

    def show_step(metrics: StepMetrics) -> None:
        pace.record(metrics)
        shown.update(bar(pace.status), raw=True)
        if on_step:
            on_step(metrics)

    try:
        yield show_step
    except BaseException as error:
        ended = "Stopped" if isinstance(error, KeyboardInterrupt) else "Failed"
        saved = f", with step {run.saved_step()} saved. To go on: {_resume_call(run)}" if run.saved_step() else "."
        shown.update(bar(ended + saved), raw=True)
        raise
    shown.update(bar("Finished."), raw=True)


def _resume_call(run: Run) -> str:
    references = dict(references_in(run.saved_config()))
    return f"sapwood.resume({str(run.folder)!r}{f', {objects_to_pass(references)}' if references else ''})"


def run_html(run: Run) -> str:
    from sapwood.runs.plot import reward_png  # not at the top: matplotlib is slow to import

    account = Account.of(run)
    parts = [f"<p><b>{_text(account.headline)}</b> <code>{_text(str(run.folder))}</code></p>"]
    if account.error:
        parts.append(f"<pre>{_text(account.error)}</pre>")
    if account.step or account.scores:
        picture = base64.b64encode(reward_png(run, account)).decode()
        parts.append(f'<img src="data:image/png;base64,{picture}" alt="The reward at each step" width="640">')
    blocks = summary_tables(run, account, TABLE_WIDTH)
    parts += (f"<p>{_text(block)}</p>" if isinstance(block, str) else _table(block) for block in blocks)
    parts += (f"<p><b>{_text(x.title)}</b><br>{_text(x.evidence)}<br>{_text(x.advice)}</p>" for x in account.findings)
    parts += (f"<p>{_text(note)}</p>" for note in account.notes)
    return _block("".join(parts))


def _table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        style = "text-align: left; padding: 0.2em 0.8em; white-space: pre-wrap"
        return "<tr>" + "".join(f'<{tag} style="{style}">{_text(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in table[1:])
    return f'<table style="margin: 1em 0"><thead>{row(table[0], "th")}</thead><tbody>{body}</tbody></table>'


def _block(content: str) -> str:
    """The classes keep Jupyter from typesetting the text between two dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def _text(text: str) -> str:
    return html.escape(plain(hide_secrets(text)))
