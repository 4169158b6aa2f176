"""The `data` section: how rows become tasks, whichever environment reads them."""

from typing import Literal

from sapwood.config.base import Section


class DataConfig(Section):
    version: Literal[1, 2] = 2
    """1 reads rows and splits them as the first release did, so that its runs resume. See the guide to data files."""
