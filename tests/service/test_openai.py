"""Inference on the service, through the official clients and against plain `transformers`."""

import asyncio
import base64
import json
import select
import socket
import subprocess
import sys
from pathlib import Path
from typing import Literal

import anthropic
import httpx
import openai
import PIL.Image
import pytest
import tiny
import torch
import transformers
from pydantic import BaseModel
from servers import KEY, PICK, service, wait_for

from sapwood.api.openai_requests import ChatRequest

HELLO = [{"role": "user", "content": "Hello"}]
WAIT = {"type": "function", "function": {"name": "wait"}}


@pytest.fixture(scope="module")
def served(folder_of, tmp_path_factory):
    flags = ["--model", folder_of("llama"), "--max-prompt-tokens", 450, "--max-samples", 64]
    with service(tmp_path_factory.mktemp("data"), *flags) as process:
        yield process


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def messages(served):
    with anthropic.Anthropic(base_url=served.url, api_key=KEY, max_retries=0) as client:
        yield client.messages


@pytest.fixture
def chat(client, folder_of):
    usual = {"model": str(folder_of("llama")), "messages": HELLO, "max_tokens": 24, "seed": 0}
    return lambda **request: client.chat.completions.create(**usual | request)


def test_choices_are_the_only_replies_and_none_is_cut_short(chat):
    choices = {"extra_body": {"choices": ["left hand", "right hand"]}, "max_tokens": 1}
    assert {choice.message.content for choice in chat(**choices, n=16).choices} <= {"left hand", "right hand"}
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chat(**choices, stream=True))
    assert streamed == chat(**choices).choices[0].message.content
    with pytest.raises(openai.BadRequestError, match="choices can't be used with tools"):
        chat(**choices, tools=[PICK])


def test_a_greedy_reply_and_its_logprobs_are_those_of_transformers(chat, folder_of):
    tokenizer, model = tiny.make_tokenizer(), transformers.AutoModelForCausalLM.from_pretrained(folder_of("llama"))
    prompt = tokenizer.encode("user:Hello</s>assistant:")
    tokens = tiny.plain_greedy(model, prompt, 6)
    reply = chat(temperature=0, max_completion_tokens=6, logprobs=True, top_logprobs=3)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (tokenizer.decode(tokens), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 6)
    best = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, -6:, : tiny.KNOWN].log_softmax(-1).topk(3).values
    given = [[top.logprob for top in token.top_logprobs] for token in choice.logprobs.content]
    torch.testing.assert_close(torch.tensor(given), best, atol=1e-4, rtol=0)
    assert [token.logprob for token in choice.logprobs.content] == [row[0] for row in given]


def test_n_gives_different_choices_that_a_seed_repeats(chat):
    first, again, other = ([c.message.content for c in chat(n=3, seed=seed).choices] for seed in (1, 1, 2))
    assert first == again != other and len(set(first)) == 3


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_adds_up_to_the_whole_reply_and_never_shows_a_stop_string(chat, seed):
    text = chat(seed=seed, max_tokens=60).choices[0].message.content
    stop = next(text[i : i + 2] for i in range(len(text) // 2, len(text)) if text[i : i + 2].isascii())
    request = {"seed": seed, "max_tokens": 60, "n": 2, "stop": [stop], "logprobs": True}
    whole, chunks = chat(**request), list(chat(**request, stream=True, stream_options={"include_usage": True}))
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text.partition(stop)[0], "stop")
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", choice.finish_reason)
        assert [t.token for part in parts for t in part.logprobs.content] == [t.token for t in choice.logprobs.content]


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [
        ("required", {"pick", "wait"}),
        (WAIT, {"wait"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [PICK]}}, {"pick"}),
        ("none", set()),
    ],
)
def test_each_form_of_tool_choice(chat, tool_choice, names):
    choices = chat(tools=[PICK, WAIT], tool_choice=tool_choice, n=16, temperature=2).choices
    calls = [call for choice in choices for call in choice.message.tool_calls or ()]
    assert {call.function.name for call in calls} == names and len({call.id for call in calls}) == len(calls)
    if names:
        assert {(choice.finish_reason, choice.message.content) for choice in choices} == {("tool_calls", "")}
        assert all(json.loads(call.function.arguments) in ({}, {"side": "a"}, {"side": "b"}) for call in calls)


