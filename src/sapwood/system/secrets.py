"""Masks secrets in text: those in the environment, and those in any config that this process has read."""

import base64
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote, unquote_plus

HIDDEN = "[hidden]"
MIN_LENGTH = 8
"""A shorter value is masked only if it has 6 characters and mixes letters with digits, as no ordinary word does."""
MAX_LENGTH = 4096
"""A longer secret, such as a private key, is masked line by line."""
MAX_REMEMBERED = 256
"""A service reads configs without end, so only the newest secrets are kept."""

SECRET_VARIABLE = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD)$", re.I)
_SECRET_OPTION = re.compile(
    r"(api|access|private|secret|subscription|license|auth)[-_]?keys?$|(^|(hf|hub|api|auth|access|bearer|refresh|session)"
    r"[-_]?)token$|(^|[-_.])(secrets?|password|passwd|passphrase|auth|authorization|credentials?|cookie)$",
    re.I,
)
_SECRET_PARAMETER = re.compile(r"(key|token|secret|password|auth|authorization|cookie|sig|signature|credential)$", re.I)
"""For a header's name or a URL's parameter. An option such as `answer_key` or `stop_token` holds no secret."""
_USERINFO = re.compile(r"://([^/\s?#]+)@")
_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&#\s]+)")
_ORDINARY = re.compile(
    r"(?i:anything|password|placeholder|required|postgres|not[-_ ]?(needed|used))|<[|/]?\w+\|?>|(~|\.\.?|(?=.*\.))/\S+"
)
"""A word that people give to a server that needs no key, a model's control token, or a file's path."""
_CREDENTIAL_VARIABLE = re.compile(r"(API_?KEY|SECRET(_KEY)?|PASSWORD)$", re.I)
"""Its value is a secret even if it is a plain word, unlike that of `SORT_KEY`."""

_remembered: tuple[str, ...] = ()
_lock = threading.Lock()


def is_secret_option(name: str) -> bool:
    return bool(_SECRET_OPTION.search(name[-40:]))


def remember_secrets_in(data: Any) -> None:
    """Finds the secrets in nested data, by the names of their keys and inside URLs, for `hide_secrets` to mask."""
    remember_secrets(_find(data))


def remember_secrets(secrets: Iterable[str]) -> None:
    global _remembered
    lines = (line for secret in secrets for line in (secret.split() if len(secret) > MAX_LENGTH else [secret]))
    if new := dict.fromkeys(line[:MAX_LENGTH] for line in lines if is_distinctive(line)):
        with _lock:
            _remembered = (*(secret for secret in _remembered if secret not in new), *new)[-MAX_REMEMBERED:]


def remembered_secrets() -> tuple[str, ...]:
    """What to pass to `remember_secrets` in a child process."""
    return _remembered


def variables_named_like_secrets() -> dict[str, str]:
    """The name of each such environment variable, by its value."""
    return {x: name for name, x in os.environ.items() if len(x) >= MIN_LENGTH and SECRET_VARIABLE.search(name)}


def secret_variables() -> dict[str, str]:
    """Those to mask. Masking an ordinary word or a path would mangle replies and messages, and protect nothing."""
    return {
        value: name
        for value, name in variables_named_like_secrets().items()
        if is_distinctive(value) and (_CREDENTIAL_VARIABLE.search(name) or not re.fullmatch(r"[a-z]{,12}", value))
    }


def hide_secrets(text: str) -> str:
    """Puts `${oc.env:NAME}` in place of an environment variable's secret, and `[hidden]` in place of any other."""
    return secret_hider()(text)


def secret_hider() -> Callable[[str], str]:
    """`hide_secrets` for many calls: it reads the environment only now."""
    variables = tuple(secret_variables().items())

    def hide(text: str) -> str:
        masks = _masks(variables, _remembered)
        found = sorted((form for form in masks if form in text), key=len, reverse=True)
        return re.sub("|".join(map(_pattern, found)), lambda match: masks[match[0]], text) if found else text

    return hide


