"""Reads a text file of any size a block at a time, unpacking it if it is compressed."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError
from sapwood.system.extras import import_extra
from sapwood.system.files import marked_encoding, require_size

MAX_FILE_BYTES = 1_000_000_000
"""For each file, both as it is stored and unpacked."""
DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: import_extra("pyarrow", "data").input_stream(path, "zstd"),
}
_BLOCK_BYTES = 2**20
_ADVICE = "Save it as UTF-8, or set env.encoding (Excel on Western Windows writes cp1252)."


def require_within_limit(path: Path, size: int) -> None:
    require_size(path, size, MAX_FILE_BYTES)


class TextFile:
    """Iterates over blocks of whole lines, which end in `\\n`. A byte-order mark overrides `encoding`."""

    def __init__(self, path: Path, encoding: str, max_line: int = MAX_FILE_BYTES) -> None:
        self._path, self._encoding, self._max_line = path, encoding, max_line
        self._decompressor = DECOMPRESSORS.get(path.suffix.lower())
        if self._decompressor:  # unpacking is far quicker than parsing, so a bomb is refused before any row is read
            for _ in self._bytes():
                pass

    def __iter__(self) -> Iterator[str]:
        unfinished, is_blank = list[str](), True
        for text in self._decoded():
            if "\0" in text:
                raise InputError(f"{self._path} holds NUL bytes, so it is not {self._encoding} text. {_ADVICE}")
            is_blank = is_blank and not text.strip()
            if end := text.rfind("\n") + 1:
                yield "".join([*unfinished, text[:end]])
                unfinished.clear()
            unfinished.append(text[end:])
            if sum(map(len, unfinished)) > self._max_line:
                raise InputError(f"{self._path} has a line over the limit of {self._max_line:,} characters")
        if is_blank:
            raise InputError(f"{self._path} is empty")
        yield "".join(unfinished)

    def _decoded(self) -> Iterator[str]:
        blocks, line = self._bytes(), 1
        first = next(blocks, b"")
        encoding = marked_encoding(first) or self._encoding
        try:
            "".encode(encoding)  # unlike the next line, this refuses a codec that is not for text
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
            for block in chain([first], blocks, [b""]):
                text = decoder.decode(block, final=not block)
                yield text.lstrip("\ufeff") if block is first else text
                line += text.count("\n")
        except LookupError:
            raise InputError(f"{self._path}: unknown encoding {encoding!r}") from None
        except UnicodeError as error:
            line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
            raise InputError(f"{self._path}, line {line}: this is not {encoding} text. {_ADVICE}") from None

    def _bytes(self) -> Iterator[bytes]:
        path, size = self._path, 0
        try:
            require_within_limit(path, path.stat().st_size)
            with self._decompressor(path) if self._decompressor else path.open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    require_within_limit(path, size := size + len(block))
                    yield block
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"can't read {path}: {getattr(error, 'strerror', None) or error}") from None


def lines_of(blocks: Iterable[str]) -> Iterator[str]:
    return chain.from_iterable(map(_lines, blocks))


def _lines(block: str) -> Iterable[str]:
    return [block] if block.find("\n") + 1 in (0, len(block)) else io.StringIO(block)  # which takes 4 bytes a character