def test_a_streamed_tool_call_can_be_answered(client, chat, folder_of):
    request = {"model": str(folder_of("llama")), "messages": HELLO, "tools": [WAIT], "tool_choice": "required"}
    with client.chat.completions.stream(**request) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.tool_calls[0].function.arguments, message.content) == ("{}", "")
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": [{"type": "text", "text": "ok"}]}
    assert chat(messages=[*HELLO, message, result], tools=[WAIT]).usage.prompt_tokens > 300


def test_structured_output_parses(client, chat, folder_of):
    class Part(BaseModel):
        ok: bool

    class Answer(BaseModel):
        side: Literal["left", "right"]
        part: Part

    reply = client.chat.completions.parse(model=str(folder_of("llama")), messages=HELLO, response_format=Answer, n=4)
    assert all(isinstance(choice.message.parsed, Answer) for choice in reply.choices)
    assert chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


@pytest.mark.parametrize("choices", [None, [], ["left hand", "right hand"]])
def test_every_dialect_gets_the_same_reply(client, messages, chat, choices):
    extra = {"choices": choices, "seed": 0, "temperature": 0.7}
    expected = chat(extra_body=extra)
    response = client.responses.create(input="Hello", max_output_tokens=24, extra_body=extra)
    message = messages.create(model=expected.model, messages=HELLO, max_tokens=24, extra_body=extra)
    assert response.output_text == message.content[0].text == expected.choices[0].message.content
    assert (response.output_text in ("left hand", "right hand")) == bool(choices)
    for usage in (response.usage, message.usage):
        assert (usage.input_tokens, usage.output_tokens) == (
            expected.usage.prompt_tokens,
            expected.usage.completion_tokens,
        )


def test_an_empty_list_of_choices_is_not_an_absent_one():
    turns = [ChatRequest(messages=HELLO, **given).turn() for given in ({}, {"choices": None}, {"choices": []})]
    assert [turn.choices for turn in turns] == [None, None, ()]


def test_the_other_dialects_force_calls_and_schemas(client, messages, folder_of):
    class Answer(BaseModel):
        side: Literal["left", "right"]

    usual = {"model": str(folder_of("llama")), "extra_body": {"seed": 0}}
    tools = [{"type": "function", **tool["function"]} for tool in (PICK, WAIT)]
    pick, wait = ({"type": "function", "name": name} for name in ("pick", "wait"))
    for choice, kinds, names in [
        ("required", ["function_call"], {"pick", "wait"}),
        (wait, ["function_call"], {"wait"}),
        ({"type": "allowed_tools", "mode": "required", "tools": [pick]}, ["function_call"], {"pick"}),
        ("none", ["message"], {None}),
    ]:
        reply = client.responses.create(input="Hello", tools=tools, tool_choice=choice, max_output_tokens=24, **usual)
        assert [item.type for item in reply.output] == kinds and getattr(reply.output[0], "name", None) in names
    assert isinstance(client.responses.parse(input="Hello", text_format=Answer, **usual).output_parsed, Answer)

    usual |= {"messages": HELLO, "max_tokens": 24}
    tools = [{"name": "pick", "input_schema": PICK["function"]["parameters"]}, {"name": "wait", "input_schema": {}}]
    for choice, names in [
        ({"type": "any", "disable_parallel_tool_use": True}, {"pick", "wait"}),
        ({"type": "tool", "name": "pick"}, {"pick"}),
        ({"type": "tool", "name": "wait"}, {"wait"}),
        ({"type": "none"}, {None}),
    ]:
        (block,) = messages.create(tools=tools, tool_choice=choice, **usual).content
        assert getattr(block, "name", None) in names
    assert isinstance(messages.parse(output_format=Answer, **usual).parsed_output, Answer)


