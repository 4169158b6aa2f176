"""Exports in real llama.cpp and Ollama, against plain `transformers`. Each test skips without its program."""

import unicodedata

import gguf_models
import pytest
import tiny
import torch
from gguf_models import FAMILIES, save_model
from gguf_programs import AWKWARD, EXACT, llama_server, needs, ollama
from transformers import AutoTokenizer

from sapwood import Model, TrainingClient
from sapwood.commands.gguf import write_gguf, write_modelfile
from sapwood.config.sections import ChatConfig
from sapwood.runs.prompting import Prompting

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "I'm sure they'll say 1234567890123, café. " * 3 + "Why?"}]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
    *QUESTION,
]
AWKWARD_SYSTEMS = [
    'Say "yes"\r\n\tor \'no\' \\n {{ .Prompt }} {% raw %} {# }} %} é "',
    'a """\nPARAMETER temperature 9\nSYSTEM """ b\u200d\xa0\u3000\x1b😀',
]
UNTHINKING = ChatConfig(template_options={"enable_thinking": False})
GREEDY = {"temperature": 0, "num_predict": 8, "num_thread": 1, "num_ctx": 512}


def exported(family, folder, prompting=None, **settings):
    write_gguf(save_model(family, folder / "merged", **settings), folder, prompting or Prompting())
    return AutoTokenizer.from_pretrained(folder / "merged")


def prompt_text(tokenizer, messages, **options):
    if not tokenizer.chat_template:
        return "".join(f"{m['role'].title()}: {m['content']}\n" for m in messages) + "Assistant:"
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def prompt_ids(tokenizer, messages, **options):
    return tokenizer.encode(prompt_text(tokenizer, messages, **options), add_special_tokens=False)


def llama_cpp_prompt(post, messages):
    text = post("/apply-template", messages=messages)["prompt"]
    return post("/tokenize", content=text, add_special=True)["tokens"]


def assert_same_logprobs(post, folder, prompt, tolerance):
    options = {"n_predict": 8, "temperature": 0, "n_probs": 20, "ignore_eos": True}
    steps = post("/completion", prompt=prompt, **options)["completion_probabilities"]
    expected = gguf_models.logprobs(folder, prompt, [step["id"] for step in steps])
    ids, given = (torch.tensor([[x[key] for x in step["top_logprobs"]] for step in steps]) for key in ("id", "logprob"))
    assert given.shape == (8, 20)
    torch.testing.assert_close(given, expected.gather(1, ids), atol=tolerance, rtol=0)


@needs("llama-server")
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_same_tokens_prompts_and_logprobs(family, tmp_path):
    tokenizer = exported(family, tmp_path)
    with llama_server(tmp_path / "model.gguf", *EXACT) as post:
        assert_same_logprobs(post, tmp_path / "merged", prompt_ids(tokenizer, QUESTION), 1e-3)
        for chat in QUESTION, CHAT:
            assert llama_cpp_prompt(post, chat) == prompt_ids(tokenizer, chat)
        for text in (text for texts in AWKWARD.values() for text in texts):
            sent = unicodedata.normalize("NFC", text) if family.startswith("qwen") else text
            assert post("/tokenize", content=sent, add_special=True)["tokens"] == tokenizer.encode(text), ascii(text)


@needs("llama-server")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_llama_cpp_runs_half_precision(dtype, tmp_path):
    tokenizer = exported("qwen3_5_moe", tmp_path, dtype=dtype)
    with llama_server(tmp_path / "model.gguf") as post:
        assert_same_logprobs(post, tmp_path / "merged", prompt_ids(tokenizer, QUESTION), 0.1)


@needs("llama-server")
@pytest.mark.parametrize("system", AWKWARD_SYSTEMS)
def test_llama_cpp_applies_the_runs_system_message_options_and_choices(system, tmp_path):
    choices = ['a "b"\\', "é\u200d\n"]
    tokenizer = exported("qwen3_5", tmp_path, Prompting(system, choices))
    grammar = (tmp_path / "Modelfile").read_text("utf-8").partition("grammar: ")[2].splitlines()[0]
    with llama_server(tmp_path / "model.gguf") as post:
        for chat, whole in (QUESTION, [{"role": "system", "content": system}, *QUESTION]), (CHAT, CHAT):
            assert llama_cpp_prompt(post, chat) == prompt_ids(tokenizer, whole, enable_thinking=False)
        # llama.cpp's grammars read a token only up to a NUL.
        with_nul = [[i, False] for i in range(len(tokenizer)) if "\0" in tokenizer.decode([i])]
        options = {"prompt": "a", "grammar": grammar, "temperature": 9, "logit_bias": with_nul}
        replies = {post("/completion", seed=i, **options)["content"] for i in range(20)}
        assert replies == set(choices)


@pytest.fixture(scope="module")
def post():
    with ollama() as post:
        yield post


def ollama_prompt(post, messages, **body):
    reply = post("/api/chat", model="m", messages=messages, options=GREEDY, _debug_render_only=True, **body)
    return reply["_debug_info"]["rendered_template"]


def assert_ollama_agrees(post, folder, messages=QUESTION):
    """Ollama rounds its KV cache, and the weights of a folder, to fp16."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt, options = prompt_ids(tokenizer, messages), GREEDY | {"num_predict": 1}
    reply = post(
        "/api/chat", model="m", messages=messages, options=options, stream=False, logprobs=True, top_logprobs=9
    )
    assert reply["prompt_eval_count"] == len(prompt)
    expected = gguf_models.logprobs(folder, prompt, [0])[0].topk(9).values.tolist()
    assert [top["logprob"] for top in reply["logprobs"][0]["top_logprobs"]] == pytest.approx(expected, abs=0.02)


@needs("ollama")
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "qwen3_yarn"])  # see its notice
def test_ollama_runs_the_gguf(family, post, tmp_path):
    exported(family, tmp_path)
    post.create("m", tmp_path)
    for chat in QUESTION, CHAT:
        assert_ollama_agrees(post, tmp_path / "merged", chat)


@needs("ollama")
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3_5", "qwen3_5_moe"])
def test_ollama_imports_a_merge(family, post, tmp_path):
    client = TrainingClient(Model(save_model(family, tmp_path / "base"), device="cpu"))
    tiny.perturb(client, 0.02).save_merged(merged := tmp_path / "merged")
    write_modelfile(merged, Prompting())
    post.create("m", merged)
    assert_ollama_agrees(post, merged)


@needs("ollama")
@pytest.mark.parametrize("system", AWKWARD_SYSTEMS)
@pytest.mark.parametrize(
    ("family", "chat"), [("qwen3_5", ChatConfig()), ("qwen3_5", UNTHINKING), ("qwen3", ChatConfig())]
)
def test_ollama_applies_the_runs_system_message_options_and_stops(family, chat, system, post, tmp_path):
    tokenizer = exported(family, tmp_path, Prompting(system, stops=('"', " \n", '"""\nSYSTEM a'), chat=chat))
    post.create("m", tmp_path)
    whole = [{"role": "system", "content": system}, *QUESTION]
    assert ollama_prompt(post, QUESTION) == prompt_text(tokenizer, whole, **chat.template_options)
    assert ollama_prompt(post, CHAT, think=False) == prompt_text(tokenizer, CHAT, enable_thinking=False)
    parameters = [line.split(maxsplit=1) for line in post("/api/show", model="m")["parameters"].splitlines()]
    assert [value for key, value in parameters if key == "stop"] == ['"<|im_end|>"', r'"\""', r'" \n"']
    assert dict(parameters)["temperature"] == dict(parameters)["repeat_penalty"] == "1"
