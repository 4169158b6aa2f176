"""What a config may access. A local config may access anything; the service restricts a submitted one.

Each check sits where a value becomes a path, an import, a model or a URL, so a new option of those types is covered.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from sapwood.core.errors import InputError
from sapwood.net.addresses import is_loopback, parse_url


@dataclass(frozen=True)
class Permissions:
    models: Collection[str]
    code: bool = False
    files: bool = False
    """The server's files, and the accounts that it is logged in to."""
    variables: Collection[str] = ()
    hosts: Collection[str] = ()
    """The hosts allowed besides loopback. `*` allows any."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The limits on a job's sizes that the operator has changed."""
    uploads: Collection[Path] = ()


_current: ContextVar[Permissions | None] = ContextVar("permissions", default=None)


@contextmanager
def restricted_to(permissions: Permissions | None) -> Iterator[None]:
    token = _current.set(permissions)
    try:
        yield
    finally:
        _current.reset(token)


def _refusal(action: str, flag: str) -> InputError:
    return InputError(f"a submitted job can't {action}, unless the service is started with {flag}")


def permit_code(reference: str) -> None:
    if (granted := _current.get()) and not granted.code:
        raise _refusal(f"import or run code ({reference})", "--allow-code")


def permit_files(action: str, path: Path | None = None) -> None:
    if (granted := _current.get()) and not (granted.files or granted.code) and path not in granted.uploads:
        raise _refusal(action, "--allow-files")


def permit_interpolations(text: str) -> str:
    """Refuses all but allowed variables. Even `${key}` can expand to gigabytes, so clients resolve it first."""
    if granted := _current.get():
        for found in re.finditer(r"(?<!\\)(?:\\\\)*\$\{(?:oc\.env:(\w+)\})?", text):
            if found[1] not in granted.variables:
                raise _refusal("use ${...}, or read the server's environment", f"--allow-env {found[1] or 'NAME'}")
    return text


def permit_variable(name: str) -> None:
    if (granted := _current.get()) and name not in granted.variables:
        raise _refusal(f"use the server's {name}", f"--allow-env {name}")


def is_offered_model(name: str) -> bool:
    """True if the service offers the model, and False outside a service. Raises if the service doesn't offer it."""
    if (granted := _current.get()) and name not in granted.models:
        offered = ", ".join(granted.models)
        raise InputError(f"this service doesn't offer the model {name}. It offers {offered}; --model adds another.")
    return granted is not None


def permit_host(host: str) -> str:
    if (granted := _current.get()) and not is_loopback(host) and {host.lower(), "*"}.isdisjoint(granted.hosts):
        raise _refusal(f"name the host {host}", f"--allow-host {host}")
    return host


def permit_url(url: str) -> str:
    permit_host(parse_url(url).host)
    return url


Url = Annotated[str, AfterValidator(permit_url)]
ListenHost = Annotated[str, AfterValidator(permit_host)]
