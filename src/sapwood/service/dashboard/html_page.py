"""The dashboard's page: its files as they are served, and as `report.html`, with a run's data inlined."""

import base64
import hashlib
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

from sapwood.config.loading import map_text
from sapwood.core.errors import InputError
from sapwood.runs.local_paths import PathShortener
from sapwood.runs.rollouts import Kind
from sapwood.runs.run_folder import Run
from sapwood.service.dashboard.episodes import Json, group
from sapwood.service.dashboard.mistakes import mistakes
from sapwood.service.dashboard.overview import Entry, overview
from sapwood.system.files import write_atomically
from sapwood.system.secrets import json_without_secrets, remember_secrets_in, secret_hider

_PAGE = Path(__file__).with_name("page")
_SHARED = ("dom", "charts", "mistakes", "run", "group")
POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src 'self' data: blob:; base-uri 'none'; form-action 'none'"
)
"""The Content-Security-Policy. Only the page's own scripts are added, so markup in a model's reply can't run."""


def library_path() -> Path:
    """The path of Chart.js, chosen for its size: Plotly's script alone takes over 2 s to start on a slow machine."""
    return Path(str(distribution("chartkick").locate_file("chartkick/django/static/chartkick/Chart.bundle.js")))


def script(*names: str) -> str:
    return "\n".join(['"use strict";', *((_PAGE / f"{name}.js").read_text("utf-8") for name in (*_SHARED, *names))])


def page(head: str, scripts: str) -> str:
    shell = (_PAGE / "index.html").read_text("utf-8")
    top, middle, bottom = shell.split("<!-- slot -->")
    return f"{top}{head}<style>{(_PAGE / 'style.css').read_text('utf-8')}</style>{middle}{scripts}{bottom}"


GROUPS, UNSOLVED = 4, 20


def write_report(folder: Path) -> Path:
    run = Run(folder)
    since = run.provenance().latest.evaluated_from
    shown = overview(Entry(folder.resolve().name, run))
    if shown["state"] == "unreadable":
        raise InputError(shown["error"])
    shown["gifs"] = {step: shown["gifs"][step][:2] for step in _ends(sorted(shown["gifs"]))}
    files = {f"{step}/{n}": run.gif_path(step, n) for step, numbers in shown["gifs"].items() for n in numbers}
    gifs = {key: f"data:image/gif;base64,{base64.b64encode(x.read_bytes()).decode()}" for key, x in files.items()}
    evaluated = _ends([step for step in run.rollouts.steps("eval") if step >= since])
    trained = run.rollouts.steps("train")[-1:]
    samples = {"held_out": list(_groups(run, "eval", evaluated)), "training": list(_groups(run, "train", trained))}
    remember_secrets_in(run.saved_config())
    _make_shareable(shown, [each for tasks in samples.values() for groups in tasks for each in groups])
    parts = {"run": shown, "gifs": gifs, "mistakes": mistakes(run, UNSOLVED)}
    data = json_without_secrets(parts | samples, secret_hider())
    data = data.replace("<", "\\u003c")  # so that no text can end the tag
    scripts = [library_path().read_text("utf-8"), script("report")]
    hashes = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(x.encode()).digest()).decode()}'" for x in scripts)
    head = f'<meta http-equiv="Content-Security-Policy" content="{POLICY}; script-src {hashes}">'
    tags = f'<script id="data" type="application/json">{data}</script>'
    tags += "".join(f"<script>{code}</script>" for code in scripts)
    write_atomically(path := folder / "report.html", page(head, tags))
    return path


def _make_shareable(shown: Json, groups: list[Json]) -> None:
    """Shortens paths in settings, errors and notes, but not in what a task or a model said."""
    paths, hide = PathShortener(shown["config"].get("output_dir", "")), secret_hider()
    shown["config"] = {key: paths.in_setting(key, text) for key, text in shown["config"].items()}
    for key in ("env", "model"):
        shown[key] = paths.in_setting(key, shown[key])
    for key in ("error", "headline", "notes", "breaks", "findings"):
        shown[key] = map_text(shown[key], lambda _, text: paths.in_message(text))
    for each in groups:
        for episode in each["episodes"]:
            said = [each["answer"], *(turn["text"] for turn in each["opening"] + episode["turns"])]
            episode["detail"] = paths.in_message(episode["detail"], keep="\n".join(said))
            for turn in episode["turns"]:
                if "tokens" in turn and hide(turn["text"]) != turn["text"]:  # split into tokens, a secret isn't found
                    turn["tokens"] = [(turn["text"], None)]


def _ends(steps: list[int]) -> list[int]:
    return sorted({*steps[:1], *steps[-1:]})


def _groups(run: Run, kind: Kind, steps: list[int]) -> Iterator[list[Json]]:
    """The first `GROUPS` groups that have model calls or errors, whatever their scores, each at all of `steps`."""
    found = {step: {e["group"] for e in run.rollouts.read(step, kind) if e["calls"] or e["failure"]} for step in steps}
    for number in sorted(set().union(*found.values()))[:GROUPS]:
        yield [group(run, kind, step, number) for step in steps if number in found[step]]
