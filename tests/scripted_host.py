"""A run's endpoint on loopback, whose episodes say what a test has scripted. Only the logits are not real."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import tiny
import transformers
from templates import tokenizer_for

from sapwood import SamplingParams
from sapwood.chat.template import ChatTemplate
from sapwood.core.records import Token
from sapwood.engine.model.vocabulary import Vocabulary
from sapwood.engine.sampler.request import Request
from sapwood.net.server import serving
from sapwood.text.rollout.episode_host import EpisodeHost
from sapwood.text.rollout.policy import Policy

QWEN = "qwen3_5_think"


def qwen_call(name, **arguments):
    """As Qwen3.5 writes it, but without the line breaks, so the template can't have written it."""
    written = "".join(f"<parameter={key}>{value}</parameter>" for key, value in arguments.items())
    return f"<tool_call><function={name}>{written}</function></tool_call>"


class Script:
    """Says each line a token at a time, and then ends its turn. A line may be a list of texts and exceptions."""

    def __init__(self, lines, name):
        self.lines, self.params, self._tokenizer = list(lines), [], tokenizer_for(name)
        config = transformers.LlamaConfig(max_position_embeddings=10**6)
        self._vocabulary = Vocabulary(name, self._tokenizer, config, None, len(self._tokenizer), None)
        template, sampler = ChatTemplate(self._tokenizer, [tiny.EOS]), SimpleNamespace(model_name=name, version=0)
        self.policy = Policy(self._complete, template, SamplingParams(max_tokens=2000), 0, sampler)

    @property
    def prompts(self):
        return [self.policy.template.decode(call.prompt) for call in self.policy.calls]

    def extends(self, turn):
        """Whether that call's prompt begins with the very tokens of the call before."""
        before, after = self.policy.calls[turn - 1 : turn + 1]
        whole = (*before.prompt, *before.sample.tokens)
        return after.prompt[: len(whole)] == whole

    async def _complete(self, prompt, params, watcher):
        self.params.append(params)
        line, request = self.lines.pop(0), Request(self._vocabulary, None, prompt, params, watcher)
        said = ""
        for piece in [*([line] if isinstance(line, str) else line), self.policy.template.dialect.reply_ends[0]]:
            if isinstance(piece, Exception):
                raise piece
            said += piece
            if params.grammar and self._tokenizer.decode(request.tokens[len(prompt) :]).startswith(said):
                continue  # the grammar has forced it
            for token in self._tokenizer.encode(piece, add_special_tokens=False):
                if not request.stop_reason:
                    request.accept(Token(token, 0.0), None)
                    await asyncio.sleep(0)
        return request.sample()


class ScriptedHost:
    def __init__(self, url):
        self.url, self.app = url, EpisodeHost()

    @contextmanager
    def episode(self, *lines, template=QWEN):
        script = Script(lines, template)
        with self.app.session(script.policy) as script.session:
            script.url = f"{self.url}/r/{script.session.token}"
            yield script


@contextmanager
def scripted_host():
    async def serve():
        async with serving(host.app, listener):
            await asyncio.to_thread(stop.wait)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, stop = ScriptedHost(f"http://127.0.0.1:{listener.getsockname()[1]}"), threading.Event()
        (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
        try:
            yield host
        finally:
            stop.set()
            thread.join()
