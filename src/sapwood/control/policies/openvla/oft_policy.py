"""`OftPolicy`: token-based OpenVLA-OFT (Kim et al. 2025), which gives all the tokens of a chunk in one pass.

The action positions have zero embeddings, and every position sees every other. So to the engine a whole prompt is one
span, and the chunk's tokens are independent given it.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from sapwood.control.policies.action_tokens import Sampled
from sapwood.control.policies.openvla.model import GIVEN, span
from sapwood.control.policies.openvla.policy import BOS, OpenVlaPolicy
from sapwood.core.errors import SapwoodError
from sapwood.engine.scoring.datum import Datum, check_data
from sapwood.engine.scoring.score import hidden_states
from sapwood.engine.scoring.value_head import values_of
from sapwood.engine.tree.tensors import to_device

EOS = 2


class OftPolicy(OpenVlaPolicy):
    is_bidirectional = True

    @property
    def _ending(self) -> list[int]:
        """RLinf's own implementation leaves out the token that upstream's sequences end with."""
        return [] if self._options.variant == "oft_rlinf" else [EOS]

    def _prompt(self, text: list[int], digest: bytes, patches: Tensor) -> list[int]:
        blanks = self.chunk * self.spaces.action_size
        layout = np.array([BOS, *[GIVEN] * len(patches), *text, *[GIVEN] * blanks, *self._ending])
        features = torch.nn.functional.pad(patches, (0, 0, 0, blanks))
        return span(hashlib.sha256(digest + layout.tobytes()).digest(), layout, features)

    def _datum(self, prompt: list[int], reply: list[int]) -> tuple[list[int], range]:
        """As in a causal model, each token is read from the position before its own."""
        stop = len(prompt) - len(self._ending) - 1
        return prompt, range(stop - len(reply), stop)

    @torch.no_grad()
    def _sample(self, prompts: Sequence[list[int]], temperature: float, generator: Generator | None) -> Sampled:
        model, reply = self.model, [self.tokens[0]] * self.chunk * self.spaces.action_size
        data = [Datum(prompt, reply, positions=self._datum(prompt, reply)[1]) for prompt in prompts]
        with model.using(self._weights()):
            hidden = hidden_states(model, check_data(data, model))
            logits = model.logits(hidden.flatten(0, 1), to_device(np.array(self.tokens), model.device))
        if not logits.isfinite().all():
            raise SapwoodError("the model's logits are NaN or infinite. If it was trained, lower the learning rate.")
        ranks = table = (logits / (temperature or 1)).log_softmax(1)
        if temperature:  # the Gumbel-max trick
            ranks = table - torch.empty_like(table).exponential_(generator=generator).log()
        bins, shape = ranks.argmax(1, keepdim=True), (len(prompts), self.chunk, -1)
        return Sampled(
            bins.view(shape), table.gather(1, bins).view(shape).sum(2), values_of(self._head(), hidden[:, 0])
        )
