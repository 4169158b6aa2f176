"""How long each view of the dashboard takes to open, on a real run repeated to 10,000 steps of 10 episodes."""

import argparse
import gzip
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from sapwood.runs.run_folder import Run
from sapwood.service.dashboard.html_page import write_report
from sapwood.system.files import write_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from browser import chromium
from servers import SAPWOOD, server

STEPS, EPISODES, TASKS, ROUNDS = 10_000, 10, 500, 3
DONE = ".more :text-matches('in all|newest first|matches')"
VIEWS = {
    "the list of runs": ("", "tbody tr"),
    "a run": ("run?id=a", ".chart:last-child canvas[width]"),
    "two runs compared": ("compare?id=a&id=b", ".chart:last-child canvas[width]"),
    "episodes": ("episodes?id=a", DONE),
    "the worst episodes of a step": ("episodes?id=a&step=5000&sort=worst", DONE),
    "the worst episodes of all": ("episodes?id=a&sort=worst", DONE),
    "a group": ("group?id=a&kind=train&step=5000&group=0", ".episode"),
    "one task across steps": ("task?id=a&task=7", DONE),
    "a search that finds nothing": ("episodes?id=a&q=zebra", DONE),
    "a filter that finds nothing": ("episodes?id=a&min=99", DONE),
}


def lengthen(real: Run, folder: Path) -> None:
    shutil.copytree(real.folder, folder, ignore=shutil.ignore_patterns("checkpoints", "step_*_train*"))
    lines, rows = real.metrics(), real.evaluations()
    text = "".join(json.dumps(lines[step % len(lines)] | {"step": step + 1}) + "\n" for step in range(STEPS))
    (folder / "metrics.jsonl").write_text(text + '{"step": 10001, "rew')
    evaluations = [rows[step % len(rows)] | {"global_step": step} for step in range(0, STEPS + 1, 10)]
    write_table(folder / "eval/inline_eval.csv", evaluations)
    batches = [real.rollouts.read(step, "train")[:EPISODES] for step in real.rollouts.steps("train")]
    for step in range(1, STEPS + 1):
        own = {"step": step, "group": 0, "task": step % TASKS}
        text = "".join(json.dumps(episode | own) + "\n" for episode in batches[step % len(batches)])
        (folder / f"rollouts/step_{step:06d}_train.jsonl.gz").write_bytes(gzip.compress(text.encode()))


def timed(browser, url: str, last: str) -> tuple[float, float]:
    """With an empty cache: until the view shows, and until it is whole."""
    with browser.new_context(viewport={"width": 1366, "height": 768}) as context:
        page = context.new_page()
        began = time.perf_counter()
        page.goto(url, wait_until="commit")
        page.wait_for_selector("main > :not([aria-busy=true])")
        shown = time.perf_counter() - began
        page.wait_for_selector(last)
        return shown, time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Run, help="a language model's run, such as the quickstart's")
    real = parser.parse_args().run
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        for run in "ab":
            lengthen(real, Path(name, run))
        report = write_report(Path(name, "a")).as_uri()
        print("| view | seconds to open (slowest) | to finish |\n|---|---|---|")
        for view, (fragment, last) in (VIEWS | {"the report": (None, ".episode")}).items():
            times = []
            for _ in range(ROUNDS):
                with server([*SAPWOOD, "ui", name, "--port", 0]) as ui:  # a new one, which has read nothing yet
                    times.append(timed(browser, report if fragment is None else f"{ui.url}#/{fragment}", last))
            shown, whole = zip(*times, strict=True)
            print(f"| {view} | {median(shown):.2f} ({max(shown):.2f}) | {median(whole):.2f} |", flush=True)
