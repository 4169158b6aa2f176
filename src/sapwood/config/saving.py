"""Writes a config so that it loads again as the same one, from anywhere, with no secret in it."""

import re
from collections.abc import Mapping
from typing import Any

from sapwood.config.interpolation import escaped
from sapwood.config.loading import map_text
from sapwood.config.python_objects import objects_to_pass, references_in
from sapwood.config.schema import Config
from sapwood.config.syntax import to_yaml
from sapwood.core.objects import is_live, saved_reference
from sapwood.system.secrets import variables_named_like_secrets

_SECRET_NAME = re.compile(r"(^|_)(api_?key|access_key|private_key|secret|secret_key|password|authorization)$", re.I)
_SECRET_TOKEN = re.compile(r"(^|(hf|api|auth|access|bearer)_)token$", re.I)
_URL_SECRET = re.compile(
    r"://(?![^/\s@]*\$\{)[^/\s@]+@|://\S*[?&](api[-_]?key|key|token|access_token|sig|password)=(?!\$\{)", re.I
)


def _split_at_secrets(text: str) -> list[tuple[str, str]]:
    """Splits text into (plain text, reference to the secret that follows it) pairs."""
    names = {secret: name for secret, name in variables_named_like_secrets().items() if secret in text}
    if not names:
        return [(text, "")]
    parts = re.split(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})", text)
    return list(zip(parts[::2], [*(f"${{oc.env:{names[secret]}}}" for secret in parts[1::2]), ""], strict=True))


def config_to_yaml(config: Config) -> str:
    saved = saved_form(config)
    if not (references := dict(references_in(saved))):
        return to_yaml(saved)
    advice = f"sapwood.resume(FOLDER, {objects_to_pass(references)})"
    return f"# This run was given Python objects, which are not kept. Pass them again:\n# {advice}\n{to_yaml(saved)}"


def saved_form(config: Config, defaults: bool = True) -> dict[str, Any]:
    """A secret that can't be read back from the environment becomes `???`, which must be given again on resuming.

    So must a Python object, of which only the name is saved. With `defaults=False` the result stays the same when a
    later version adds a key, as a fingerprint must.
    """
    fields = config.model_dump(mode="json", exclude_defaults=not defaults)
    return map_text(fields, lambda path, text: saved_reference(text) if is_live(text) else _redact(path, text))


def _redact(path: str, text: str) -> str:
    # Each piece is escaped by itself, so that a secret can't swallow an escape, nor a backslash disable a reference.
    pieces = ((escaped(piece), reference) for piece, reference in _split_at_secrets(text))
    hidden = "".join(re.sub(r"\\+\Z", r"\g<0>\g<0>", piece) + ref if ref else piece for piece, ref in pieces)
    key = path.rpartition(".")[2].replace("-", "_")
    is_secret = text and hidden == escaped(text) and (_SECRET_NAME.search(key) or _SECRET_TOKEN.search(key))
    return "???" if is_secret or _URL_SECRET.search(hidden) else hidden


def texts_of(data: Mapping[str, Any]) -> dict[str, str]:
    """Every string, by its dotted path."""
    texts: dict[str, str] = {}
    map_text(data, texts.setdefault)
    return texts


def secrets_of(config: Config) -> dict[str, str]:
    """The values that are redacted on saving, by their dotted paths."""
    texts = texts_of(config.model_dump(mode="json"))
    return {path: text for path, text in texts.items() if _redact(path, text) != escaped(text)}
