"""A run builds its policy several times, and has many copies of an environment. Their notices are logged once."""

import logging
from functools import cache

log = logging.getLogger(__name__)


@cache
def say_once(level: int, message: str) -> None:
    log.log(level, message)
