"""API keys: reading them from the environment, checking them, and keeping them out of messages."""

import hmac
import os
import re
from io import StringIO
from pathlib import Path

from dotenv import dotenv_values, load_dotenv

from sapwood.core.errors import InputError
from sapwood.system.files import read_text
from sapwood.system.secrets import HIDDEN, hide_secrets, remember_secrets_in

APP_KEY_VARIABLE = "ENVIRONMENT_API_KEY"
_KEY_FRAGMENT = 4
"""Any substring of a key that has this many characters is treated as a leak, and is masked."""


def load_env_file() -> None:
    """Loads `.env`, keeping variables already set. Called as a command starts, or when a script first needs a key."""
    if Path(".env").is_file():
        text = read_text(Path(".env"))
        load_dotenv(stream=StringIO(text))
        remember_secrets_in(dotenv_values(stream=StringIO(text)))


def setting(name: str) -> str | None:
    """An environment variable, where an empty one counts as unset."""
    return os.environ.get(name, "").strip() or None


def checked_key(key: str | None, what: str) -> str | None:
    """Refuses a key that can't be a header, since the HTTP library's own error would quote it."""
    if key and not (key.isascii() and key.isprintable() and key == key.strip()):
        raise InputError(f"{what} must be printable ASCII, with no space at either end")
    return key


def same_key(given: str, expected: str) -> bool:
    """Compares two keys in constant time."""
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode(errors="replace"))


def scrub(text: str, *secrets: str | None) -> str:
    """A server's error, shortened for a log, without any key or part of one that it quotes."""
    text = " ".join(text[:2000].split())
    hidden = [False] * len(text)
    for secret in filter(None, secrets):
        width = min(_KEY_FRAGMENT, len(secret))
        for start in range(len(text) - width + 1):
            if text[start : start + width] in secret:
                hidden[start : start + width] = [True] * width
    masked = "".join("\0" if hide else character for character, hide in zip(text, hidden, strict=True))
    return hide_secrets(re.sub(r"\0+|\bsk[-_][\w*.\0-]{4,}", HIDDEN, masked))[:500]
