"""`AgentInputs`: what an agent can ask for in one episode, by the name of a parameter or of a command's field."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, Protocol, Self

from sapwood.core.errors import InputError, suggest
from sapwood.core.records import Message
from sapwood.text.data.row import Row
from sapwood.text.envs.env import Task


@dataclass(frozen=True)
class AgentInputs:
    prompt: str
    """The user's last message."""
    system: str | None
    messages: list[Message]
    row: Row
    seed: int
    """The same for every episode of a group."""
    base_url: str
    anthropic_base_url: str
    api_key: str
    model: str = "sapwood"
    """Any name reaches the policy. A real one has a slash, and frameworks take what precedes that for a provider."""

    @classmethod
    def of(cls, task: Task, seed: int, url: str, api_key: str) -> Self:
        """`url` is the root of the episode's routes. OpenAI's clients expect `/v1` after it; Anthropic's add that."""
        chat = [dict(message) for message in task.messages]  # an agent may change what it is given
        system = chat[0]["content"] if chat[0]["role"] == "system" else None
        return cls(chat[-1]["content"], system, [*chat], Row(task.row), seed, f"{url}/v1", url, api_key)

    def __getitem__(self, name: str) -> Any:
        """Any other name is a column's."""
        return getattr(self, name) if name in NAMES else self.row[name]


NAMES = tuple(field.name for field in fields(AgentInputs))


class AgentError(Exception):
    """The agent raised, or exited with a status other than 0. The message is its traceback or its last output."""


class Agent(Protocol):
    concurrency: int
    """How many episodes run at once, unless the config says."""

    def check(self, task: Task) -> None:
        """Raises an `InputError` if the agent asks for what the task lacks, or would not get all of its chat."""

    async def run(self, inputs: AgentInputs) -> str | None:
        """The agent's result, or None if it gave none."""


def require_columns(task: Task, names: Collection[str], asker: str) -> None:
    row = Row(task.row)
    for name in names:
        if name not in NAMES and name not in row:
            hint = suggest(name, [*NAMES, *row])
            raise InputError(f"{asker} {name}, which is neither a column nor an input of an agent. {hint}")


def require_whole_chat(task: Task, names: Collection[str], how: str) -> None:
    """`names` are those that the agent asks for. `how` says how to ask for another, with `{}` in its place."""
    roles = [message["role"] for message in task.messages]
    if "messages" in names:
        return
    if roles not in (["user"], ["system", "user"]):
        raise InputError(f"the task is a chat, and the agent would get only its last message. {how.format('messages')}")
    if roles[0] == "system" and "system" not in names:
        raise InputError(f"the task has a system message, which the agent would not get. {how.format('system')}")
