"""Clients that stall are dropped, and clients that are merely slow, or are kept waiting, are not."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager, suppress

import pytest
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from sapwood.net.addresses import listen
from sapwood.net.connections import MIN_BODY_BYTES, ConnectionLimits
from sapwood.net.server import new_app, require_key, serving

STALL = 0.2
KEYED = b"Host: x\r\nAuthorization: Bearer key\r\n"


def post(path, body=b"{}", headers=KEYED, length=None):
    return b"POST %s HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n%s" % (path, headers, length or len(body), body)


class Server:
    def __init__(self):
        self.bodies, self.release, self.waiting = [], asyncio.Event(), asyncio.Semaphore(0)
        self.app = app = new_app("test", self.guard, binary_paths=["/take"])

        @app.get("/large")
        async def large():
            return Response(bytes(20_000_000))

        @app.post("/take")
        async def take(request: Request):
            self.bodies.append(await request.body())
            return "done"

        @app.post("/wait")
        async def wait():
            self.waiting.release()
            await self.release.wait()
            return "done"

        @app.post("/stream")
        async def stream():
            async def parts():
                for part in ("first", "done"):
                    await asyncio.sleep(2 * STALL)
                    yield part

            return StreamingResponse(parts())

    def guard(self, path, headers):
        if path != "/large":
            require_key("key", headers, False)
        return 10**7

    @asynccontextmanager
    async def running(self, **limits):
        self.writers = []
        with listen("127.0.0.1", 0) as listener:
            self.address = listener.getsockname()
            async with serving(self.app, listener, ConnectionLimits(**{"stall_seconds": STALL} | limits)):
                async with asyncio.timeout(60):
                    yield self
                for writer in self.writers:
                    writer.close()

    async def connect(self, sent=b""):
        reader, writer = await asyncio.open_connection(*self.address)
        self.writers.append(writer)
        writer.write(sent)
        return reader, writer


async def until_closed(reader):
    with suppress(ConnectionResetError):
        return await reader.read()


def test_a_client_that_stalls_at_any_point_is_dropped_and_half_a_body_is_not_acted_on():
    async def main():
        async with Server().running() as server:
            stalls = [
                b"",
                b"PUT /ta",
                b"POST /take HTTP/1.1\r\nHost: x\r\nX-Half: a",
                post(b"/take", b"half", length=50),
                post(b"/take", b"half", b"Host: x\r\n", length=50),
                post(b"/take", headers=b"Host: x\r\n"),
            ]
            for reader, _ in [await server.connect(sent) for sent in stalls]:
                await until_closed(reader)
            reader, writer = await server.connect(post(b"/take"))
            await reader.readuntil(b"done")
            writer.write(b"POST /ta")
            await until_closed(reader)
        assert server.bodies == [b"{}"]

    asyncio.run(main())


@pytest.mark.parametrize("start", [b"GET /", post(b"/take", b"", length=10**6)])
def test_a_trickle_of_bytes_does_not_keep_a_connection(start):
    async def main():
        async with Server().running() as server:
            reader, writer = await server.connect(start)
            closed = asyncio.create_task(until_closed(reader))
            while not (await asyncio.wait([closed], timeout=STALL / 10))[0]:
                writer.write(b"a")

    asyncio.run(main())


def test_a_client_that_never_reads_its_reply_is_dropped():
    async def main():
        async with Server().running() as server:
            with socket.create_connection(server.address) as client, pytest.raises(ConnectionError):
                client.sendall(b"GET /large HTTP/1.1\r\nHost: x\r\n\r\n")
                while True:  # blank lines, to find out without reading when the other end has gone
                    await asyncio.sleep(STALL / 4)
                    client.send(b"\n")

    asyncio.run(main())


def test_slow_replies_streams_uploads_and_a_trusted_idle_connection_outlast_the_timeout():
    async def main():
        async with Server().running() as server:
            (waiting, _), (streaming, _), (idle, again) = [
                await server.connect(post(path)) for path in (b"/wait", b"/stream", b"/take")
            ]
            await idle.readuntil(b"done")
            uploading, upload = await server.connect(post(b"/take", b"", length=16 * MIN_BODY_BYTES))
            for _ in range(16):
                await asyncio.sleep(STALL / 4)
                upload.write(bytes(MIN_BODY_BYTES))
            server.release.set()
            again.write(post(b"/take"))
            for reader in (waiting, streaming, idle, uploading):
                await reader.readuntil(b"done")

    asyncio.run(main())


def test_the_time_for_which_the_server_is_blocked_is_not_held_against_a_client():
    async def main():
        async with Server().running() as server:
            request = post(b"/take")
            reader, writer = await server.connect(request[:9])
            await asyncio.sleep(STALL / 4)
            time.sleep(2 * STALL)
            await asyncio.sleep(STALL / 10)
            writer.write(request[9:])
            await reader.readuntil(b"done")

    asyncio.run(main())


def test_at_the_cap_a_silent_connection_makes_room_and_a_busy_one_does_not():
    async def main():
        async with Server().running(stall_seconds=600, max_connections=2) as server:
            trusted, again = await server.connect(post(b"/take"))
            await trusted.readuntil(b"done")
            silent, _ = await server.connect()
            busy, _ = await server.connect(post(b"/wait"))
            await until_closed(silent)
            again.write(post(b"/wait"))
            for _ in range(2):
                await server.waiting.acquire()
            refused = await until_closed((await server.connect())[0])
            assert refused.startswith(b"HTTP/1.1 503") and b"2 connections, which is its limit" in refused
            server.release.set()
            for reader in (trusted, busy):
                await reader.readuntil(b"done")

    asyncio.run(main())
