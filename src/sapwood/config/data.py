"""The `data` section: how rows become tasks, whichever environment reads them."""

from typing import Literal

from sapwood.config.base import Section


class DataConfig(Section):
    version: Literal[1, 2] = 2
    """1 gives the tasks and the held-out split of the first release. A run made by that release has it."""
