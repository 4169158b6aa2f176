"""Reads the rows of a data file or a hub data set, whatever its format."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from sapwood.config.base import locate
from sapwood.config.permissions import permit_files
from sapwood.core.errors import InputError
from sapwood.core.limits import check_size, too_deep
from sapwood.system.extras import import_extra
from sapwood.system.files import read_text, require_size
from sapwood.text.data.csv_reader import Columns, read_table
from sapwood.text.data.row import Row, column_key

HUB_PREFIX = "hf://"
SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet")
MAX_FILE_BYTES = 1_000_000_000
"""Files are limited because every row is held in memory."""
MAX_ROW_SIZE = 32_000_000
"""Large enough for an image's data URL."""
_ENCODING_ADVICE = "Save it as UTF-8, or set env.encoding (Excel on Western Windows writes cp1252)."


def _locate_source(path: Any) -> Any:
    if str(path).startswith(HUB_PREFIX):
        permit_files("read hub data sets with the server's account")
        return path
    return str(locate(path)) if isinstance(path, str | Path) else path


Source = Annotated[str, BeforeValidator(_locate_source)]


def read_rows(source: str, needed: Columns, encoding: str, split: str) -> Iterator[tuple[str, Row]]:
    """Yields (location, row), where the location is for error messages. `split` picks a hub data set's split."""
    for place, row in _rows(source, needed, encoding, split):
        check_size(row, MAX_ROW_SIZE, f"{source}, {place}: the row")
        yield place, row


def is_columnar(source: str) -> bool:
    return source.startswith(HUB_PREFIX) or source.lower().endswith(".parquet")


def _rows(source: str, needed: Columns, encoding: str, split: str) -> Iterator[tuple[str, Row]]:
    if encoding != "utf-8" and is_columnar(source):
        raise InputError("env.encoding would be ignored, because env.path is not a text file")
    if source.startswith(HUB_PREFIX):
        return _numbered(_hub_records(source, split), source)
    if split != "train":
        raise InputError("env.split would be ignored, because env.path is a file and not a hub data set")
    path = Path(source)
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _numbered(_parquet_records(path), source)
    if suffix not in SUFFIXES:
        raise InputError(f"can't read {path}: the data must be a .csv, .tsv, .json, .jsonl or .parquet file")
    text = read_text(path, encoding, _ENCODING_ADVICE, MAX_FILE_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty")
    return _json_rows(text, source) if "json" in suffix else read_table(text, source, needed)


def _numbered(records: Iterable[Any], source: str) -> Iterator[tuple[str, Row]]:
    return (_row(record, f"row {number}", source) for number, record in enumerate(records, start=1))


def _row(record: Any, place: str, source: str) -> tuple[str, Row]:
    if not isinstance(record, dict):
        raise InputError(f"{source}, {place}: a row must be an object with named fields, not {record!r:.60}")
    return place, Row(record)


def _json_rows(text: str, source: str) -> Iterator[tuple[str, Row]]:
    """Reads one array, one object around one array, or a series of objects, whatever the file's extension."""
    values = list(_json_values(text, source))
    if len(values) == 1:
        value = values[0][1]
        if isinstance(value, dict) and len(value) == 1 and not _is_one_chat(*next(iter(value.items()))):
            value = next(iter(value.values()))
        if isinstance(value, list):
            return _numbered(value, source)
    return (_row(value, f"line {line}", source) for line, value in values)


def _is_one_chat(key: str, value: Any) -> bool:
    """Whether a file's only field holds the turns of a single row's chat, and not the rows."""
    first = value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}
    is_turn = "role" in first or "from" in first
    return column_key(key) == "messages" or (is_turn and column_key(key) in ("conversations", "prompt"))


def _json_values(text: str, source: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_refuse_repeats)
    position, line = 0, 1
    while position < len(text):
        end = position + 1
        if not text[position].isspace() and text[position] != "\ufeff":
            try:
                value, end = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                start = f", in the value that starts on line {line}" if error.lineno != line else ""
                raise InputError(f"{source}, line {error.lineno}: this is not JSON: {error.msg}{start}") from None
            except RecursionError:
                raise InputError(too_deep(f"{source}, line {line}: the value")) from None
            except ValueError as error:
                raise InputError(f"{source}, line {line}: {error}") from None
            yield line, value
        line += text.count("\n", position, end)
        position = end


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError(f"an object has the field {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} twice")
    return record


def _parquet_records(path: Path) -> list[Any]:
    reader = import_extra("pyarrow.dataset", "data")
    try:
        require_size(path, path.stat().st_size, MAX_FILE_BYTES)
        records, unpacked = [], 0
        for batch in reader.dataset(path, partitioning="hive").to_batches(batch_size=256):
            require_size(path, unpacked := unpacked + batch.nbytes, MAX_FILE_BYTES)  # metadata counts repeats once
            records += batch.to_pylist()
        return records
    except InputError:
        raise
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"can't read {path} as Parquet: {error if path.exists() else 'no such file'}") from None


def _hub_records(source: str, split: str) -> Iterable[Any]:
    """`hf://owner/name`, with `/subset` after it if the data set has several."""
    datasets = import_extra("datasets", "data")
    parts = source.removeprefix(HUB_PREFIX).split("/", 2)
    try:
        rows = datasets.load_dataset("/".join(parts[:2]), *parts[2:], split=split)
    except Exception as error:  # the network, the hub and each format raise their own exception types
        raise InputError(f"can't load {source}: {error}") from error
    undecoded = datasets.Image(decode=False)  # a file's bytes take a fraction of the memory of its pixels
    for name, feature in rows.features.items():
        if isinstance(getattr(feature, "feature", feature), datasets.Image):
            rows = rows.cast_column(name, undecoded if isinstance(feature, datasets.Image) else [undecoded])
    return rows
