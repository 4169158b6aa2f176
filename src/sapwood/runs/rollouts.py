"""The `rollouts/` folder: each batch of episodes as compressed JSON Lines, within a size limit."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from sapwood.core.records import Episode, Group
from sapwood.system.files import write_atomically
from sapwood.system.secrets import json_without_secrets, secret_hider

Kind = Literal["train", "eval"]
_NAME = re.compile(r"step_(\d+)_(train|eval)\.jsonl\.gz")
_GZIP = 16 + zlib.MAX_WBITS


class RolloutLog:
    def __init__(self, folder: Path, max_bytes: float) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._sizes: dict[Path, int] | None = None
        self.is_on = bool(max_bytes)

    def path(self, step: int, kind: Kind) -> Path:
        return self._folder / f"step_{step:06d}_{kind}.jsonl.gz"

    def write(self, step: int, kind: Kind, groups: Sequence[Group]) -> None:
        """Writes one batch. Over the size limit, the oldest files are deleted."""
        if not self.is_on:
            return
        if self._sizes is None:
            self._sizes = {path: path.stat().st_size for path in sorted(self._folder.glob("step_*.jsonl.gz"))}
        records = (_record(step, number, e) for number, group in enumerate(groups) for e in group if e.is_reported)
        hide = secret_hider()
        text = "".join(json_without_secrets(record, hide) + "\n" for record in records)
        content = gzip.compress(text.encode(), compresslevel=6, mtime=0)
        write_atomically(self.path(step, kind), content)
        self._sizes[self.path(step, kind)] = len(content)
        total = sum(self._sizes.values())
        while total > self._max_bytes:
            oldest = next(iter(self._sizes))
            total -= self._sizes.pop(oldest)
            oldest.unlink(missing_ok=True)

    def steps(self, kind: Kind) -> list[int]:
        return sorted(self.files(kind))

    def files(self, kind: Kind) -> dict[int, os.DirEntry[str]]:
        """By step. For ten thousand steps, one listing is far quicker than a `path` for each."""
        entries = list(os.scandir(self._folder)) if self._folder.is_dir() else []
        return {int(found[1]): x for x in entries if (found := _NAME.fullmatch(x.name)) and found[2] == kind}

    def lines(self, step: int, kind: Kind) -> list[bytes]:
        """A batch's complete lines. Empty if the batch was never written, was deleted or is damaged."""
        return lines_of(self.path(step, kind))

    def read(self, step: int, kind: Kind) -> list[dict[str, Any]]:
        return list(map(json.loads, self.lines(step, kind)))

    def forget_after(self, step: int) -> None:
        for path in self._folder.glob("step_*.jsonl.gz"):
            if int(path.name.split("_")[1]) > step:
                path.unlink()


def lines_of(file: os.PathLike[str]) -> list[bytes]:
    try:
        with open(file, "rb", buffering=0) as stream:
            return zlib.decompressobj(_GZIP).decompress(stream.read()).split(b"\n")[:-1]
    except (FileNotFoundError, zlib.error):
        return []


def _record(step: int, group: int, episode: Episode) -> dict[str, Any]:
    return {
        "step": step,
        "group": group,
        "task": episode.task,
        "answer": episode.answer,
        **({} if episode.instruction is None else {"instruction": episode.instruction}),
        "role": episode.role,
        "reward": episode.score.reward,
        "metrics": dict(episode.score.metrics),
        "advantage": fmean(episode.advantages) if episode.advantages else None,
        "masked": episode.masked,
        "kl": episode.kl,
        "failure": episode.score.failure,
        "detail": episode.score.detail,
        "calls": [
            {
                "messages": call.messages,
                "text": call.sample.text,
                "reward": call.reward,
                "stop_reason": call.sample.stop_reason,
                "tokens": call.sample.tokens,
                "widths": call.widths,
                "logprobs": [round(value, 4) for value in call.sample.logprobs],
            }
            for call in episode.calls
        ],
    }
