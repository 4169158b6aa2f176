"""The arguments that TRL, verl and verifiers would pass to a reward function, made from Sapwood's episodes."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any

from sapwood.core.completion import answer_of
from sapwood.core.records import Message
from sapwood.core.reward_form import VERL_BATCH, RewardForm
from sapwood.rewards.rollout import Scored, rollout_of

_MESSAGES = re.compile(r"(list|Sequence)\[([\w.]+\[)?[\w.]*(dict|Mapping|Message)[^|]*$", re.IGNORECASE)


class Parser:
    """Stands in for verifiers' default parser, which extracts nothing."""

    def parse(self, text: str) -> str:
        return text

    def parse_answer(self, completion: str | Sequence[Message]) -> str | None:
        """The last reply, without its thinking."""
        if isinstance(completion, str):
            return answer_of(completion)
        replies = self.get_assistant_messages(completion)
        return answer_of(replies[-1].get("content") or "") if replies else None

    def get_assistant_messages(self, completion: Sequence[Message]) -> list[Message]:
        return _with_role(completion, "assistant")

    def get_system_messages(self, completion: Sequence[Message]) -> list[Message]:
        return _with_role(completion, "system")

    def get_user_messages(self, completion: Sequence[Message]) -> list[Message]:
        return _with_role(completion, "user")

    def get_tool_messages(self, completion: Sequence[Message]) -> list[Message]:
        return _with_role(completion, "tool")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the default parser has no {name}. Give your own, as functools.partial(f, parser=...)")


def _with_role(messages: Sequence[Message], role: str) -> list[Message]:
    return [message for message in messages if message["role"] == role]


def episode_arguments(form: RewardForm, scored: Scored) -> dict[str, Any]:
    """verifiers' arguments and the row's columns, or verl's arguments."""
    state, row = _state(form, scored), scored[1]
    own = {name: state[name] for name in ("prompt", "completion", "answer", "info", "task")}
    offered = {name: row.get(name) for name in _columns(form, [row])} | own | {"state": state} | _parser(form)
    if "solution_str" in form.parameters:  # verl passes no columns, so none may replace a default
        return {name: offered[name] for name in offered.keys() & form.required({})} | _verl(scored)
    return offered | {name: value for name, value in _verl(scored).items() if name in form.parameters}


def group_arguments(form: RewardForm, group: Sequence[Scored]) -> dict[str, Any]:
    """TRL's arguments, and the plural ones of verifiers and verl. A column such as `answers` comes before those."""
    states, rows = [_state(form, scored) for scored in group], [row for _, row in group]
    rollouts = [rollout_of(*scored) for scored in group]
    plural: dict[str, Any] = {f"{name}s": [state[name] for state in states] for name in ("answer", "info", "task")}
    plural |= {"states": states} | _parser(form)
    plural |= {name: [_verl(scored)[name[:-1]] for scored in group] for name in VERL_BATCH & form.parameters.keys()}
    if "answer" in form.parameters:
        plural["answer"] = plural["answers"]
    columns = {name: [row.get(name) for row in rows] for name in _columns(form, rows)}
    return (plural | columns) | {
        "prompts": [state["prompt"] for state in states],
        "completions": [_as_trl_writes(state["completion"]) for state in states],
        "completion_ids": [None if each.token_ids is None else list(each.token_ids) for each in rollouts],
        "trainer_state": rollouts[0].trainer_state,
    }


def has_value(name: str, form: RewardForm, row: Mapping[str, Any], answer: Any) -> bool:
    """Whether a task with this row and answer has a value for the parameter `name`."""
    if name in row:
        return True
    if name in ("answer", "answers"):
        return answer is not None or "answer" in row
    if name in ("ground_truth", "ground_truths") and name in form.supplied:
        return _ground_truth(row, answer) is not None
    return name in form.supplied


def _parser(form: RewardForm) -> dict[str, Parser]:
    """A parser that the function has as its default is kept."""
    given = form.parameters.get("parser")
    return {"parser": Parser()} if given and (given.default is None or given.default is given.empty) else {}


def _columns(form: RewardForm, rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """A required column that only other rows have is None here, as in a `datasets.Dataset`."""
    required = set(form.required({})) - form.supplied - {"answer"}
    named = [name for name in form.parameters if name in required or any(name in row for row in rows)]
    others = [str(name) for row in rows for name in row if name not in ("prompt", "completion")]
    return list(dict.fromkeys([*named, *others]))


def _state(form: RewardForm, scored: Scored) -> dict[str, Any]:
    """verifiers' `state`, and the final `reply` as text. Messages are copies, since a function may edit them."""
    rollout, row = rollout_of(*scored), scored[1]
    is_plain = rollout.plain_prompt is not None and not _asks_for_messages(form)
    info = row.get("info")
    with suppress(ValueError):
        info = json.loads(info) if isinstance(info, str) and info.startswith("{") else info
    return {
        **row,  # here and as `info`, for a function in Sapwood's own form that has one of these names for the row
        "prompt": rollout.plain_prompt if is_plain else list(map(dict, rollout.prompt)),
        "completion": rollout.turns[0]["content"] if is_plain else list(map(dict, rollout.turns)),
        "answer": row.get("answer", rollout.answer),
        "info": ({} if "info" in row else row) if info is None else info,
        "task": row.get("task", row),
        "input": row,
        "reply": scored[0],
    }


def _asks_for_messages(form: RewardForm) -> bool:
    """Whether the completion is annotated as messages alone, as in `trl.rewards`. Text could only break that."""
    given: Parameter | None = form.parameters.get("completions") or form.parameters.get("completion")
    return given is not None and bool(_MESSAGES.match(str(given.annotation).replace("typing.", "")))


def _as_trl_writes(completion: str | Sequence[Message]) -> str | list[Message]:
    """In TRL a call's arguments are parsed, and a tool's result has the tool's name."""
    if isinstance(completion, str):
        return completion
    names, messages = dict[Any, str](), list[Message]()
    for message in completion:
        if calls := message.get("tool_calls"):
            names |= {call.get("id"): call["function"]["name"] for call in calls}
            message = {**message, "tool_calls": [{**call, "function": _parsed(call["function"])} for call in calls]}
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message = {"name": names[message.get("tool_call_id")], **message}
        messages.append(message)
    return messages


def _parsed(function: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        return {**function, "arguments": json.loads(function["arguments"])}
    except (TypeError, ValueError, RecursionError):
        return function


def _verl(scored: Scored) -> dict[str, Any]:
    (completion, row), rollout = scored, rollout_of(*scored)
    extra = row.get("extra_info")
    turns = {"num_turns": len(rollout.turns) + 1}
    return {
        "data_source": row.get("data_source"),
        "solution_str": completion,
        "ground_truth": _ground_truth(row, rollout.answer),
        "extra_info": {**(extra or {}), **turns} if isinstance(extra, Mapping | None) else extra,
    }


def _ground_truth(row: Mapping[str, Any], answer: Any) -> Any:
    if isinstance(nested := row.get("reward_model"), Mapping) and "ground_truth" in nested:
        return nested["ground_truth"]
    return row.get("ground_truth", row.get("answer", answer))
