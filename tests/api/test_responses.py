"""`/v1/responses`, through the official client and `openai-agents`, on Qwen3.5's template."""

import asyncio
import json

import agents
import httpx
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from scripted_host import qwen_call
from templates import tokenizer_for

from sapwood.core.errors import SapwoodError

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Forecasts.", "parameters": CITY}
WAIT = {"type": "function", "name": "wait", "parameters": None, "strict": None}
TWO_CALLS = "Two cities.\n</think>\n\nLooking." + "".join(qwen_call("weather", city=x) for x in ("São Paulo", "007"))
EVENT = TypeAdapter(ResponseStreamEvent)


class Forecast(BaseModel):
    city: str
    rain: bool


@pytest.fixture(scope="module")
def connect(host):
    with openai.OpenAI(base_url=host.url, api_key="none", max_retries=0) as client:
        yield lambda episode: client.with_options(base_url=f"{episode.url}/v1").responses


def events_of(responses, **request):
    with responses.with_streaming_response.create(model="any", stream=True, **request) as reply:
        lines = [line.partition(": ")[2] for line in reply.iter_lines() if line]
    events = [EVENT.validate_json(data, strict=True) for data in lines[1::2]]
    assert [(event.type, event.sequence_number) for event in events] == [(x, i) for i, x in enumerate(lines[::2])]
    return events


def create(responses, stream=False, **request):
    """The reply, after it and any events have passed the client's own types."""
    if not stream:
        return Response.model_validate_json(responses.with_raw_response.create(model="any", **request).text)
    events = events_of(responses, **request)
    reply = events[-1].response
    assert events[0].type == "response.created" and events[0].response.output == []
    assert [event.item for event in events if event.type == "response.output_item.done"] == reply.output
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == reply.output_text
    return reply


def output_of(call, text):
    return {"type": "function_call_output", "call_id": call.call_id, "output": text}


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_with_thinking_and_tools_extends_the_sampled_tokens(host, connect, stream):
    with host.episode(TWO_CALLS, "Known.\n</think>\n\nRain.") as episode:
        chat = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "The weather?"}]
        request = {"instructions": "You forecast.", "tools": [WEATHER], "store": False, "metadata": {"a": "b"}}
        first = create(connect(episode), stream, input=chat, **request)
        thought, _, one, two = first.output
        results = [output_of(two, "sun"), output_of(one, [{"type": "input_text", "text": "rain"}])]
        second = create(connect(episode), stream, input=[*chat, *first.output, *results], **request)
    assert (thought.content[0].text, first.output_text, first.status) == ("Two cities.", "Looking.", "completed")
    assert [json.loads(call.arguments) for call in (one, two)] == [{"city": "São Paulo"}, {"city": "007"}]
    assert second.output_text == "Rain." and episode.extends(1) and not episode.session.unanswered
    assert episode.prompts[1].index("\nrain\n") < episode.prompts[1].index("\nsun\n")

    tokenizer, call = tokenizer_for("qwen3_5_think"), episode.policy.calls[0]
    plain = [{"role": "system", "content": "You forecast.\nBe brief."}, chat[1]]
    tool = {"type": "function", "function": {key: WEATHER[key] for key in ("name", "description", "parameters")}}
    assert episode.prompts[0] == tokenizer.apply_chat_template(
        plain, [tool], add_generation_prompt=True, tokenize=False
    )
    assert (first.usage.input_tokens, first.usage.output_tokens) == (len(call.prompt), len(call.sample.tokens))
    thinking = tokenizer.encode("Two cities.\n</think>", add_special_tokens=False)
    assert first.usage.output_tokens_details.reasoning_tokens == len(thinking)


def test_parallel_calls_and_some_tools_can_be_switched_off(host, connect):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]}
    with host.episode(TWO_CALLS) as episode:
        reply = create(
            connect(episode), input="Go", tools=[WEATHER, WAIT], tool_choice=choice, parallel_tool_calls=False
        )
    assert [item.type for item in reply.output] == ["reasoning", "message", "function_call"]
    assert '"weather"' in episode.prompts[0] and '"wait"' not in episode.prompts[0]


def test_reasoning_that_comes_back_only_as_encrypted_content_is_known(host, connect):
    with host.episode(f"Où?\n</think>\n\n{qwen_call('wait')}", "Hm.\n</think>\n\nDone.") as episode:
        chat, request = (
            [{"role": "user", "content": "Go"}],
            {"tools": [WAIT], "include": ["reasoning.encrypted_content"]},
        )
        thought, call = create(connect(episode), True, input=chat, **request).output
        kept = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": thought.encrypted_content}
        create(connect(episode), input=[*chat, kept, call, output_of(call, "")], **request)
    assert episode.extends(1)


