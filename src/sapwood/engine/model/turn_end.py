"""The tokens that end a model's turn."""

from typing import Any

import numpy as np


def end_of_turn_ids(tokenizer: Any, generation: Any, config: Any) -> tuple[int, ...]:
    listed = (getattr(source, "eos_token_id", None) for source in (tokenizer, generation, config))
    return tuple(dict.fromkeys(int(id) for ids in listed if ids is not None for id in np.atleast_1d(ids)))
