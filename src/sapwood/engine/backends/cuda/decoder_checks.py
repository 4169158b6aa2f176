"""Compares decoding with the model's own code, on the loaded model, with and without CUDA graphs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from sapwood.engine.backends.cuda.cuda_decoder import CudaDecoder
from sapwood.engine.model.probe import Probe
from sapwood.engine.model.weights import BASE

STEPS = 4
"""Enough for a step to be run plainly, captured, and replayed with other inputs."""


@dataclass(eq=False)
class _Request:
    """All that a decoder reads of a `Request`. A real one would be held to the user's `max_seq_length`."""

    tokens: list[int]
    max_length: int
    weights = BASE
    images = None
    prompt_length = 0
    stop_reason = None


@torch.inference_mode()
def decodes_correctly(
    decoder: CudaDecoder, probe: Probe, watch: Callable[[], AbstractContextManager[None]] = nullcontext
) -> bool:
    """Prefills the start of each probe sequence, and then decodes the rest inside `watch`."""
    decoder.cache_bytes, length = (
        2 * probe.ids.size * decoder.token_bytes + 16 * decoder.state_bytes,
        probe.ids.shape[1],
    )
    decoder.reset_cache()
    requests: list[Any] = [_Request(ids[:-STEPS].tolist(), length) for ids in probe.ids]
    for request in requests:
        decoder.admit(request)
    while len(decoder.advance(requests)[0]) < len(requests):
        pass
    states = []
    with watch():
        for position in range(length - STEPS, length):
            for request, ids in zip(requests, probe.ids, strict=True):
                request.tokens.append(int(ids[position]))
            states.append(decoder.advance(requests)[1])
    for request in requests:
        decoder.release(request)
    return probe.agrees(torch.stack(states, 1), probe.hidden[:, -STEPS:])


def graph_obstacle(new_decoder: Callable[[bool], CudaDecoder], probe: Probe) -> str | None:
    """Why steps can't be CUDA graphs, or None. `new_decoder` is told whether to use them."""
    try:
        decodes_correctly(new_decoder(False), probe, forbidding_syncs)  # first, since a failed capture can't be undone
        is_same = _replays_correctly(new_decoder(True), probe)
    except Exception as error:  # some MoE layers, and some kinds of RoPE, read from the device
        return "a decoding step can't be captured: " + str(error).partition("\n")[0]
    return None if is_same else "a captured step gave other numbers than the model's own code"


def _replays_correctly(decoder: CudaDecoder, probe: Probe) -> bool:
    """A graph is captured with one version of an adapter, and replayed with another that equals the base model."""
    model = decoder.model
    neutral = model.trial_adapter().frozen(model.dtype)
    with model.using(replace(neutral, tensors={name: x + 0.1 for name, x in neutral.tensors.items()})):
        decodes_correctly(decoder, probe)
    with model.using(neutral):
        return decodes_correctly(decoder, probe)


@contextmanager
def forbidding_syncs() -> Iterator[None]:
    was = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(was)
