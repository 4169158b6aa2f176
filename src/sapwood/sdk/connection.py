"""The SDK's connection and API key: to the service at a URL, or to an embedded one started for the script."""

import atexit
import logging
import os
import secrets
import subprocess
import sys
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from sapwood.core.errors import InputError, SapwoodError
from sapwood.net.addresses import is_loopback, listen, parse_url, shown_url, url_of
from sapwood.net.client import HttpClient, HttpReply, UnreachableError
from sapwood.net.keys import checked_key, load_env_file, setting
from sapwood.system.children import start_sapwood
from sapwood.system.files import read_text, write_atomically
from sapwood.system.secrets import remember_secrets

log = logging.getLogger(__name__)

KEY_VARIABLE = "SAPWOOD_API_KEY"


def default_data_dir() -> Path:
    return Path(setting("SAPWOOD_DATA_DIR") or user_data_path("sapwood", appauthor=False)).expanduser()


def key_path(data_dir: Path) -> Path:
    return data_dir / "api_key"


def new_key() -> str:
    return f"tml-{secrets.token_urlsafe(32)}"  # Tinker's client takes no key without this prefix


def stored_key(data_dir: Path, create: bool = False) -> str | None:
    path = key_path(data_dir)
    if not path.exists():
        if not create:
            return None
        write_atomically(path, new_key() + "\n", mode=0o600)
    if not (key := read_text(path).strip()):
        raise InputError(f"{path} is empty. Delete it to have a new key made.")
    return checked_key(key, str(path))


Json = dict[str, Any]
_starting = threading.Lock()


@dataclass(frozen=True)
class Connection:
    """With no URL, it connects to an embedded service: a child process that starts at the first request."""

    url: str | None
    key: str | None = field(repr=False)

    @classmethod
    def to(cls, url: str | None, key: str | None) -> "Connection":
        if not (url and key):
            load_env_file()
        url = url or setting("SAPWOOD_URL")
        if url is None:
            if key:
                log.warning("api_key has no effect, because with no URL or SAPWOOD_URL the service is embedded.")
            return cls(None, None)
        is_local = is_loopback(parse_url(url).host)
        key = key or setting(KEY_VARIABLE) or (stored_key(default_data_dir()) if is_local else None)
        if key is None:
            raise InputError(f"the service at {shown_url(url)} needs its key. Set {KEY_VARIABLE}.")
        remember_secrets([key])
        return cls(url.rstrip("/").removesuffix("/v1"), checked_key(key, "the service's key"))

    @property
    def http(self) -> HttpClient:
        url, key = (self.url, self.key) if self.url else _embedded(default_data_dir().resolve())
        advice = "Is `sapwood serve` running there?" if self.url else ""
        return HttpClient(self._name, url, key, timeout_seconds=600, connect_seconds=10, advice=advice)

    def request(
        self,
        method: str,
        path: str,
        json: Json | None = None,
        params: Json | None = None,
        headers: Json | None = None,
        is_text: bool = False,
    ) -> HttpReply:
        reply = replace(self.http, headers=headers or {}).request_blocking(method, path, json, params)
        return self.checked(reply, is_text)

    def checked(self, reply: HttpReply, is_text: bool = False) -> HttpReply:
        if reply.is_ok and (is_text or reply.json is not None):  # a proxy's login page is a 200 too
            return reply
        try:
            message = reply.json["error"]["message"]
        except (KeyError, TypeError):
            message = f"{self._name} answered {reply.summary}"
        if reply.status == 401:
            message = f"{self._name} refused the key. Set {KEY_VARIABLE} to the service's key."
        if reply.status in (502, 503, 504):  # from a proxy in front of the service
            raise UnreachableError(message)
        raise (InputError if 400 <= reply.status < 500 and reply.status != 429 else SapwoodError)(message)

    @property
    def _name(self) -> str:
        return f"the service at {shown_url(self.url)}" if self.url else "the embedded service"


@dataclass(frozen=True)
class _Embedded:
    process: subprocess.Popen[bytes]
    url: str
    key: str = field(repr=False)


_started: dict[Path, _Embedded] = {}


def _embedded(data_dir: Path) -> tuple[str, str]:
    """The embedded service's URL and key. The service is started if it is not running, or has died."""
    with _starting:
        if data_dir not in _started or _started[data_dir].process.poll() is not None:
            _started[data_dir] = _start(data_dir)
        return _started[data_dir].url, _started[data_dir].key


def _start(data_dir: Path) -> _Embedded:
    """Starts an embedded service on a socket that is already listening, so requests simply wait until it is up."""
    key = new_key()
    # Its jobs can import what the script can.
    environment = os.environ | {KEY_VARIABLE: key, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with listen("127.0.0.1", 0) as listener:
        arguments = ["serve", "--data-dir", str(data_dir), "--embedded", str(listener.fileno())]
        process = start_sapwood(arguments, environment, None, keep_open=listener.fileno())
        assert process.stdin is not None
        atexit.register(process.communicate)  # closing its stdin stops it
        os.register_at_fork(after_in_child=process.stdin.close)  # so a forked child can't keep stdin open
        return _Embedded(process, url_of(listener), key)
