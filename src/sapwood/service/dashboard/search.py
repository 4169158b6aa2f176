"""The list of episodes: those that match a filter, sorted and a page at a time, with what the search matched."""

import heapq
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from sapwood.core.completion import answer_of
from sapwood.runs.rollouts import Kind, lines_of
from sapwood.runs.run_folder import Run
from sapwood.service.dashboard.curves import task_history
from sapwood.service.dashboard.episodes import SCORES, Json, content, expected_answer, tool_calls
from sapwood.service.dashboard.overview import Version, account_at

PAGE = 50
SCAN_SECONDS = 0.4
"""A search returns what it has found after this long. The same request then goes on from there."""
HEAD, TAIL, AROUND_MATCH = 60, 120, 60
"""The characters that are shown of a long text. Its end gets more, since a question or an answer is usually there."""
_ONLY: dict[str, Callable[[Json], object]] = {
    "": lambda episode: True,
    "failed": lambda episode: episode["failure"],
    "cut_off": lambda episode: any(call["stop_reason"] == "length" for call in episode["calls"]),
    "masked": lambda episode: episode["masked"],
    "above": lambda episode: (episode["advantage"] or 0) > 0,
    "below": lambda episode: (episode["advantage"] or 0) < 0,
}


@dataclass(slots=True)
class Hit:
    """What sorting needs of an episode that matches. Its `row` is made when a page first shows it."""

    step: int
    line: int
    reward: float | None
    has_failed: bool
    length: float
    role: str | None
    row: Json | None = None


_ORDERS: dict[str, Callable[[Hit], tuple[float, ...]]] = {
    "newest": lambda hit: (),
    "worst": lambda hit: (not hit.has_failed, -math.inf if hit.reward is None else hit.reward),
    "lowest": lambda hit: (math.inf if hit.reward is None else hit.reward,),
    "highest": lambda hit: (math.inf if hit.reward is None else -hit.reward,),
    "longest": lambda hit: (-hit.length,),
}


class Query(BaseModel):
    id: str
    kind: Kind = "train"
    task: int | None = None
    q: str = ""
    min: float | None = None
    max: float | None = None
    only: Literal["", "failed", "cut_off", "masked", "above", "below"] = ""
    step: int | None = None
    until: int | None = None
    """The last step to list, so that a live run's new episodes don't shift the page that is being read."""
    sort: Literal["newest", "worst", "lowest", "highest", "longest"] = "newest"
    page: Annotated[int, Field(ge=1)] = 1

    def required_substrings(self) -> list[bytes]:
        """Lowercase substrings that a matching episode's JSON must contain, so that most lines need no parsing."""
        words = [json.dumps(self.q.lower())[1:-1]] if self.q and self.q.isascii() else []
        return [needle.encode() for needle in words + ([] if self.task is None else [f'"task": {self.task},'])]

    def matches(self, episode: Json) -> bool:
        reward = episode["reward"]
        return bool(
            self.task in (None, episode["task"])
            and (self.min is None or (reward is not None and reward >= self.min))
            and (self.max is None or (reward is not None and reward <= self.max))
            and _ONLY[self.only](episode)
            and (not self.q or _match(episode, self.q))
        )


def search(run: Run, query: Query) -> Json:
    """One page of matches. Until `searching`, the step that is to be read next, is None, it is the page so far."""
    kept, until = run.rollouts.files(query.kind), math.inf if query.until is None else query.until
    files = {step: kept[step] for step in sorted(kept, reverse=True) if query.step in (None, step) and step <= until}
    end, hits, searching, total = query.page * PAGE, list[Hit](), None, None
    for step, found in _hits_by_step(run, query, files):
        if found is None:
            searching = step
            break
        if len(hits) > end and query.sort == "newest" and query.task is None:  # older steps can't change this page
            break
        hits += found
    else:
        total = len(hits)
    shown = heapq.nsmallest(end, hits, key=_ORDERS[query.sort])[end - PAGE :]
    return {
        "episodes": _rows(run, query, shown),
        "first": end - PAGE + 1,
        "total": total,
        "has_more": len(hits) > end,
        "searching": searching,
        "is_kept": bool(files),
        "latest": max(kept, default=None),
        "history": None
        if query.task is None
        else task_history(account_at(Version.of(run)), query.kind, _rewards(hits)),
    }


