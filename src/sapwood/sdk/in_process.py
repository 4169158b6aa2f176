"""`InProcessTaskApp`: a task app on a thread of the script that trains with it."""

import asyncio
import threading
from typing import Self

from starlette.types import ASGIApp

from sapwood.net.server import serving
from sapwood.net.sockets import listen, url_of
from sapwood.sdk.task_app import TaskApp


class InProcessTaskApp:
    """A context manager, plain or async. It takes a `TaskApp` or any ASGI app, and port 0 takes any free one."""

    url: str

    def __init__(self, app: TaskApp | ASGIApp, port: int = 0, *, host: str = "127.0.0.1") -> None:
        self._app, self._address = app, (host, port)

    def __enter__(self) -> Self:
        app = self._app._asgi(self._address[0]) if isinstance(self._app, TaskApp) else self._app
        listener = listen(*self._address)  # connections queue from here on, so there is nothing to wait for
        self.url, self._stop = url_of(listener), threading.Event()

        async def serve() -> None:
            with listener:
                async with serving(app, listener):
                    while not self._stop.is_set():
                        await asyncio.sleep(0.1)

        self._thread = threading.Thread(target=lambda: asyncio.run(serve()), name="task app", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        await asyncio.to_thread(self.__exit__)
