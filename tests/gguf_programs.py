"""Real llama.cpp and Ollama servers on loopback, and text that tokenizers often disagree on."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import httpx
import pytest
from servers import wait_for

EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
"""By default, llama.cpp rounds its KV cache to fp16."""
AWKWARD = {
    "emoji": ["🦊", "a👩‍👩‍👧‍👦b 🏳️‍🌈 👍🏽", "🇯🇵🇧🇷 ❤️ ❤", "1️⃣2️⃣"],
    "CJK": ["木の年輪を数える。", "边材是树干的外层，12年", "나무의 변재 ３개", "全角　空白"],  # noqa: RUF001
    "other scripts": ["Заболонь дуба", "خشب النسغ ١٢٣", "लकड़ी का तना", "กระพี้ไม้", "İstanbul ǅ ß"],
    "marks, in NFC": ["café naïve Việt", "q\u0307\u0301 x\u0338y", " \u0301a", "שָׁלוֹם"],
    "marks, not in NFC": ["cafe\u0301", "Vie\u0323\u0302t", "\u1112\u1161\u11ab", "\u212b"],
    "digits": ["1234567890123", "3.14159 -0.5e-10", " 1  22   333\n4444", "a1b22c333", "x² ½ Ⅷ", "1,000,000"],
    "whitespace": [" ", "   ", "a" + " " * 37 + "b", "\t\t a\t", "a \n \n\n  b ", "a\xa0\xa0b\u2003c\u2028d", "\n" * 9],
    "CRLF": ["a\r\nb\r\n\r\n", "\r", "end.\r\n  next \r\n", "\n\r\n\r"],
    "control characters": ["a\x00b", "\x01\x02\x07\x08", "\x1b[31mred\x1b[0m", "\x7f\x85\x0b\x0c", "\ufeffa\u200bb"],
    "rare control characters": ["a\x04b", "\x06\x13\x14\x16", "a\x1c\x1d\x1e\x1f b"],
    "contractions": ["I'm sure they'll say we've won't", "IT'S HE'D We'Re", "it\u2019s 'tis ''s o'clock", " 's"],
    "punctuation and code": ["a==b->c!!!", 'f("x")\n{\n}\n', "https://a.b/c?d=1&e=%20", "$5+<7>^~|", "a , b . c !"],
    "special tokens": [
        "<|im_start|>user\nhi<|im_end|>\n",
        "a <|endoftext|> b",
        "<|im_end",
        "<think>x</think><|eot_id|>",
    ],
}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on the PATH")


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _server(command, port, health, environment):
    """Yields a function that posts JSON and returns the reply's."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):

        def log_end():
            log.seek(0)
            return log.read()[-3000:]

        def is_ready():
            assert process.poll() is None, log_end()
            with suppress(httpx.TransportError):
                return client.get(health).is_success

        def post(path, **body):
            response = client.post(path, json=body)
            assert response.is_success, f"{response.text}\n{log_end()}"
            return response.json()

        try:
            wait_for(is_ready)
            yield post
        finally:
            process.terminate()


def llama_server(model, *flags, parallel=1):
    port = _free_port()
    command = ["llama-server", "--model", model, "--host", "127.0.0.1", "--port", port, "--offline", "--threads", 1]
    return _server([*command, "--ctx-size", 512 * parallel, "--parallel", parallel, *flags], port, "/health", None)


@contextmanager
def ollama(parallel=1):
    """With a home and a model store of its own, and no cloud features. `.create(name, folder)` reads a Modelfile."""
    with tempfile.TemporaryDirectory() as home:
        port = _free_port()
        own = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_HOST": f"127.0.0.1:{port}"}
        own["OLLAMA_NUM_PARALLEL"] = str(parallel)
        environment = own | {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1", "PATH": os.environ["PATH"]}

        def create(name, folder):
            done = subprocess.run(["ollama", "create", name], cwd=folder, env=environment, capture_output=True)
            assert done.returncode == 0, done.stderr[-500:]

        with _server(["ollama", "serve"], port, "/", environment) as post:
            post.create = create
            yield post
