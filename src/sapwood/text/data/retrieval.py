"""Finds passages for a query: by BM25 in this process, or from a retriever at a URL."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.values import as_text
from sapwood.net.addresses import shown_url
from sapwood.net.client import HttpClient
from sapwood.system.extras import import_extra

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = rf"[{_UNSPACED}]|[^\W{_UNSPACED}]{{2,}}"
"""Chinese and Japanese have no spaces, so each of their characters is a word."""


class Bm25:
    def __init__(self, passages: Sequence[str]) -> None:
        self._passages, self._library = passages, import_extra("bm25s", "search")
        if not passages or not any(words := self._words(passages)):
            raise InputError("there are no words to search. Add passages to the data, or give a retriever's URL.")
        self._index = self._library.BM25()
        self._index.index(words, show_progress=False)

    async def search(self, query: str, count: int) -> list[str]:
        """The best passages that share a word with the query. Ties go to the earlier one, for reproducibility."""
        (words,) = self._words([query])
        if not words:
            return []
        scores = self._index.get_scores(words)
        matches = np.flatnonzero(scores > 0)
        return [self._passages[i] for i in matches[np.argsort(-scores[matches], kind="stable")[:count]]]

    def _words(self, texts: Sequence[str]) -> list[list[str]]:
        plain = [unicodedata.normalize("NFKC", text) for text in texts]
        return self._library.tokenize(plain, token_pattern=_WORD, stopwords="en", return_ids=False, show_progress=False)


class RemoteRetriever:
    """It posts `{"queries": [query], "topk": count}`, and reads `{"result": [[document, ...]]}`."""

    def __init__(self, url: str) -> None:
        self._http = HttpClient(f"the retriever at {shown_url(url)}", url, timeout_seconds=30)

    async def search(self, query: str, count: int) -> list[str]:
        reply = await self._http.request("POST", "", {"queries": [query], "topk": count, "return_scores": True})
        if not reply.is_ok:
            raise SapwoodError(f"{self._http.name} answered {reply.status}")
        try:
            return [_text(found) for found in reply.json["result"][0][:count]]
        except (LookupError, TypeError, AttributeError):
            raise SapwoodError(self._http.name + ' should answer {"result": [[{"contents": "..."}]]}') from None


def _text(found: Any) -> str:
    if isinstance(found, str):
        return found
    document = found.get("document", found)
    return as_text(document.get("contents") or document["text"])
