"""`/v1/messages`, through the official client, on Qwen3.5's template."""

import anthropic
import httpx
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter
from scripted_host import qwen_call
from templates import tokenizer_for

from sapwood.chat.token_limit import TokenLimit
from sapwood.core.errors import SapwoodError

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Forecasts.", "input_schema": CITY}
TWO_CALLS = "Two cities.\n</think>\n\nLooking." + "".join(qwen_call("weather", city=x) for x in ("São Paulo", "007"))
GO = [{"role": "user", "content": "Go"}]
USUAL = {"model": "any", "max_tokens": 1000, "messages": GO}
CACHED = {"cache_control": {"type": "ephemeral"}}
EVENT = TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def connect(host):
    with anthropic.Anthropic(base_url=host.url, api_key="none", max_retries=0) as client:
        yield lambda episode: client.with_options(base_url=episode.url)


def create(client, stream=False, **request):
    """The reply, after it or its events have passed the client's own types."""
    if not stream:
        return Message.model_validate(client.messages.with_raw_response.create(**USUAL | request).http_response.json())
    with client.messages.stream(**USUAL | request) as events:
        return events.get_final_message()


def result_of(call, content, **fields):
    return {"type": "tool_result", "tool_use_id": call.id, "content": content, **fields}


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_with_thinking_and_tools_extends_the_sampled_tokens(host, connect, stream):
    def system(turn):
        texts = (f"x-anthropic-billing-header: cch={turn}", "You forecast.", "Be brief.")
        return [{"type": "text", "text": text} | CACHED for text in texts]

    with host.episode(TWO_CALLS, "Known.\n</think>\n\nRain.") as episode:
        client, request = connect(episode), {"tools": [WEATHER | CACHED], "metadata": {"user_id": "me"}}
        first = create(client, stream, system=system(1), **request)
        thought, said, one, two = first.content
        results = [result_of(two, "no such city", is_error=True), result_of(one, [{"type": "text", "text": "rain"}])]
        chat = [*GO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        counted = client.messages.count_tokens(model="any", messages=chat, system=system(2), tools=[WEATHER])
        second = create(client, stream, messages=chat, system=system(2), **request)
    assert (thought.thinking, said.text, first.stop_reason) == ("Two cities.", "Looking.", "tool_use")
    assert (one.input, two.input) == ({"city": "São Paulo"}, {"city": "007"}) and thought.signature
    assert (second.content[1].text, second.stop_reason) == ("Rain.", "end_turn")
    assert episode.extends(1) and not episode.session.unanswered
    assert episode.prompts[1].index("\nrain\n") < episode.prompts[1].index("\nError: no such city\n")

    plain, call = [{"role": "system", "content": "You forecast.\nBe brief."}, *GO], episode.policy.calls[1]
    tool = {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": CITY}}
    render = tokenizer_for("qwen3_5_think").apply_chat_template
    assert episode.prompts[0] == render(plain, [tool], add_generation_prompt=True, tokenize=False)
    assert second.usage.input_tokens == counted.input_tokens == len(call.prompt)
    assert second.usage.output_tokens == len(call.sample.tokens)


def test_parallel_calls_can_be_switched_off(host, connect):
    with host.episode(TWO_CALLS) as episode:
        reply = create(
            connect(episode), tools=[WEATHER], tool_choice={"type": "auto", "disable_parallel_tool_use": True}
        )
    assert [block.type for block in reply.content] == ["thinking", "text", "tool_use"]


def test_every_event_is_of_the_clients_types_and_in_order(host, connect):
    with (
        host.episode(TWO_CALLS) as episode,
        connect(episode).messages.with_streaming_response.create(**USUAL, tools=[WEATHER], stream=True) as reply,
    ):
        lines = [line.partition(": ")[2] for line in reply.iter_lines() if line]
    events = [EVENT.validate_json(data, strict=True) for data in lines[1::2]]
    assert [event.type for event in events] == lines[::2]
    blocks = [(f"content_block_{step}", index) for index in range(4) for step in ("start", "delta", "stop")]
    expected = [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert list(dict.fromkeys((event.type, getattr(event, "index", None)) for event in events)) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_runs_to_an_answer(host, connect, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Forecasts."""
        return f"rain in {city}"

    with host.episode(TWO_CALLS, "Known.\n</think>\n\nRain.") as episode:
        reply = connect(episode).beta.messages.tool_runner(**USUAL, tools=[weather], stream=stream).until_done()
    assert reply.content[-1].text == "Rain." and episode.extends(1) and "rain in 007" in episode.prompts[1]
    assert not episode.session.unanswered  # the runner's first request, for a thread, was refused


@pytest.mark.parametrize("arguments", ['["Oslo"]', '{"city": NaN}', '{"city": 1e999}'])
def test_arguments_that_are_no_json_object_are_wrapped_and_known_again(host, connect, arguments):
    line = f'<tool_call>{{"name":"weather","arguments":{arguments}}}</tool_call>'
    with host.episode(line, "Sorry.", template="qwen2_5") as episode:
        (call,) = create(connect(episode), True, tools=[WEATHER]).content
        chat = [*GO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result_of(call, "bad")]}]
        create(connect(episode), messages=chat, tools=[WEATHER])
    assert call.input == {"INVALID_JSON": arguments} and episode.extends(1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_says_why_it_ended(host, connect, stream):
    with host.episode(*["one, two. END three"] * 3, "") as episode:
        client, off = connect(episode), {"thinking": {"type": "disabled"}}
        stopped = create(client, stream, stop_sequences=["three", "END"], **off)
        ended = create(client, stream, stop_sequences=["four"], **off)
        cut, empty = create(client, stream, max_tokens=2, **off), create(client, stream, **off)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one, two. ",
        "stop_sequence",
        "END",
    )
    assert (ended.stop_reason, ended.stop_sequence) == ("end_turn", None)
    assert (cut.stop_reason, cut.usage.output_tokens, empty.content[0].text) == ("max_tokens", 2, "")


def test_a_last_message_of_the_assistants_is_continued(host, connect):
    with host.episode(" is rain.") as episode:
        reply = create(connect(episode), messages=[*GO, {"role": "assistant", "content": "The answer"}])
    assert episode.prompts[0].endswith("</think>\n\nThe answer") and reply.content[0].text == " is rain."


def test_documents_found_tools_and_passing_system_messages_become_text(host, connect):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "It rained."}}
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    chat = [
        *GO,
        {"role": "user", "content": [document]},
        {"role": "system", "content": "Cleared.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]},
        {"role": "user", "content": [found]},
        {"role": "system", "content": "Kept.", "clear_at": "next_user_message"},
    ]
    with host.episode("Yes.") as episode:
        create(connect(episode), messages=chat)
    assert [(x["role"], x["content"]) for x in episode.policy.calls[0].messages] == [
        ("user", "Go\nNotes\nIt rained."),
        ("assistant", ""),
        ("tool", "You can call the tool weather."),
        ("user", "Kept."),
    ]


def test_a_budget_switches_thinking_on_and_closes_the_thought(host, connect):
    with host.episode("A thought that goes on and on", "Fine.", template="qwen3_5_nothink") as episode:
        reply = create(connect(episode), thinking={"type": "enabled", "budget_tokens": 3})
        create(connect(episode), thinking={"type": "adaptive"})
    tokens, template = episode.policy.calls[0].sample.tokens, episode.policy.template
    assert reply.content[0].thinking == template.decode(tokens[:3]).strip() and reply.content[1].text
    assert episode.prompts[0].endswith("<think>\n") and episode.prompts[1].endswith("</think>\n\n")


def test_errors_reach_the_client_and_the_episode(host, connect):
    with host.episode(["A thought ", "and more ", SapwoodError("the engine stopped")]) as episode:
        with pytest.raises(anthropic.APIStatusError) as caught:
            create(connect(episode), True)
        assert ErrorResponse.model_validate(caught.value.body).error.type == "api_error"
        connect(episode).messages.count_tokens(model="any", messages=GO)
        assert episode.session.unanswered[-1].refusal["message"] == "the engine stopped"
        episode.policy.template.token_limit = TokenLimit(100, "a test's limit")
        with pytest.raises(anthropic.BadRequestError):
            create(connect(episode), system="word " * 100_000)
        assert episode.session.unanswered[-1].refusal["code"] == "context_length_exceeded"


def test_the_guards_errors_are_in_anthropics_format(host):
    with host.episode() as episode, httpx.Client(trust_env=False) as client:
        replies = {
            "authentication_error": client.post(f"{host.url}/r/stale/v1/messages", json=USUAL),
            "not_found_error": client.get(f"{episode.url}/v1/files", headers={"anthropic-version": "2023-06-01"}),
            "invalid_request_error": client.post(f"{episode.url}/v1/messages", content=b"not JSON"),
        }
        large = client.post(f"{episode.url}/v1/messages", json=USUAL | {"system": "a" * 5_000_000})
    assert [ErrorResponse.model_validate(reply.json()).error.type for reply in replies.values()] == list(replies)
    assert (large.status_code, large.json()["error"]["type"]) == (413, "request_too_large")


def test_a_route_that_lands_in_the_query_of_a_task_apps_url_is_found(host, connect):
    with host.episode("Hm.\n</think>\n\nYes.", "Hm.\n</think>\n\nYes.") as episode:
        episode.url += "/v1?cid=1"
        for messages in (connect(episode).messages, connect(episode).beta.messages):
            assert messages.create(**USUAL).content[-1].text == "Yes."


def user_says(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305 .* run it yourself"),
        ({"container": "c"}, "container is not supported"),
        ({"mcp_servers": [{"type": "url"}]}, "send their tools as tools"),
        ({"tool_choice": {"type": "any"}}, "there are no tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "needs the key name"),
        ({"max_tokens": 0}, "max_tokens: Input should be greater"),
        (user_says({"type": "image", "source": {"type": "url"}}), "fetches no URL"),
        (user_says({"type": "document", "source": {"type": "base64"}}), "as text"),
        (user_says({"type": "tool_result", "tool_use_id": "toolu_1"}), "is not before it"),
        (user_says({"type": "tool_use", "id": "toolu_1", "name": "weather"}), "be in a message of the role user"),
        (user_says({"text": "Go"}), "messages.0.content.0: it needs a type"),
    ],
)
def test_what_cannot_be_done_is_refused_with_what_to_do(host, connect, request_, message):
    with host.episode() as episode, pytest.raises(anthropic.BadRequestError, match=message) as caught:
        connect(episode).messages.create(**USUAL, stream=True, extra_body=request_)
    assert ErrorResponse.model_validate(caught.value.body).error.type == "invalid_request_error"
