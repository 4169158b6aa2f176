"""Repeats settings in the places where `transformers` 4 saved them. Ollama's importer reads only those."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError


def add_ollama_keys(folder: Path, tokenizer: Any) -> None:
    with _editing(folder / "config.json") as config:
        for section in config, config.get("text_config") or {}:
            _add_rope_keys(section)
    with _editing(folder / "tokenizer_config.json") as config:
        if isinstance(template := tokenizer.chat_template, dict):
            config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
        elif template:
            config["chat_template"] = template
        if adds_bos(tokenizer):
            config["add_bos_token"] = True


def adds_bos(tokenizer: Any) -> bool:
    """Whether plain text and chats both begin with BOS, so that a program may add it to every prompt."""
    if tokenizer.encode("a")[:1] != [tokenizer.bos_token_id]:
        return False
    if tokenizer.chat_template:
        with suppress(TemplateError, TypeError, ValueError):  # some templates take only lists of content parts
            chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
            return chat.startswith(tokenizer.bos_token)
    return True


def _add_rope_keys(config: dict[str, Any]) -> None:
    rope = config.get("rope_parameters") or {}
    if "rope_theta" not in rope:  # there is no RoPE, or one for each type of layer
        return
    config["rope_theta"] = rope["rope_theta"]
    if (kind := rope.get("rope_type", "default")) != "default":
        # It must be whole, since `transformers` 5 reads it in place of rope_parameters.
        config["rope_scaling"] = {"type": kind} | rope


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    yield (content := json.loads(path.read_bytes()))
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")
