"""The user's data folder, and the service key that is kept in it."""

import secrets
from pathlib import Path

from platformdirs import user_data_path

from sapwood.core.errors import InputError
from sapwood.net.keys import checked_key, setting
from sapwood.system.files import read_text, write_atomically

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
