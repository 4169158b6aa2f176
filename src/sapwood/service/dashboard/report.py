"""`report.html`: a run's overview and a few of its groups, in one file that needs nothing else."""

import base64
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from sapwood.core.errors import InputError
from sapwood.runs.rollouts import Kind
from sapwood.runs.run_folder import Run
from sapwood.service.dashboard import assets
from sapwood.service.dashboard.catalog import Entry
from sapwood.service.dashboard.episodes import Json, group
from sapwood.service.dashboard.overview import overview
from sapwood.system.files import write_atomically

GROUPS = 4


def write_report(folder: Path) -> Path:
    run = Run(folder)
    since = run.identity().comparable_from
    shown = overview(Entry(folder.resolve().name, run))
    if shown["error"]:
        raise InputError(shown["error"])
    shown["gifs"] = {step: shown["gifs"][step][:2] for step in _ends(sorted(shown["gifs"]))}
    gifs = {
        f"{step}/{number}": "data:image/gif;base64,"
        + base64.b64encode(run.gif_path(step, number).read_bytes()).decode()
        for step, numbers in shown["gifs"].items()
        for number in numbers
    }
    evaluated, trained = (
        _ends([step for step in run.rollouts.steps("eval") if step >= since]),
        run.rollouts.steps("train")[-1:],
    )
    samples = {"held_out": list(_groups(run, "eval", evaluated)), "training": list(_groups(run, "train", trained))}
    data = json.dumps({"run": shown, "gifs": gifs, **samples}).replace("<", "\\u003c")  # so no text can end the tag
    scripts = [assets.library_path().read_text("utf-8"), assets.script("report")]
    hashes = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(x.encode()).digest()).decode()}'" for x in scripts)
    head = f'<meta http-equiv="Content-Security-Policy" content="{assets.POLICY}; script-src {hashes}">'
    tags = f'<script id="data" type="application/json">{data}</script>' + "".join(
        f"<script>{x}</script>" for x in scripts
    )
    write_atomically(path := folder / "report.html", assets.page(head, tags))
    return path


def _ends(steps: list[int]) -> list[int]:
    return sorted({*steps[:1], *steps[-1:]})


def _groups(run: Run, kind: Kind, steps: list[int]) -> Iterator[list[Json]]:
    """The first few, whatever their scores, each at every one of these steps."""
    spoken = {step: {e["group"] for e in run.rollouts.read(step, kind) if e["calls"]} for step in steps}
    for number in sorted(set().union(*spoken.values()))[:GROUPS]:
        yield [group(run, kind, step, number) for step in steps if number in spoken[step]]
