"""`ImageColumn`: reads the images that a row holds or names."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sapwood.chat.image_parts import as_parts
from sapwood.core.errors import InputError, suggest
from sapwood.core.images import Image
from sapwood.core.records import Message
from sapwood.text.data.row import Row
from sapwood.text.data.sources import HUB_PREFIX, folder_of


def own_image_folder(source: str) -> Path:
    """Where the paths in a local source's image column start by default."""
    is_table = source.lower().endswith(".parquet")  # a folder of that name is one table, with its images beside it
    return folder_of(str(Path(source).parent) if is_table else source)


class ImageColumn:
    """A path must stay inside one folder, so that a data file from elsewhere can't read the rest of the machine."""

    def __init__(self, name: str, folder: Path | None, source: str) -> None:
        self.name = name
        self._folder = folder or (None if source.startswith(HUB_PREFIX) else own_image_folder(source))
        self._known: dict[Image, Image] = {}
        """Deduplicates images, so that rows with the same image share one copy."""

    @classmethod
    def of(cls, name: str | None, folder: Path | None, source: str) -> "ImageColumn | None":
        if folder and not name:
            raise InputError("env.image_folder would be ignored, because env.image names no column")
        return cls(name.removeprefix("{").removesuffix("}"), folder, source) if name else None

    def attach(self, chat: Sequence[Message], row: Row) -> list[Message]:
        """Returns the chat with the row's images attached to its first user message."""
        if self.name not in row:
            raise InputError(f"env.image needs the column {self.name}. {suggest(self.name, row)}")
        cell = row[self.name]
        if isinstance(cell, str) and cell.lstrip().startswith("["):
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        images = [self._known.setdefault(x, x) for x in map(self._image, cell if isinstance(cell, list) else [cell])]
        first = next((i for i, message in enumerate(chat) if message["role"] == "user"), None)
        if first is None:
            raise InputError("the messages have no user's turn to show the image in")
        as_parts(shown := {**chat[first], "images": images})  # raises if the <image> markers don't match
        return [*chat[:first], shown, *chat[first + 1 :]]

    def _image(self, cell: Any) -> Image:
        if isinstance(cell, Mapping):  # as `datasets` stores an image
            cell = cell.get("bytes") or cell.get("path")
        if cell is None or (isinstance(cell, str) and not (cell := cell.strip())):
            raise InputError(f"the column {self.name} has no image")
        if not isinstance(cell, str) or cell.lower().startswith("data:") or "://" in cell:
            return Image(cell)
        path = Path(os.path.normpath((self._folder or Path()) / cell.replace("\\", "/")))
        if self._folder is None or not path.is_relative_to(self._folder):
            raise InputError(f"the image {cell:.200} is not in the data's folder. Set env.image_folder to its own.")
        try:
            return Image(path)
        except InputError as error:
            raise InputError(str(error) if str(path) in str(error) else f"{cell:.200}: {error}") from None
