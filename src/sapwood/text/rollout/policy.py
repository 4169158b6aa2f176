"""`Policy`: how one episode talks to the model, with every call recorded."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from sapwood.chat.history import calls_of, parsed, reasoning_of
from sapwood.chat.mcp_tools import McpServer, opened
from sapwood.chat.prompt import Prompt
from sapwood.chat.template import ChatTemplate
from sapwood.chat.tools import Handler, Tool, Transcript, run_tool_loop
from sapwood.chat.turn import Reply, Schema, ToolSpec, Turn
from sapwood.core.errors import InputError
from sapwood.core.protocols import Sampler
from sapwood.core.records import NOT_SAMPLED, Call, Message, Sample, SamplingParams, Watcher, derive_seed
from sapwood.text.rollout.lockstep import Complete


class Policy:
    def __init__(
        self, complete: Complete, template: ChatTemplate, params: SamplingParams, seed: int, sampler: Sampler
    ) -> None:
        self.calls: list[Call] = []
        self.template = template
        self.params = params
        self.roles: dict[str, Policy] = {}
        self.max_calls: float = math.inf
        """`prepare` refuses a call after this many."""
        self.last_reply = ""
        self.hint: str | None = None
        """A teacher's. Each call then records its prompt with the hint as well."""
        self.is_teacher = False
        """Whether the teacher writes the replies. They are recorded after the student's prompts, to be imitated."""
        self._complete = complete
        self._seed = seed
        self._sampler = sampler
        self._uses_of_prompt: Counter[int] = Counter()
        self._replies: dict[tuple[int, str], tuple[Call, str]] = {}
        """Each call and its whole reply, keyed by its reply's index in the chat and the reply's parsed form."""

    @property
    def model_name(self) -> str:
        return self._sampler.model_name

    def role(self, name: str) -> "Policy":
        """A policy for another agent on the same model. It has its own groups, and earns only its turns' rewards."""
        if name not in self.roles:
            self.roles[name] = other = copy(self)
            other._seed = derive_seed(self._seed, name)  # noqa: SLF001 (a copy of this one)
            other.restart()
        return self.roles[name]

    @property
    def _previous(self) -> Call | None:
        return self.calls[-1] if self.calls else None

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        choices: Sequence[str] | None = None,
        regex: str | None = None,
        json_schema: Mapping[str, Any] | None = None,
        template_options: Mapping[str, Any] | None = None,
        thinking_budget: int | None = None,
    ) -> Sample:
        """The assistant's next turn, or the rest of it if the chat ends with its start. Its `text` is a `Completion`.

        Temperature, top-k and top-p are the run's. `stop` and `template_options` add to the run's.
        """
        asked = tuple(dict(message) for message in messages)  # the caller may go on changing its list
        stops = (*self.params.stops, *([stop] if isinstance(stop, str) else stop))
        cap = self.params.max_tokens if max_tokens is None else max_tokens
        params = replace(self.params, max_tokens=cap, stop=stops or None, regex=regex, json_schema=json_schema)
        params = replace(params, choices=choices)  # which refuses an empty list, where a `Turn` would leave it free
        turn = self._turn(asked, template_options, thinking_budget)
        turn = replace(turn, choices=choices, pattern=regex if json_schema is None else "")
        prompt = self._prompt(turn, self._previous)
        sample = await self.sample(prompt, prompt.constrain(params))
        text = sample.text if turn.continues else sample.text.removeprefix(self.template.gap)
        return replace(sample, text=prompt.reader.completion(text))

    def _turn(self, messages: Sequence[Message], options: Mapping[str, Any] | None, budget: int | None) -> Turn:
        self.template.refuse_unread(options or {}, "template_options")
        if budget is not None and not (isinstance(budget, int) and budget >= 0):
            raise InputError(f"thinking_budget must be a whole number, 0 or more, not {budget!r}")
        return replace(self.template.turn(messages), options=options or {}, thinking_budget=budget)

    async def use_tools(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool | Handler | McpServer],
        *,
        context: Any = None,
        required: bool = False,
        parallel: bool | None = None,
        max_turns: int = 8,
        timeout_seconds: float = 30.0,
        template_options: Mapping[str, Any] | None = None,
        thinking_budget: int | None = None,
    ) -> Transcript:
        """Runs the tool loop until a tool returns a `reward` or, unless calls are `required`, the model answers."""

        async def ask(chat: Sequence[Message]) -> Message:
            turn = self._turn(tuple(chat), template_options, thinking_budget)
            prompt = self.prepare(replace(turn, tools=specs, required=required, parallel=parallel))
            sample = await self.sample(prompt, prompt.constrain(replace(self.params, stop=self.params.stop or None)))
            reply = prompt.reader.read(sample.text)
            message = reply.message()
            for number, made in enumerate(message.get("tool_calls", ())):
                made["id"] = f"{len(chat):05d}{number:04d}"  # not random, since a template may show it
            return message | ({"has_broken_call": True} if prompt.reader.has_broken_call(reply) else {})

        async with opened(tools) as offered:
            specs = [ToolSpec(tool.name, tool.description, Schema(tool.parameters)) for tool in offered]
            return await run_tool_loop(
                messages,
                offered,
                ask,
                context=context,
                max_turns=max_turns,
                may_answer=not required,
                timeout_seconds=timeout_seconds,
            )

    def prepare(self, turn: Turn) -> Prompt:
        """Builds the prompt. An earlier reply that the chat repeats in parsed form is restored to its sampled text."""
        if len(self.calls) >= self.max_calls:
            raise InputError(f"the episode has called the model {self.max_calls} times, which is its limit")
        messages, previous = list(turn.messages), self._previous
        for place, message in enumerate(messages):
            said = Reply(str(message.get("content") or ""), reasoning_of(message), calls_of(message))
            if message["role"] == "assistant" and (found := self._replies.get((place, _reply_key(said)))):
                previous, text = found
                if self.template.dialect.keeps_sampled_calls or not said.tool_calls:
                    messages[place] = {"role": "assistant", "content": text}
        try:
            prompt = self._prompt(replace(turn, messages=messages), previous)
        except InputError:  # some templates take a tool's result only after a parsed call
            prompt = self._prompt(turn, previous)
        return replace(prompt, messages=tuple(turn.messages))

    def _prompt(self, turn: Turn, previous: Call | None) -> Prompt:
        prompt = self.template.prepare(turn, previous)
        if self.hint is None:
            return prompt
        earlier = previous and replace(previous, prompt=previous.hinted_prompt or previous.prompt)
        hinted = self.template.prepare(replace(turn, messages=_with_hint(turn.messages, self.hint)), earlier)
        return replace(prompt, hinted_tokens=tuple(hinted.tokens))

    async def sample(self, prompt: Prompt, params: SamplingParams, watcher: Watcher | None = None) -> Sample:
        """Samples and records one call, with a seed derived from the episode's."""
        # Keyed by the prompt, so that concurrent calls get the same random streams in whatever order they arrive.
        stream = derive_seed(self._seed, *prompt.tokens)
        self._uses_of_prompt[stream] += 1
        params = replace(params, seed=derive_seed(stream, self._uses_of_prompt[stream]))
        sample = await self._complete((self.is_teacher and prompt.hinted_tokens) or prompt.tokens, params, watcher)
        version = NOT_SAMPLED if self.is_teacher else self._sampler.version
        call = Call(prompt.messages, tuple(prompt.tokens), sample, params.temperature, version)
        choices = tuple(params.choices) if params.choices else None
        self.calls.append(replace(call, hinted_prompt=prompt.hinted_tokens, choices=choices))
        reply, self.last_reply = prompt.reader.read(sample.text), prompt.reader.completion(sample.text)
        self._replies[len(prompt.messages), _reply_key(reply)] = self.calls[-1], self.last_reply
        return sample

    def restart(self) -> None:
        """Clears the recorded calls. Repeating them gives the same samples, so a retry can't resample a bad reply."""
        self.calls, self._uses_of_prompt, self._replies = [], Counter(), {}

    async def imitate(
        self,
        messages: Sequence[Message],
        text: str | Message,
        *,
        tools: Sequence[Tool | Handler | Message] = (),
        template_options: Mapping[str, Any] | None = None,
    ) -> Sample:
        """Records `text` as the assistant's next turn, with the model's log-probs. Calls may run concurrently.

        It may be a whole message, with reasoning and tool calls. `tools` may be definitions in OpenAI's format.
        """
        asked = tuple(dict(message) for message in messages)
        reply = {"content": text} if isinstance(text, str) else text
        specs = [ToolSpec.of(given if isinstance(given, Mapping) else Tool.of(given).spec) for given in tools]
        prompt, tokens = self.template.demonstration(
            asked, {**reply, "role": "assistant"}, specs, template_options, self._previous
        )
        written = self.template.decode([token for token in tokens if token not in self.template.eos_ids])
        unscored = Sample(tuple(tokens), (), (None,) * len(tokens), written.removeprefix(self.template.gap), "stop")
        self.calls.append(Call(asked, tuple(prompt), unscored, 1.0, self._sampler.version))  # the next turn extends it
        try:
            scores = await self._sampler.compute_logprobs([*prompt, *tokens])
        except BaseException:
            self.calls = [call for call in self.calls if call.sample is not unscored]
            raise
        sample = replace(unscored, logprobs=tuple(score or 0.0 for score in scores[len(prompt) :]))
        self.calls = [replace(call, sample=sample) if call.sample is unscored else call for call in self.calls]
        return sample

    def reward(self, value: float) -> None:
        """Adds a reward to the latest turn. The episode's reward is its return value plus all its turns' rewards."""
        if not self.calls or not math.isfinite(value):
            raise InputError(f"policy.reward takes a finite number after a turn, not {value} after {len(self.calls)}")
        self.calls[-1] = replace(self.calls[-1], reward=self.calls[-1].reward + float(value))


def _with_hint(messages: Sequence[Message], hint: str) -> list[Message]:
    """The hint follows the first user's message, so that tasks still share their system prompt and turns their past."""
    first = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
    said, added = messages[first].get("content") or "", f"\n\n{hint}"
    content = [*said, {"type": "text", "text": added}] if isinstance(said, list) else f"{said}{added}"
    return [{**x, "content": content} if i == first else x for i, x in enumerate(messages)]


def _reply_key(reply: Reply) -> str:
    """Includes the reasoning, so a reply that is sent back without it doesn't match, and doesn't have it restored."""
    calls = [(call.name, parsed(call.arguments)) for call in reply.tool_calls]
    calls = json.loads(json.dumps(calls), parse_float=_whole_as_int)  # a JavaScript client sends 1.0 back as 1
    return json.dumps([reply.content.strip(), reply.reasoning.strip(), calls], sort_keys=True)


def _whole_as_int(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
