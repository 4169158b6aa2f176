"""The rollout browser's data: episodes that match a filter, and one group laid out as turns."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from sapwood.chat.calls.call_format import FALLBACK
from sapwood.core.errors import NotFoundError
from sapwood.core.records import Message
from sapwood.runs.rollouts import Kind
from sapwood.runs.run_folder import Run

Json = dict[str, Any]
PAGE = 50
SCAN_SECONDS = 0.4
"""A search returns what it has found after this long, and the page then requests the rest."""
EXCERPT = 240
_SCORES = ("step", "group", "task", "role", "reward", "advantage", "masked", "failure")
_ONLY: dict[str, Callable[[Json], object]] = {
    "": lambda episode: True,
    "failed": lambda episode: episode["failure"],
    "cut_off": lambda episode: any(call["stop_reason"] == "length" for call in episode["calls"]),
    "masked": lambda episode: episode["masked"],
    "above": lambda episode: (episode["advantage"] or 0) > 0,
    "below": lambda episode: (episode["advantage"] or 0) < 0,
}


class Filter(BaseModel):
    id: str
    kind: Kind = "train"
    step: int | None = None
    task: int | None = None
    q: str = ""
    min: float | None = None
    max: float | None = None
    only: Literal["", "failed", "cut_off", "masked", "above", "below"] = ""
    from_step: int | None = None
    from_line: int = 0

    def required_substrings(self) -> list[bytes]:
        """Lowercase substrings that a matching episode's JSON must contain, so that most lines need no parsing."""
        words = [json.dumps(self.q.lower())[1:-1]] if self.q.isascii() else []
        return [needle.encode() for needle in words + ([] if self.task is None else [f'"task": {self.task},'])]

    def matches(self, episode: Json) -> bool:
        reward, query = episode["reward"], self.q.lower()
        return bool(
            self.task in (None, episode["task"])
            and (self.min is None or (reward is not None and reward >= self.min))
            and (self.max is None or (reward is not None and reward <= self.max))
            and _ONLY[self.only](episode)
            and (not query or any(query in text.lower() for text in _texts(episode)))
        )


def _texts(episode: Json) -> Iterator[str]:
    yield episode["detail"]
    for call in episode["calls"]:
        yield call["text"]
        yield from map(_content, call["messages"])


def search(run: Run, wanted: Filter) -> Json:
    """One page of matching episodes, newest first. `next` is the next page's cursor, or None after the last batch."""
    deadline, needles = time.monotonic() + SCAN_SECONDS, wanted.required_substrings()
    found: list[Json] = []
    steps = [step for step in reversed(run.rollouts.steps(wanted.kind)) if wanted.step in (None, step)]
    for step in steps:
        if wanted.from_step is not None and step > wanted.from_step:
            continue
        first = wanted.from_line if step == wanted.from_step else 0
        for number, line in enumerate(run.rollouts.lines(step, wanted.kind)[first:], first):
            if all(needle in line.lower() for needle in needles) and wanted.matches(episode := json.loads(line)):
                if len(found) == PAGE:
                    return {"episodes": found, "next": {"from_step": step, "from_line": number}}
                found.append(_row(episode))
        if time.monotonic() > deadline:
            return {"episodes": found, "next": {"from_step": step - 1, "from_line": 0}}
    return {"episodes": found, "next": None}


def _row(episode: Json) -> Json:
    calls = episode["calls"]
    asked = _content(calls[0]["messages"][-1]) if calls and calls[0]["messages"] else ""
    return {key: episode[key] for key in _SCORES} | {
        "prompt": asked if len(asked) <= EXCERPT else "…" + asked[-EXCERPT:],
        "reply": calls[-1]["text"][:EXCERPT] if calls else "",
        "metrics": episode["metrics"],
        "cut_off": _ONLY["cut_off"](episode),
    }


def group(run: Run, kind: Kind, step: int, number: int) -> Json:
    batch = run.rollouts.read(step, kind)
    numbers = sorted({episode["group"] for episode in batch})
    if number not in numbers:
        raise NotFoundError(f"step {step} has no {kind} group {number}. Old ones are dropped past rollouts.max_mb.")
    members = [(place, episode) for place, episode in enumerate(batch) if episode["group"] == number]
    chats = [_turns(episode["calls"]) for _, episode in members]
    shared = 0
    while all(
        shared < len(chat) and "tokens" not in chat[shared] and chat[shared] == chats[0][shared] for chat in chats
    ):
        shared += 1
    gifs = run.gifs().get(step, []) if kind == "eval" else []
    episodes = [
        {key: episode[key] for key in (*_SCORES, "metrics", "kl", "detail")}
        | {"turns": chat[shared:], "gif": place if place in gifs else None}
        for (place, episode), chat in zip(members, chats, strict=True)
    ]
    place = {"kind": kind, "step": step, "group": number}
    return {**place, "groups": numbers, "opening": chats[0][:shared], "episodes": episodes}


def _turns(calls: Sequence[Json]) -> list[Json]:
    """Each call holds its whole chat. Where it continues the call before, only what is new is shown."""
    turns: list[Json] = []
    before: list[Message] = []
    for call in calls:
        messages, known = call["messages"], len(before)
        if turns and messages[:known] == before and len(messages) > known and messages[known]["role"] == "assistant":
            turns[-1]["calls"] = _tool_calls(messages[known]) or turns[-1]["calls"]
            messages = messages[known + 1 :]
        turns += [{"role": each["role"], "text": _content(each), "calls": _tool_calls(each)} for each in messages]
        made = [{"name": each.name, "arguments": each.arguments} for each in FALLBACK.read(call["text"])[1]]
        reply = {"role": "assistant", "text": call["text"], "tokens": _tokens(call), "calls": made}
        turns.append(reply | {"reward": call["reward"], "cut_off": call["stop_reason"] == "length"})
        before = call["messages"]
    return turns


def _tokens(call: Json) -> list[tuple[str, float | None]]:
    """Each token's span of the text, with its log-prob. Stop tokens have an empty span."""
    text, tokens, start = call["text"], [], 0
    for width, logprob in zip(call["widths"], call["logprobs"], strict=False):
        tokens.append((text[start : start + width], logprob))
        start += width
    return tokens + ([(text[start:], None)] if text[start:] else [])


def _tool_calls(message: Message) -> list[Json]:
    functions = (call.get("function", call) for call in message.get("tool_calls") or ())
    return [{"name": str(each.get("name")), "arguments": _as_text(each.get("arguments"))} for each in functions]


def _content(message: Message) -> str:
    images = message.get("images")
    return " ".join([*map(str, images if isinstance(images, list) else ()), _as_text(message.get("content") or "")])


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
