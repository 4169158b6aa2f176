"""The official clients talk to each real template through the endpoint's routes. Only the logits are scripted."""

import asyncio
import json
import socket
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anthropic
import openai
import pytest
import tiny
import transformers
import uvicorn
from fastapi import FastAPI
from servers import wait_for
from templates import EVERY_TEMPLATE, tokenizer_for

from sapwood import SamplingParams
from sapwood.api.routes import inference_routes
from sapwood.chat.template import ChatTemplate
from sapwood.chat.turn import ToolSpec
from sapwood.core.records import Token
from sapwood.engine.model.vocabulary import Vocabulary
from sapwood.engine.sampler.request import Request
from sapwood.text.rollout.episode_host import Session
from sapwood.text.rollout.policy import Policy

PROPERTIES = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "When."}}
FUNCTION = {"name": "weather", "description": "Forecasts.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
AND_OSLO = {"role": "user", "content": "And Oslo?"}
SCRIPT = [
    ("They want two cities.", "", [{"city": "São Paulo", "days": 2}, {"city": "007"}]),
    ("Both are known < now.", "Rain, then sun.", []),
    ("One more.", "", [{"city": "Oslo", "days": 1}]),
]


class Actor(Session):
    """Says each line of the script as the template writes it, a token at a time, and runs on unless it is stopped."""

    def __init__(self, name, is_episode):
        tokenizer, self.prompts, self._is_episode = tokenizer_for(name), [], is_episode
        config = transformers.LlamaConfig(max_position_embeddings=10**5)
        self._vocabulary = Vocabulary(name, tokenizer, config, None, len(tokenizer), None)
        template, sampler = ChatTemplate(tokenizer, [tiny.EOS]), SimpleNamespace(model_name=name, version=0)
        super().__init__(Policy(self._complete, template, SamplingParams(max_tokens=2000), 0, sampler))
        self.script = [(*line[:2], line[2] if template.dialect.calls.joint else line[2][:1]) for line in SCRIPT]

    async def prepare(self, turn):
        self._prompt = await super().prepare(turn) if self._is_episode else self.template.prepare(turn)
        return self._prompt

    async def _complete(self, prompt, params, watcher):
        thought, content, calls = self.script[len(self.prompts)]
        self.prompts.append(self.template.decode(prompt))
        made = [{"id": "call00000", "function": {"name": "weather", "arguments": arguments}} for arguments in calls]
        said = {"role": "assistant", "content": content, "reasoning_content": thought, "tool_calls": made}
        before, after = self.template.demonstration([{"role": "user", "content": "?"}], said, [ToolSpec.of(FUNCTION)])
        marks, text = self.template.dialect.thinking, self.template.decode(before + after)
        text = text[text.rindex(marks.open) :].removeprefix(self._prompt.reader.opened)
        request = Request(self._vocabulary, None, prompt, params, watcher)
        for token in self._vocabulary.tokenizer.encode(text + "and on", add_special_tokens=False):
            if not request.stop_reason:
                request.accept(Token(token, 0.0), None)
                await asyncio.sleep(0)
        return request.sample()


@pytest.fixture(scope="module")
def stage():
    """A server on loopback whose one model is `stage.actor`."""
    stage, app = SimpleNamespace(), FastAPI()

    @asynccontextmanager
    async def responder(*_):
        yield stage.actor

    app.include_router(inference_routes(SimpleNamespace(responder=responder)))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        wait_for(lambda: server.started)
        with (
            openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as stage.client,
            anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as stage.anthropic,
        ):
            yield stage
        server.should_exit = True
        thread.join()


def ask(client, messages, stream):
    request = {"model": "actor", "messages": messages, "tools": TOOLS, "extra_body": THINKING}
    if not stream:
        return client.chat.completions.create(**request).choices[0]
    with client.chat.completions.stream(**request) as chunks:
        return chunks.get_final_completion().choices[0]


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_the_openai_client_holds_a_chat_with_tools_and_thinking(stage, name):
    for stream, is_episode in [(False, False), (True, False), (False, True)]:
        stage.actor = actor = Actor(name, is_episode)
        messages = [{"role": "user", "content": "The weather?"}]
        for thought, content, calls in actor.script:
            choice = ask(stage.client, messages, stream)
            made = choice.message.tool_calls or []
            assert (choice.message.reasoning_content, choice.message.content or "") == (thought, content)
            assert [(x.function.name, json.loads(x.function.arguments)) for x in made] == [
                ("weather", x) for x in calls
            ]
            assert choice.finish_reason == ("tool_calls" if calls else "stop")
            results = [{"role": "tool", "tool_call_id": x.id, "content": f"result {i}"} for i, x in enumerate(made)]
            messages += [choice.message, *(results or [AND_OSLO])]

        dialect, (_, second, third) = actor.template.dialect, actor.prompts
        assert second.count("São Paulo") == second.count("result 0") == third.count("Rain, then sun.") == 1
        assert second.count(SCRIPT[0][0]) <= 1 and third.count(SCRIPT[1][0]) <= 1
        if dialect.lists_tools and dialect.writes_calls and dialect.reasoning_key:
            assert third == rendered_by_transformers(name, messages[:-2], dialect.reasoning_key)


def converse_by_chat(stage, stream):
    messages = [{"role": "user", "content": "The weather?"}]
    for _ in SCRIPT:
        made = (message := ask(stage.client, messages, stream).message).tool_calls or []
        for number, call in enumerate(made):
            call.id = f"{len(messages):05d}{number:04d}"  # as the other dialects number them
        results = [{"role": "tool", "tool_call_id": x.id, "content": f"result {i}"} for i, x in enumerate(made)]
        messages += [message, *(results or [AND_OSLO])]


def converse_by_responses(stage, stream):
    items = [{"role": "user", "content": "The weather?"}]
    request = {"model": "actor", "tools": [{"type": "function", **FUNCTION}], "extra_body": THINKING}
    for _ in SCRIPT:
        reply = stage.client.responses.create(input=items, stream=stream, **request)
        output = (list(reply)[-1].response if stream else reply).output
        made = enumerate(item for item in output if item.type == "function_call")
        results = [{"type": "function_call_output", "call_id": x.call_id, "output": f"result {i}"} for i, x in made]
        items += [*output, *(results or [AND_OSLO])]


def converse_by_messages(stage, stream):
    messages = [{"role": "user", "content": "The weather?"}]
    tool = {"name": "weather", "description": "Forecasts.", "input_schema": FUNCTION["parameters"]}
    request = {"model": "actor", "max_tokens": 2000, "tools": [tool], "extra_body": THINKING}
    for _ in SCRIPT:
        if stream:
            with stage.anthropic.messages.stream(messages=messages, **request) as events:
                content = events.get_final_message().content
        else:
            content = stage.anthropic.messages.create(messages=messages, **request).content
        made = enumerate(block for block in content if block.type == "tool_use")
        results = [{"type": "tool_result", "tool_use_id": x.id, "content": f"result {i}"} for i, x in made]
        messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results or "And Oslo?"}]


@pytest.mark.parametrize("stream", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_every_dialect_gives_an_episode_the_same_tokens(stage, name, stream):
    prompts = []
    for converse in (converse_by_chat, converse_by_responses, converse_by_messages):
        stage.actor = Actor(name, is_episode=True)
        converse(stage, stream)
        prompts.append([call.prompt for call in stage.actor._policy.calls])
    assert len(prompts[0]) == 3 and prompts[0] == prompts[1] == prompts[2]


def rendered_by_transformers(name, messages, reasoning_key):
    chat = [message if isinstance(message, dict) else message.model_dump(exclude_none=True) for message in messages]
    for message in chat:
        if message["role"] == "assistant":
            message[reasoning_key] = message.pop("reasoning_content")
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    options = {"add_generation_prompt": True, "enable_thinking": True}
    options |= {"reasoning_effort": "high"} if name.startswith("mistral") else {}  # which is its switch
    return tokenizer_for(name).apply_chat_template(chat, tools=TOOLS, tokenize=False, **options)
