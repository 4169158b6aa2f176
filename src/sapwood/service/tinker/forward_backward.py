"""A forward or a forward-backward pass, from Tinker's request to its reply. It runs on the engine's thread."""

from typing import Any

import numpy as np

from sapwood.core.errors import InputError, suggest
from sapwood.engine.scoring.datum import Datum
from sapwood.engine.trainer.training_client import TrainingClient
from sapwood.service.engine_thread import EngineThread
from sapwood.service.tinker import wire

MAX_CELLS = 2**24
_INPUTS = {
    "cross_entropy": ("weights",),
    **dict.fromkeys(("importance_sampling", "ppo", "cispo", "dro", "gspo"), ("logprobs", "advantages")),
}


def run_pass(engine: EngineThread, client: TrainingClient, request: Any) -> bytes:
    loss = request.loss_fn
    if loss == "stable_reinforce":
        raise InputError(
            "the loss 'stable_reinforce' is not supported, since its formula is not published. "
            "Give the cookbook loss_fn=importance_sampling, or loss_fn=ppo for async training."
        )
    if loss not in _INPUTS:
        raise InputError(f"the loss {loss[:80]!r} is not supported. {suggest(loss, _INPUTS)}")
    if texts := [setting.key for setting in request.settings if setting.value.text]:
        raise InputError(f"loss_fn_config takes numbers, and {texts[0]} is text")
    if sum(wire.cells_of(entry.value) for datum in request.data for entry in datum.inputs) > MAX_CELLS:
        raise InputError(f"the loss inputs of one request may hold {MAX_CELLS:,} numbers. Send fewer datums at a time.")
    data, shapes = [], []
    for index, message in enumerate(request.data):
        try:
            datum, shape = _datum(message, loss)
            engine.check_length("it", len(datum.model_input))
        except InputError as error:
            raise InputError(f"datum {index}: {error}") from None
        data.append(datum)
        shapes.append(shape)
    config = {x.key: x.value for x in request.config} | {x.key: x.value.number for x in request.settings}
    output = (client.forward if request.forward_only else client.forward_backward)(data, loss, config)
    metrics = {"loss:sum": output.loss, "tokens_computed:sum": output.tokens_computed}
    metrics["tokens_recomputed:sum"] = output.tokens_recomputed
    if "clip_fraction" in output.metrics:
        metrics["clipped_tokens:sum"] = output.metrics["clip_fraction"]
    shaped = [x.numpy().reshape(shape) for x, shape in zip(output.logprobs, shapes, strict=True)]
    return wire.write_pass(shaped, metrics)


def _datum(message: Any, loss: str) -> tuple[Datum, tuple[int, ...]]:
    """Decodes one datum. An input that the loss doesn't use is refused: an ignored `mask` trains the wrong tokens."""
    tokens, wanted = wire.read_tokens(message.chunks), ("target_tokens", *_INPUTS[loss])
    given, optional = [entry.key for entry in message.inputs], {"sequence_ratio_mask"} if loss == "gspo" else set()
    if set(given) - optional != set(wanted):
        raise InputError(f"{loss} takes {', '.join(wanted)}, and loss_fn_inputs has {', '.join(given) or 'nothing'}")
    arrays = {entry.key: wire.read_tensor(entry.value, entry.key) for entry in message.inputs}
    shape = arrays["target_tokens"].shape
    if shape[0] != len(tokens):
        raise InputError(f"model_input has {len(tokens)} tokens, and target_tokens has {shape[0]}")
    if len(shape) == 2 and loss != "cross_entropy":
        raise InputError(f"only cross_entropy takes several targets for a position, and {loss} was given {shape}")
    for name, array in arrays.items():
        if array.shape != shape:
            raise InputError(f"{name} has the shape {array.shape}, and target_tokens has {shape}")
    positions = np.arange(len(tokens)).repeat(shape[1]).tolist() if len(shape) == 2 else None
    columns: dict[str, Any] = {name: array.ravel().tolist() for name, array in arrays.items()}
    return Datum(tokens, positions=positions, **columns), shape
