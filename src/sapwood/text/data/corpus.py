"""Reads passages to search and questions to answer, from JSON Lines or a file in SQuAD's format."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError
from sapwood.text.data.readers import read_rows
from sapwood.text.data.row import Row, column_text

_PASSAGE_FIELDS = ("text", "contents", "context", "passage")
_ANSWER_FIELDS = ("answer", "answers", "golden_answers")


@dataclass(frozen=True)
class Question:
    text: str
    answers: tuple[str, ...]
    topic: str
    """Questions on one topic are all held out, or all trained on."""
    hops: tuple[str, ...] = ()
    """The searches that answer it, where they are known."""


@dataclass(frozen=True)
class Corpus:
    passages: Sequence[str]
    questions: Sequence[Question]


def read_corpus(path: Path) -> Corpus:
    """A row holds a passage, a question or both. A question with no answer, as in SQuAD 2.0, is left out."""
    passages, questions = dict[str, None](), []
    for place, whole in read_rows(str(path), [[*_PASSAGE_FIELDS, "question"]], "utf-8", "train"):
        try:
            for row in map(Row, _flattened(whole)):
                passage = _first(row, _PASSAGE_FIELDS)
                if passage is None and not row.get("question"):
                    raise InputError(f"a row needs a question, or a passage as one of: {', '.join(_PASSAGE_FIELDS)}")
                if isinstance(passage, list | dict):
                    raise InputError(f"a passage must be text, not a {type(passage).__name__}")
                if passage is not None:
                    is_titled = row.get("title") and "context" not in row  # SQuAD's title is that of a whole article
                    passages[": ".join(map(column_text, [row["title"], passage] if is_titled else [passage]))] = None
                if row.get("question") and (answers := _answers(row)):
                    topic = row.get("title") or passage or row["question"]
                    questions.append(Question(column_text(row["question"]), answers, column_text(topic)))
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path}, {place}: this is not SQuAD's format ({type(error).__name__}: {error})") from None
    if not questions:
        raise InputError(f'{path} has no question with an answer. Add rows such as {{"question": ..., "answer": ...}}.')
    return Corpus(list(passages), questions)


def _flattened(row: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """SQuAD nests questions in paragraphs, those in articles, and those in `data`."""
    if isinstance(row.get("data"), list):
        for article in row["data"]:
            yield from _flattened(article)
    elif "paragraphs" in row:
        for paragraph in row["paragraphs"]:
            for question in paragraph.get("qas") or [{}]:
                yield {"title": row.get("title"), "context": paragraph["context"], **question}
    else:
        yield row


def _answers(row: Row) -> tuple[str, ...]:
    if not any(name in row for name in _ANSWER_FIELDS):
        raise InputError(f"a question needs its answer as one of: {', '.join(_ANSWER_FIELDS)}")
    given = _first(row, _ANSWER_FIELDS)
    if isinstance(given, str) and given.startswith("["):  # a list in a table's cell
        with suppress(ValueError):
            given = json.loads(given)
    given = given["text"] if isinstance(given, dict) else given
    items = given if isinstance(given, list) else [] if given is None else [given]
    texts = (column_text(item["text"] if isinstance(item, dict) else item) for item in items if item is not None)
    return tuple(dict.fromkeys(text for text in texts if text.strip()))


def _first(row: Row, names: Sequence[str]) -> Any:
    return next((row[name] for name in names if row.get(name) not in (None, "")), None)