@lru_cache(maxsize=8)
def _already_read(folder: Path, criteria: str) -> dict[int, tuple[int, list[Hit]]]:
    """Each step's hits, with its file's mtime. A resume can write a step again."""
    return {}


def _hits_by_step(
    run: Run, query: Query, files: Mapping[int, os.DirEntry[str]]
) -> Iterator[tuple[int, list[Hit] | None]]:
    """Gives None for a step that there is no time left to read."""
    read = _already_read(run.folder, query.model_dump_json(exclude={"step", "until", "sort", "page"}))
    needles, spent = query.required_substrings(), 0.0
    for step, file in files.items():
        with suppress(FileNotFoundError):  # training has just dropped it
            written = file.stat().st_mtime_ns
            if step not in read or read[step][0] != written:
                if spent > SCAN_SECONDS:
                    yield step, None
                    return
                began = time.monotonic()
                read[step] = written, list(_scan(lines_of(file), query, step, needles))
                spent += time.monotonic() - began
            yield step, read[step][1]


def _scan(lines: Sequence[bytes], query: Query, step: int, needles: Sequence[bytes]) -> Iterator[Hit]:
    for number, line in enumerate(lines):
        if all(needle in line.lower() for needle in needles) and query.matches(episode := json.loads(line)):
            yield Hit(step, number, episode["reward"], bool(episode["failure"]), _length(episode), episode["role"])


def _length(episode: Json) -> float:
    """In tokens, or in a simulator's steps."""
    calls = episode["calls"]
    return sum(len(call["tokens"]) for call in calls) if calls else episode["metrics"].get("length", 0)


def _rows(run: Run, query: Query, hits: Sequence[Hit]) -> list[Json]:
    unread = sorted((hit for hit in hits if hit.row is None), key=lambda hit: hit.step)
    for step, same in groupby(unread, lambda hit: hit.step):
        lines = run.rollouts.lines(step, query.kind)
        for hit in same:
            if hit.line < len(lines):  # training may have dropped the step since
                hit.row = _row(json.loads(lines[hit.line]), query.q) | {"line": hit.line, "length": hit.length}
    return [hit.row for hit in hits if hit.row]


def _row(episode: Json, q: str) -> Json:
    calls = episode["calls"]
    reply = calls[-1]["text"] if calls else ""
    return {key: episode[key] for key in SCORES} | {
        "prompt": _excerpt(content(calls[0]["messages"][-1])) if calls and calls[0]["messages"] else "",
        "reply": _excerpt(answer_of(reply) or reply),
        "answer": _excerpt(expected_answer(episode)),
        "error": _excerpt(episode["detail"].strip().rpartition("\n")[2]) if episode["failure"] else "",
        "match": _match(episode, q) if q else None,
        "metrics": episode["metrics"],
        "cut_off": _ONLY["cut_off"](episode),
    }


def _excerpt(text: str) -> str:
    text = " ".join(text.split())
    if len(text) <= HEAD + TAIL:
        return text
    return re.sub(r" \S{,15}$", "", text[:HEAD]) + " … " + re.sub(r"^\S{,15} ", "", text[-TAIL:])  # at whole words


def _match(episode: Json, q: str) -> Json | None:
    """Where `q` first occurs, whatever its case, and the text around it."""
    pattern = re.compile(re.escape(q), re.IGNORECASE)
    for where, text in _texts(episode):
        if found := pattern.search(text):
            start, end = max(0, found.start() - AROUND_MATCH), found.end() + AROUND_MATCH
            before, after = "…" * (start > 0) + text[start : found.start()], text[found.end() : end]
            return {"where": where, "before": before, "text": found[0], "after": after + "…" * (end < len(text))}
    return None


def _texts(episode: Json) -> Iterator[tuple[str, str]]:
    yield from (("reply", call["text"]) for call in episode["calls"])
    yield "error" if episode["failure"] else "detail", episode["detail"]
    for message in (message for call in episode["calls"] for message in call["messages"]):
        yield f"{message['role']} message", content(message)
        yield from (("tool call", f"{made['name']} {made['arguments']}") for made in tool_calls(message))
    yield "expected answer", expected_answer(episode)


def _rewards(hits: Sequence[Hit]) -> dict[int, list[float]]:
    """The main policy's rewards, by step."""
    rewards: dict[int, list[float]] = {}
    for hit in hits:
        if hit.reward is not None and hit.role is None:
            rewards.setdefault(hit.step, []).append(hit.reward)
    return rewards
