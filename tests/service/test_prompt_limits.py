"""A prompt that is far too long is refused without being tokenized whole, and no other is refused early."""

import asyncio
import threading
from pathlib import Path
from random import Random

import httpx
import pytest
import tiny
from servers import MockApp, ask
from tokenizers import ByteLevelBPETokenizer

import sapwood
from sapwood.api.generation import in_prompt_thread
from sapwood.chat.template import ChatTemplate
from sapwood.chat.token_limit import CHUNK_CHARACTERS, TokenLimit
from sapwood.core.errors import PromptTooLongError


@pytest.mark.parametrize("kind", ["code", "spaces", "marks", "mixed"])
def test_a_text_of_exactly_the_limit_passes_however_long_its_tokens_are(kind):
    code, mark = Path(__file__).read_text(), "<|a_rather_long_special_token|>"
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([code, " " * 1024] * 2, vocab_size=900, special_tokens=[mark], show_progress=False)
    parts = {"code": [code], "spaces": [" " * 4000], "marks": [mark], "mixed": [" " * 999, mark, "é🙂"]}[kind]
    text, random = "", Random(0)
    while len(text) < 5 * CHUNK_CHARACTERS:
        text += random.choice(parts)
    TokenLimit(len(tokenizer.encode(text)), "").check(text, tokenizer.encode)


@pytest.mark.parametrize("role", ["system", "user", "assistant", None])
def test_a_far_longer_prompt_is_refused_after_one_chunk(role, monkeypatch):
    tokenizer, text, lengths = tiny.make_tokenizer(), "many words " * 200_000, []
    template, encode = ChatTemplate(tokenizer), type(tokenizer).encode
    template.token_limit = TokenLimit(2000, "the cause")
    monkeypatch.setattr(type(tokenizer), "encode", lambda own, x, **k: lengths.append(len(x)) or encode(own, x, **k))
    chat = [{"role": role, "content": text}, {"role": "user", "content": "Well?"}]
    with pytest.raises(PromptTooLongError, match=r"over the limit of 2000 tokens \(the cause\)"):
        template.encode(chat) if role else template.encode_text(text)
    assert sum(lengths) < 2 * CHUNK_CHARACTERS


def test_only_two_prompts_are_tokenized_at_once():
    async def threads():
        return await asyncio.gather(*(in_prompt_thread(threading.get_ident) for _ in range(200)))

    assert len(set(asyncio.run(threads()))) <= 2


def test_a_task_app_is_told_of_a_long_prompt_and_of_a_route_that_is_missing(config_of):
    replies = []

    def rollout(body):
        if not replies:
            replies.append(ask(body, messages=[{"role": "user", "content": "word " * 600_000}]))
            url = replies[0].request.url
            for path in (url.path.replace("chat/completions", "embeddings"), "/r/stale/v1/chat/completions"):
                replies.append(httpx.post(url.copy_with(path=path), content=b"not JSON", trust_env=False))
            replies.append(httpx.get(url.copy_with(path=url.path.replace("chat/completions", "models/any"))))
        return 200, {"metrics": {"mean_return": len(ask(body, max_tokens=3).text) % 3}}

    with MockApp(rollout) as app:
        env = f"env={{name: task_app, url: '{app.url}', concurrency: 1}}"
        sapwood.train(config_of(env, "loop.iterations=1", "loop.batch_size=1", "eval.every_steps=0"))
    assert [reply.status_code for reply in replies] == [400, 404, 401, 200]
    assert "characters, which is over" in replies[0].text and "context_length_exceeded" in replies[0].text
    assert "POST /v1/chat/completions" in replies[1].text
