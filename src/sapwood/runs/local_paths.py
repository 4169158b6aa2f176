"""Shortens the absolute paths in a report or a model card, which are made to be shared, to their last part."""

import os
import re
from pathlib import Path

_TASK_TEXT_KEY = re.compile(r"(prompt|system|answer|choices|regex|stop|template|rubric|instructions?)(\.\d+)?$")
_SEGMENT = r"""[^\s/'"`,;:()\[\]{}<>]+"""


def is_task_text(key: str) -> bool:
    """Whether a config's key holds text for a model or a reward, in which a path is only a quotation."""
    return bool(_TASK_TEXT_KEY.search(key))


class PathShortener:
    def __init__(self, output_dir: str) -> None:
        """A path is local if it starts at a top folder of this machine, or of the one that wrote to `output_dir`.

        So a URL's path, such as `/v1/chat/completions`, is left as it is.
        """
        tops = {"home", "Users", *os.listdir("/"), *Path(output_dir).parts[1:2]}
        start = f"/(?:{'|'.join(map(re.escape, tops))})/"
        self._whole = re.compile(rf"{start}[^\n]*")
        quoted = rf"""(?<=['"`]){start}[^\n'"`]*(?=['"`])"""
        # A space is inside a path only if a later word goes on with it, as in `/home/ada/my data/rows.csv`.
        bare = rf"(?:(?<![\w./~}}-])|(?<=file://)){start}(?:{_SEGMENT}(?: {_SEGMENT})?/)*(?:{_SEGMENT})?"
        self._inside = re.compile(f"{quoted}|{bare}")

    def in_message(self, text: str, keep: str = "") -> str:
        """For errors and tracebacks. A path that occurs in `keep`, a task's or a model's text, is only a quotation."""
        return self._inside.sub(lambda path: path[0] if path[0].rstrip(".") in keep else _shortened(path[0]), text)

    def in_setting(self, key: str, text: str) -> str:
        if is_task_text(key):
            return text
        return _shortened(text) if self._whole.fullmatch(text) and " /" not in text else self.in_message(text)


def _shortened(path: str) -> str:
    """A package's file keeps its place in the package."""
    if Path(path.rstrip(".")).parent in (Path("/home"), Path("/Users")):  # its last part is a user's name
        return "~"
    _, is_installed, in_package = path.rpartition("-packages/")
    return "…/" + (in_package if is_installed else Path(path).name)