def test_the_anthropic_client_is_told_of_a_wrong_key_model_or_base_url(served, messages):
    request = {"model": "other", "messages": HELLO, "max_tokens": 1}
    with pytest.raises(anthropic.NotFoundError, match=r"no model 'other'.*not_found_error"):
        messages.create(**request)
    for url, key, said in [(served.url, "wrong", "authentication_error"), (f"{served.url}/v1", KEY, "/v1 twice")]:
        with anthropic.Anthropic(base_url=url, api_key=key) as client, pytest.raises(anthropic.APIError, match=said):
            client.messages.create(**request)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_take_text_or_ids_and_models_are_listed(client, folder_of):
    (model,) = (model.id for model in client.models.list())
    assert model == str(folder_of("llama")) == client.models.retrieve(model).id
    request = {"model": model, "temperature": 0, "max_tokens": 5}
    one, two = client.completions.create(prompt=["cat", "dog"], logprobs=2, **request).choices
    assert one.text == client.completions.create(prompt=tiny.make_tokenizer().encode("cat"), **request).choices[0].text
    assert (
        "".join(c.choices[0].text for c in client.completions.create(prompt="dog", stream=True, **request)) == two.text
    )
    assert len(one.logprobs.token_logprobs) == len(one.logprobs.top_logprobs) == 5


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("request_", "status", "message"),
    [
        ({"model": "other"}, 404, "no model 'other'"),
        ({"n": 17}, 400, "n: .* 16"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 460}]}, 400, "limit is 450"),
        ({"messages": [{"role": "user", "content": "xy " * 200_000}]}, 400, "characters, .* 450 tokens"),
        ({"messages": [{"role": "user", "content": "x" * 1_100_000}]}, 413, "1 MB"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, 400, "only parts of the types text"),
        ({"tool_choice": "required"}, 400, "no tools"),
        ({"tools": [PICK], "tool_choice": WAIT}, 400, "wait, which is not in tools"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, 400, "not valid"),
        ({"frequency_penalty": 1}, 400, "frequency_penalty is not supported"),
    ],
)
def test_errors_have_openais_shape(chat, request_, status, message, stream):
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        chat(**request_, stream=stream)
    assert caught.value.status_code == status and set(caught.value.body) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("body", [b"{", b'{"messages": [{"role": "user", "content": "\\ud800"}]}', b"[" * 5000, b"NaN"])
def test_a_body_that_is_not_strict_json_is_refused(served, body):
    assert served.client.post("/v1/chat/completions", content=body).status_code == 400


def test_a_model_is_found_under_every_name_that_chat_takes(client, folder_of):
    for name in (str(folder_of("llama")), folder_of("llama").name):
        assert client.models.retrieve(name).id == name
    for name in ("other", "rl:job_0", "tinker://run/weights/none"):
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve(name)


def test_an_unsupported_route_says_which_are_supported(client, served):
    for call in (
        lambda: client.conversations.create(),
        lambda: client.embeddings.create(model="any", input="Hello"),
        lambda: client.files.create(file=b"not JSON", purpose="batch"),
        client.batches.list,
    ):
        with pytest.raises(openai.NotFoundError, match=r"doesn't support /v1/\w+\. .* POST /v1/chat/completions"):
            call()
    assert served.client.get("/v1/chat/completions").status_code == 405


def test_64_clients_at_once_all_get_their_own_reply(served, chat):
    async def ask_all():
        async with httpx.AsyncClient(base_url=served.url, headers=served.client.headers, timeout=120) as client:
            bodies = ({"messages": HELLO, "max_tokens": 24, "seed": i % 2} for i in range(64))
            return await asyncio.gather(*(client.post("/v1/chat/completions", json=body) for body in bodies))

    expected = [chat(seed=seed).choices[0].message.content for seed in range(2)]
    assert [reply.json()["choices"][0]["message"]["content"] for reply in asyncio.run(ask_all())] == expected * 32


