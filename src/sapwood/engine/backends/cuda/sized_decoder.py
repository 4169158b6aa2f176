"""`SizedDecoder`: a KV cache that takes a GPU's free memory, admits by expected length, and makes way for updates."""

import logging
from collections import deque
from statistics import fmean

import torch

from sapwood.engine.backends.generic.tree_decoder import TreeDecoder
from sapwood.engine.backends.interface import MAX_RUNNING, Backend
from sapwood.engine.backends.memory import MemoryPlan
from sapwood.engine.model import device
from sapwood.engine.sampler.request import Request

log = logging.getLogger(__name__)

FIRST_EXPECTED_REPLY = 2048
"""Until a reply has ended. From then on, a reply is expected to be as long as the mean of the recent ones."""
RESERVE_AHEAD = 64
"""A reply that is longer than expected reserves this many tokens at a time, and may pre-empt newer ones for them."""
KEPT_CACHE_SHARE = 0.05
"""A cache within this share of the free memory is kept through the update, and so are its CUDA graphs."""
SHRINKING, LEAST_SHARE = 0.8, 0.6
SHARE_BESIDE_UPDATES = 0.5


class SizedDecoder(TreeDecoder):
    def __init__(self, backend: Backend, memory: MemoryPlan) -> None:
        super().__init__(backend, (memory.token_bytes, memory.state_bytes))
        self._memory, self._share, self._must_shrink = memory, 1.0, False
        self._replies: deque[int] = deque(maxlen=MAX_RUNNING)
        self._resize()

    def _resize(self, least_tokens: int = 0) -> None:
        if self.model.is_cache_auto:
            free = device.free_bytes(self.model.device) + self.cache.nbytes
            least = self._memory.least_cache_bytes(least_tokens)
            self.cache_bytes = max(least, int(self._share * self._memory.cache_bytes(free, self.model.token_budget)))
            self.reset_cache()

    def admit(self, request: Request) -> bool:
        if self._must_shrink and not self._leases:
            self._must_shrink = False
            self.free_memory(keep_small=False)
        if not self.cache.index.size or (not self._leases and request.max_length > self.capacity):
            self._resize(request.max_length)  # what is free changes with the optimizer's state and other models
        return super().admit(request)

    def reserve(self, request: Request) -> bool:
        return not self._must_shrink and super().reserve(request)

    def _wanted(self, request: Request) -> int:
        wanted = len(request.tokens) + RESERVE_AHEAD
        if request not in self._leases:
            wanted = max(wanted, request.prompt_length + int(fmean(self._replies or [FIRST_EXPECTED_REPLY])))
        return min(wanted, request.max_length)

    def release(self, request: Request) -> None:
        super().release(request)
        if request.stop_reason:
            self._replies.append(len(request.tokens) - request.prompt_length)

    def use_less_memory(self) -> bool:
        """A smaller cache is tried first. Every request is pre-empted for it, and the memory is measured again."""
        if not self.model.is_cache_auto or self._share < LEAST_SHARE:
            return super().use_less_memory()
        self._share, self._must_shrink = self._share * SHRINKING, True
        log.warning("The device ran out of memory while sampling. Trying again with a smaller KV cache.")
        return True

    def make_way(self) -> None:
        """Frees the cache for a pass that can't fit beside it. The next step pre-empts all, and takes less."""
        if self._leases:
            self._share, self._must_shrink = min(self._share, SHARE_BESIDE_UPDATES), True
            self.before_moving()
            self.cache.pools, self.cache.states.pools = {}, {}
            torch.cuda.empty_cache()

    def clear(self) -> None:
        self.reset_cache()
        self.free_memory(keep_small=True)

    def restart(self) -> bool:
        """Readies this for a new scheduler. Returns False if it still has requests."""
        if not self._leases:
            self.tokens_computed = 0
            self.clear()
            self._resize()
        return not self._leases

    def free_memory(self, keep_small: bool) -> None:
        """Gives an idle cache's memory back to the device."""
        if keep_small and (self._leases or self._is_small()):
            return
        self.before_moving()
        if not self._leases:
            super().clear()
            torch.cuda.empty_cache()  # or a long-lived tensor could land in one of its blocks, and pin all of that

    def _is_small(self) -> bool:
        return self.cache.nbytes <= KEPT_CACHE_SHARE * device.free_bytes(self.model.device)