def test_custom_tools_and_namespaces_keep_their_own_form(host, connect):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "[+].*"}}
    tools = [patch, {"type": "namespace", "name": "sky", "description": "Of the sky.", "tools": [WEATHER]}]
    line = f"Hm.\n</think>\n\n{qwen_call('patch', input='+ a line')}{qwen_call('sky.weather', city='Oslo')}"
    with host.episode(line, "Hm.\n</think>\n\nDone.") as episode:
        chat = [
            {"type": "additional_tools", "role": "developer", "tools": [tools.pop()]},
            {"role": "user", "content": "Go"},
        ]
        thought, one, two = create(connect(episode), True, input=chat, tools=tools).output
        results = [output_of(one, "ok") | {"type": "custom_tool_call_output"}, output_of(two, "rain")]
        create(connect(episode), input=[*chat, thought, one, two, *results], tools=tools)
    assert (one.type, one.input, two.namespace, two.name) == ("custom_tool_call", "+ a line", "sky", "weather")
    assert "[+].*" in episode.prompts[0] and "Of the sky." in episode.prompts[0] and episode.extends(1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_reaches_the_cap_is_incomplete(host, connect, stream):
    with host.episode("A thought that goes on and on") as episode:
        reply = create(connect(episode), stream, input="Go", max_output_tokens=3)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.usage.output_tokens, reply.usage.output_tokens_details.reasoning_tokens) == (3, 3)


def test_the_stream_helper_reads_a_reply_and_an_effort_of_none_switches_thinking_off(host, connect):
    with (
        host.episode("It rains.") as episode,
        connect(episode).stream(model="any", input="Go", reasoning={"effort": "none"}) as stream,
    ):
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert snapshots[-1] == stream.get_final_response().output_text == "It rains." and len(snapshots) > 1
    assert episode.prompts[0].endswith("<think>\n\n</think>\n\n")


def test_a_later_developer_message_is_the_users_since_qwen_refuses_a_second_system_message(host, connect):
    with host.episode("Hm.\n</think>\n\nYes.") as episode:
        create(connect(episode), input=[{"role": "user", "content": "Go"}, {"role": "developer", "content": "Stop"}])
    assert "<|im_start|>user\nStop<|im_end|>" in episode.prompts[0]


def test_the_chat_routes_error_in_mid_stream_reaches_the_episode_too(host):
    with host.episode(["A thought ", "and more ", SapwoodError("the engine stopped")]) as episode:
        body = {"messages": [{"role": "user", "content": "Go"}], "stream": True}
        reply = httpx.post(f"{episode.url}/v1/chat/completions", json=body, trust_env=False)
    assert reply.status_code == 200 and reply.text.endswith("data: [DONE]\n\n")
    assert episode.session.unanswered[-1].refusal["message"] == "the engine stopped"


def test_an_error_in_mid_stream_reaches_the_client_and_the_episode(host, connect):
    line = ["A thought ", "and more ", SapwoodError("the engine stopped")]
    with host.episode(line, line) as episode:
        error, failed = events_of(connect(episode), input="Go")[-2:]
        assert (error.message, failed.response.error.message) == ("the engine stopped",) * 2
        with pytest.raises(openai.APIError, match="the engine stopped"):
            list(connect(episode).create(model="any", input="Go", stream=True))
    assert episode.session.unanswered[-1].refusal["message"] == "the engine stopped"


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported.* send the whole conversation"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"background": True}, "background is not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "send the text as instructions"),
        ({"include": ["message.output_text.logprobs"]}, "use /v1/chat/completions"),
        ({"tools": [{"type": "web_search"}]}, "tools.0: the type web_search is not supported.* Turn it off"),
        ({"tool_choice": {"type": "file_search"}}, "the type file_search is not supported"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "whether"}}, "Did you mean weather"),
        ({"tools": [WAIT | {"name": f"t{i}"} for i in range(129)]}, "tools: .* at most 128"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference .* send the whole conversation"),
        ({"input": [{"id": "msg_1"}]}, "item_reference .* send the whole conversation"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file .* as text"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "keeps no files"),
        ({"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]}, "is not before it"),
        ({"input": [{"type": "reasoning", "encrypted_content": "sapwood:?"}]}, "damaged"),
        ({"input": [{"content": "Go"}]}, "role: Field required"),
        ({"input": []}, "input is empty"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs the key schema"),
    ],
)
def test_what_cannot_be_done_is_refused_with_what_to_do(host, connect, request_, message):
    with host.episode() as episode, pytest.raises(openai.BadRequestError, match=message):
        connect(episode).create(**{"model": "any", "input": "Go", "stream": True} | request_)
    assert episode.session.unanswered[-1].refusal["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_openai_agents_calls_tools_hands_off_and_gives_a_typed_output(host, stream):
    @agents.function_tool
    def weather(city: str) -> str:
        """Forecasts."""
        return f"rain in {city}"

    async def run(url):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            provider = agents.OpenAIProvider(openai_client=client)
            config = agents.RunConfig(model="policy", model_provider=provider, tracing_disabled=True)
            writer = agents.Agent(name="writer", instructions="You write it up.", output_type=Forecast)
            first = agents.Agent(name="first", instructions="You look it up.", tools=[weather], handoffs=[writer])
            if not stream:
                return await agents.Runner.run(first, "The weather?", run_config=config)
            result = agents.Runner.run_streamed(first, "The weather?", run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    agents.set_tracing_disabled(True)
    lines = (
        TWO_CALLS,
        f"Known.\n</think>\n\n{qwen_call('transfer_to_writer')}",
        list('{"city": "Oslo", "rain": true}'),
    )
    with host.episode(*lines) as episode:
        result = asyncio.run(run(episode.url))
    assert (result.final_output, result.last_agent.name) == (Forecast(city="Oslo", rain=True), "writer")
    assert episode.extends(1) and "rain in São Paulo" in episode.prompts[1] and episode.params[2].grammar
    assert result.context_wrapper.usage.output_tokens == sum(len(call.sample.tokens) for call in episode.policy.calls)