@pytest.mark.slow
def test_a_full_queue_is_a_429_and_a_client_that_disconnects_frees_its_slot(folder_of, tmp_path):
    # The model can't end this reply, and would need minutes to reach the cap.
    endless = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 90_000}}}
    long, short = (
        {"messages": HELLO, "max_tokens": 90_000, "response_format": endless},
        {"messages": HELLO, "max_tokens": 1},
    )
    with service(tmp_path, "--model", folder_of("long"), "--max-samples", 1, "--kv-cache-gb", 0.058) as served:

        def status():
            return served.client.post(
                "/v1/chat/completions", json=short | {"max_tokens": 1000, "stop": "a"}
            ).status_code

        with served.client.stream("POST", "/v1/chat/completions", json=long | {"stream": True}) as stream:
            assert (stream.status_code, status()) == (200, 429)
        wait_for(lambda: status() == 200, 20)
        with pytest.raises(httpx.ReadTimeout):
            served.client.post("/v1/chat/completions", json=long, timeout=0.5)
        wait_for(lambda: status() == 200, 20)  # the KV cache has no room for both


@pytest.mark.slow
def test_schemathesis_finds_no_5xx(served, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/openapi.json", "--seed", "0"]
    command += ["-H", f"Authorization: Bearer {KEY}", "--checks", "not_a_server_error", "--max-examples", "25"]
    command += ["--request-timeout", "120"]  # the first request loads the model
    result = subprocess.run([*command, "--phases", "fuzzing"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_chat_takes_images_as_data_urls_within_limits_and_fetches_none(folder_of, tmp_path):
    name, listener = str(folder_of("idefics3")), socket.create_server(("127.0.0.1", 0))

    def ask(*pictures):
        urls = [x if isinstance(x, str) else f"data:image/png;base64,{base64.b64encode(x).decode()}" for x in pictures]
        parts = [{"type": "text", "text": "See"}, *({"type": "image_url", "image_url": {"url": url}} for url in urls)]
        request = {"model": name, "messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 1}
        return client.chat.completions.create(**request, logprobs=True).choices[0].logprobs.content[0].logprob

    picture = PIL.Image.fromarray(tiny.picture(0, 700, 700))  # over the limit on text
    picture.save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    processor = transformers.AutoProcessor.from_pretrained(name)
    inputs = processor(text="user:See<image></s>assistant:", images=picture, return_tensors="pt")
    logits = transformers.AutoModelForImageTextToText.from_pretrained(name)(**inputs).logits
    expected = logits[0, -1, : len(processor.tokenizer)].log_softmax(0)
    with listener, service(tmp_path, "--model", name) as served:
        with openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEY, max_retries=0) as client:
            assert ask(content) == pytest.approx(expected.max().item(), abs=1e-4)
            picked = client.chat.completions.create(model=name, messages=HELLO, extra_body={"choices": ["yes", "no"]})
            assert picked.choices[0].message.content in ("yes", "no")  # with no space, which this template leaves to it
            for pictures, message in [
                ([f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"], "fetches no URL"),
                ([str(tmp_path / "a.png")], "fetches no URL"),
                ([b"x"] * 17, "limit is 16"),
                ([content[:5000]], "truncated"),
            ]:
                with pytest.raises(openai.BadRequestError, match=message):
                    ask(*pictures)
            with pytest.raises(openai.APIStatusError, match="17 MB"):
                ask(*[content] * 10)
            other_dialects_see_the_same_image(served, client, name, base64.b64encode(content).decode())
        assert not select.select([listener], [], [], 0)[0]


def other_dialects_see_the_same_image(served, client, name, data):
    def user(*parts):
        return [{"role": "user", "content": list(parts)}]

    url, usual = f"data:image/png;base64,{data}", {"model": name, "extra_body": {"seed": 0}}
    chat = user({"type": "image_url", "image_url": {"url": url}})
    expected = client.chat.completions.create(messages=chat, max_tokens=8, **usual)
    response = client.responses.create(
        input=user({"type": "input_image", "image_url": url}), max_output_tokens=8, **usual
    )
    chat = user({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}})
    with anthropic.Anthropic(base_url=served.url, api_key=KEY, max_retries=0) as other:
        message = other.messages.create(messages=chat, max_tokens=8, **usual)
        counted = other.messages.count_tokens(model=name, messages=chat)
    assert response.output_text == message.content[0].text == expected.choices[0].message.content
    assert response.usage.input_tokens == counted.input_tokens == expected.usage.prompt_tokens
