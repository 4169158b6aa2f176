"""Resolves a model's name to a folder, the Hugging Face Hub or its cache, and explains failures to load it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sapwood.core.errors import InputError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
_LOG_IN = "set HF_TOKEN or run `hf auth login`"
_fallbacks: dict[str, str] = {}
"""The cache folder of each model that the hub didn't serve, so that the hub's timeout is paid only once."""


@contextmanager
def loading(name: str, what: str = "the model") -> Iterator[str]:
    """Yields the name or path to pass to `from_pretrained`, and turns a failure to load it into an `InputError`."""
    from safetensors import SafetensorError

    source = _source(name)
    try:
        yield source
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise InputError(f"can't load {what} {name}: {' '.join(str(error).split())[:300]}") from error


def _source(name: str) -> str:
    """The name, or its folder in the cache when the hub won't serve it.

    `transformers` would fall back by itself, but only after waiting for each file in turn.
    """
    if Path(name).is_dir():
        return name
    if name in _fallbacks:
        return _fallbacks[name]
    if Path(name).is_absolute():
        raise InputError(f"there is no model folder {name}")
    import huggingface_hub as hub  # not at the top: a config is checked without it
    from huggingface_hub import errors

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=TIMEOUT_SECONDS)
        return name
    except errors.HFValidationError:
        raise InputError(f"{name!r} is neither a folder nor a hub id, which is written owner/name") from None
    except errors.GatedRepoError:
        cause, advice = "it is gated", f"Accept its terms on its hub page, and {_LOG_IN}."
    except errors.RepositoryNotFoundError:
        cause, advice = "the hub has no such model", f"Check the spelling. If it is private, {_LOG_IN}."
    except errors.EntryNotFoundError:
        cause, advice = "it has no config.json", "Name a whole transformers model, and not an adapter or a GGUF file."
    except errors.OfflineModeIsEnabled:
        cause, advice = "", "It is not in the cache, and HF_HUB_OFFLINE is set."
    except Exception as error:  # the hub's HTTP library differs between its versions
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"the hub answered {status}" if status else f"the hub can't be reached ({type(error).__name__})"
        advice = "It is not in the cache either. Check the name and the network, or give a folder."
    if not isinstance(cached := hub.try_to_load_from_cache(name, "config.json"), str):
        raise InputError(f"can't load the model {name}{f': {cause}' if cause else ''}. {advice}")
    if cause:
        log.warning("Using the cached copy of %s, because %s.", name, cause)
    return _fallbacks.setdefault(name, str(Path(cached).parent))