def json_without_secrets(value: Any, hide: Callable[[str], str] = hide_secrets, ensure_ascii: bool = True) -> str:
    """JSON whose strings are masked. Masking the JSON text itself could break a number, an escape or a field's name."""

    def masked(part: Any) -> Any:
        if isinstance(part, dict):
            return {key if key.isidentifier() else hide(key): masked(item) for key, item in part.items()}
        if isinstance(part, list):
            return list(map(masked, part))
        return hide(part) if isinstance(part, str) else part

    text = json.dumps(value, default=str, ensure_ascii=ensure_ascii)
    return text if hide(text) == text else json.dumps(masked(json.loads(text)), ensure_ascii=ensure_ascii)


def _find(data: Any) -> Iterator[str]:
    stack: list[tuple[Any, str, bool]] = [(data, "", False)]
    seen = set()  # data that is made in Python may hold itself
    while stack:
        value, name, is_secret = stack.pop()
        if isinstance(value, str):
            if is_secret:
                yield value.strip()
                yield re.sub(r"\A\s*(Bearer|Basic|Token) ", "", value, flags=re.I).strip()
            if "://" in value:
                yield from _find_in_url(value)
        elif isinstance(value, int):
            yield from [str(value)] if is_secret and value.bit_length() < MAX_LENGTH else []
        elif isinstance(value, list | tuple | dict) and value and (id(value), name) not in seen:
            seen.add((id(value), name))
            if isinstance(value, dict):
                is_named = (
                    _SECRET_PARAMETER.search if name.lower().endswith(("headers", "params")) else is_secret_option
                )
                stack += ((x, key[-40:], bool(is_named(key[-40:]))) for key, x in value.items() if isinstance(key, str))
            else:
                stack += ((item, name, is_secret) for item in value)


def _find_in_url(url: str) -> Iterator[str]:
    for userinfo in _USERINFO.findall(url):
        user, _, password = userinfo.partition(":")
        yield from (password or user, unquote(password or user))
        header = unquote(f"{user}:{password}").encode(errors="replace")
        yield base64.b64encode(header).decode()  # as an HTTP client sends it
    for name, value in _PARAMETER.findall(url):
        if _SECRET_PARAMETER.search(name[-40:]):
            yield from (value, unquote_plus(value))


def is_distinctive(secret: str) -> bool:
    is_mixed = len(secret) >= 6 and re.search(r"\d", secret) and re.search(r"[^\W\d]", secret)
    is_ordinary = _ORDINARY.fullmatch(secret) or (secret.startswith("/") and os.path.exists(secret))
    return (len(secret) >= MIN_LENGTH or bool(is_mixed)) and not is_ordinary


@lru_cache(maxsize=4)
def _masks(variables: tuple[tuple[str, str], ...], remembered: tuple[str, ...]) -> dict[str, str]:
    """What replaces each spelling of each secret."""
    masks = dict.fromkeys(remembered, HIDDEN) | {secret: f"${{oc.env:{name}}}" for secret, name in variables}
    return {form: mask for secret, mask in masks.items() for form in _spellings(secret)}


@lru_cache(maxsize=2 * MAX_REMEMBERED)
def _spellings(secret: str) -> frozenset[str]:
    """The secret as it is, URL-encoded, and escaped up to twice, as by `repr` in an error that is then put in JSON."""
    raw = secret.encode(errors="backslashreplace")
    forms = {secret}
    for _ in range(2):
        forms |= {escaped for form in forms for escaped in _escapes(form)}
    return frozenset(forms | {quote(raw), quote(raw, safe=""), quote_plus(raw)})


def _escapes(text: str) -> Iterator[str]:
    yield from (json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1], text.replace("/", r"\/"))
    yield from (repr(text)[1:-1], repr(f'{text}"')[1:-2])  # with both kinds of quote, repr escapes the single ones


def _pattern(form: str) -> str:
    return rf"(?<!\d)(?<!\d\.){form}(?!\.?\d)" if form.isdecimal() else re.escape(form)  # not inside a longer number
