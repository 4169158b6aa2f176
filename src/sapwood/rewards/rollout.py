"""`Rollout`: what a reward may read of an episode, besides its final reply and its row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from sapwood.core.completion import answer_of
from sapwood.core.records import REASONING_KEYS, Message

Scored = tuple[str, Mapping[str, Any]]
"""A completion and its row. In a run the row has the attributes `messages` and `rollout`."""


@dataclass(frozen=True)
class TrainerState:
    """The part of `transformers.TrainerState` that a TRL reward gets as `trainer_state`."""

    global_step: int = 0
    """The steps done so far. In an evaluation it is `max_steps`, so that all of a run's evaluations compare."""
    max_steps: int = 1
    epoch: float = 0.0

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"trainer_state has only global_step, max_steps and epoch here, and no {name}")


@dataclass(frozen=True)
class Rollout:
    prompt: Sequence[Message]
    """The chat before the model's first turn."""
    turns: Sequence[Message]
    """All that followed, in OpenAI's format."""
    plain_prompt: str | None = None
    """The prompt, if the task is plain text and no agent ran it."""
    token_ids: Sequence[int] | None = None
    """The tokens after the prompt. None for a reply that no model sampled."""
    answer: Any = None
    trainer_state: TrainerState = TrainerState()

    @property
    def has_one_reply(self) -> bool:
        return len(self.turns) == 1 and not self.turns[0].get("tool_calls")


def rollout_of(completion: str, row: Mapping[str, Any]) -> Rollout:
    """A run's row carries its rollout or its chat; any other row gives its `messages` or `prompt`."""
    if isinstance(rollout := getattr(row, "rollout", None), Rollout):
        return rollout
    asked = getattr(row, "messages", None) or row.get("messages") or row.get("prompt") or []
    turns = [{"role": "assistant", "content": completion}]
    if isinstance(asked, str):
        return Rollout([{"role": "user", "content": asked}], turns, asked)
    return Rollout(list(asked), turns)


def conversation(completion: str, row: Mapping[str, Any]) -> list[Message]:
    """The whole chat as a judge or a reward model is shown it: with tool calls, and without the model's thinking."""
    rollout = rollout_of(completion, row)
    if not rollout.has_one_reply:
        turns = ({key: x for key, x in turn.items() if key not in REASONING_KEYS} for turn in rollout.turns)
        return [*rollout.prompt, *turns]
    before = list(getattr(row, "messages", None) or rollout.prompt)  # a reward that calls a judge may have edited it
    prefill = before.pop()["content"] if before and before[-1]["role"] == "assistant" else ""
    return [*before, {"role": "assistant", "content": answer_of(prefill) + answer_of(completion)}]
