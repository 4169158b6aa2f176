"""The HTTP client that every outgoing request goes through."""

import asyncio
import shutil
import ssl
import subprocess
from contextlib import aclosing, suppress

import pytest
from servers import MockApp

from sapwood import InputError, SapwoodError
from sapwood.config.cluster import EngineConfig
from sapwood.engine.remote.servers import SERVERS
from sapwood.net import client as client_module
from sapwood.net.addresses import listen, url_of
from sapwood.net.client import ConnectionPool, HttpClient, UnreachableError
from sapwood.sdk.connection import Connection

KEY = "Zq7-a-key-for-tests"


@pytest.mark.parametrize(
    ("statuses", "last", "tries"), [([503, None, 429, 200], 200, 4), ([400, 200], 400, 1), ([500] * 5, 500, 4)]
)
def test_only_a_busy_failing_or_silent_server_is_tried_again(statuses, last, tries):
    replies = iter([status and (status, {}) for status in statuses])
    with MockApp(lambda body: next(replies)) as app:
        assert HttpClient("the app", app.url).post_retrying("/rollout", {}, [0, 0, 0]).status == last
    assert len(app.bodies) == tries


def test_a_key_that_a_server_quotes_in_part_is_hidden():
    with MockApp(key="another") as app:
        client = HttpClient("the app", app.url, KEY, "X-API-Key")
        replies = [client.request_blocking("GET", "/info"), asyncio.run(client.request("GET", "/info"))]
    assert app.keys == [KEY, KEY]
    for reply in replies:
        assert reply.summary.startswith("401") and "[hidden]" in reply.summary
        assert "Zq7" not in reply.summary + repr(client)


def test_a_server_that_hangs_up_is_named_with_the_advice():
    with (
        MockApp(lambda body: None) as app,
        pytest.raises(UnreachableError, match=r"^the app can't be .*\. Start it\.$"),
    ):
        HttpClient("the app", app.url, advice="Start it.").request_blocking("POST", "/rollout", {})


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_https_on_loopback_trusts_ssl_cert_file(tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey rsa -nodes -keyout key -out cert -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    monkeypatch.setattr(client_module, "_tls", client_module._tls.__wrapped__)  # not a context from an earlier test
    app, context = MockApp(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    app.socket = context.wrap_socket(app.socket, server_side=True)
    with app:
        client = HttpClient("the app", app.url.replace("http:", "https:"))
        assert asyncio.run(client.request("GET", "/info")).json == {"count": 10}


def test_a_page_in_place_of_the_services_json_is_an_error():
    with MockApp(lambda body: (200, "Please log in")) as app, pytest.raises(SapwoodError, match="200: Please log in"):
        Connection(app.url, KEY).request("POST", "/cancel", {})


def test_an_engine_that_is_slow_to_answer_is_not_called_a_wrong_url():
    with listen("127.0.0.1", 0) as silent, pytest.raises(SapwoodError, match="has not answered") as caught:
        config = EngineConfig(name="vllm", url=url_of(silent), timeout_seconds=0.1)
        asyncio.run(SERVERS["vllm"](url_of(silent), config).connect())
    assert not isinstance(caught.value, InputError)


def test_a_pool_reuses_a_connection_and_closes_those_that_stay_idle():
    async def answer(reader, writer):
        connections.append(writer)
        with suppress(asyncio.IncompleteReadError):
            while await reader.readuntil(b"\r\n\r\n"):
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def main():
        async with (
            await asyncio.start_server(answer, "127.0.0.1", 0) as server,
            aclosing(ConnectionPool(8, 600)) as pool,
        ):
            client = HttpClient("the server", f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", pool=pool)
            await asyncio.gather(*(client.request("GET", "/") for _ in range(30)))
            assert len(connections) == 8
            pool._idle_seconds = 0
            await client.request("GET", "/")
            assert [writer.is_closing() for writer in connections] == [True] * 8 + [False]

    connections = []
    asyncio.run(main())
