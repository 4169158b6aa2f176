"""One group of episodes, laid out as turns."""

import json
from collections.abc import Sequence
from typing import Any

from sapwood.chat.calls.any_format import calls_in
from sapwood.core.errors import NotFoundError
from sapwood.core.records import Message
from sapwood.runs.rollouts import Kind
from sapwood.runs.run_folder import Run

Json = dict[str, Any]
SCORES = ("step", "group", "task", "role", "reward", "advantage", "masked", "failure")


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
        {key: episode[key] for key in (*SCORES, "metrics", "kl", "detail")}
        | {"line": place, "turns": chat[shared:], "gif": place if place in gifs else None}
        for (place, episode), chat in zip(members, chats, strict=True)
    ]
    place = {"kind": kind, "step": step, "group": number, "answer": expected_answer(members[0][1])}
    told = [{"role": "instruction", "text": x, "calls": []} for x in [members[0][1].get("instruction")] if x]
    return {**place, "groups": numbers, "opening": told + chats[0][:shared], "episodes": episodes}


def _turns(calls: Sequence[Json]) -> list[Json]:
    """Each call holds its whole chat. Where it continues the call before, only what is new is shown."""
    turns: list[Json] = []
    before: list[Message] = []
    for call in calls:
        messages, known = call["messages"], len(before)
        if turns and messages[:known] == before and len(messages) > known and messages[known]["role"] == "assistant":
            turns[-1]["calls"] = tool_calls(messages[known]) or turns[-1]["calls"]
            messages = messages[known + 1 :]
        turns += [{"role": each["role"], "text": content(each), "calls": tool_calls(each)} for each in messages]
        made = [{"name": each.name, "arguments": each.arguments} for each in calls_in(call["text"])]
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


def tool_calls(message: Message) -> list[Json]:
    functions = (call.get("function", call) for call in message.get("tool_calls") or ())
    return [{"name": str(each.get("name")), "arguments": _as_text(each.get("arguments"))} for each in functions]


def content(message: Message) -> str:
    images = message.get("images")
    return " ".join([*map(str, images if isinstance(images, list) else ()), _as_text(message.get("content") or "")])


def expected_answer(episode: Json) -> str:
    """Empty if the task has none, or if the run is from a release that didn't log it."""
    return "" if (answer := episode.get("answer")) is None else _as_text(answer)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
