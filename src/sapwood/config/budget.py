"""The limits on reading one config. Each is checked before the work that it bounds."""

from dataclasses import dataclass
from typing import Any

from sapwood.core.errors import InputError
from sapwood.core.limits import check_size
from sapwood.system.files import MAX_TEXT_BYTES

MAX_CONFIG_SIZE = 1_500_000
"""Small enough that a run's own copy, at up to four bytes a character, is within the limit on a file."""
MAX_SAVED_SIZE = 2 * MAX_TEXT_BYTES
"""For that copy, which also has every default and escapes each `${`."""
VALUE_SIZE = 8
"""What `check_size` charges for each key and value, besides its text."""
MAX_FILES = 100
MAX_DIGITS = 1000


class LimitError(InputError):
    """Too large to read, which unlike a syntax error doesn't make an override plain text."""


@dataclass
class Budget:
    """What a config's files have used so far. One that is extended twice counts twice."""

    max_size: int = MAX_CONFIG_SIZE
    size: int = 0
    files: int = 0
    characters: int = 0

    def add_file(self, name: str, characters: int) -> None:
        self.files, self.characters = self.files + 1, self.characters + characters
        if self.files > MAX_FILES:
            raise LimitError(f"{name}: a config can be made of at most {MAX_FILES} files, counting repeats")
        if self.characters > MAX_TEXT_BYTES:
            raise LimitError(f"{name}: a config's files are together over the limit of {MAX_TEXT_BYTES / 1e6:g} MB")

    def add_size(self, name: str, size: int) -> None:
        self.size += size
        if self.size > self.max_size:
            raise LimitError(f"{name} is over the limit of {self.max_size:,} characters")

    def check(self, value: Any, name: str) -> None:
        """Checks one value against the whole limit, and charges nothing."""
        check_size(value, self.max_size, name)
