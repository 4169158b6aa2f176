"""Tinker's protobuf bodies. The messages are built from a table, so that no generated code ties us to one protoc."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from sapwood.core.errors import InputError
from sapwood.core.records import Sample

Array = NDArray[Any]
Ranked = Sequence[Sequence[tuple[int, float]]]
"""For each position, the likeliest tokens with their log-probs."""

# Each field is `type name number`, and `*` marks it repeated. On the wire, a map is a repeated key-value message.
_SCHEMA = {
    "Pass": "string model_id 1, int32 seq_id 2, Datum* data 3, string loss_fn 4, Number* config 5, "
    "bool forward_only 6, Setting* settings 7",
    "Number": "string key 1, double value 2",
    "Setting": "string key 1, Value value 2",
    "Value": "double number 1, string text 2",
    "Datum": "Chunk* chunks 1, Input* inputs 2",
    "Chunk": "Text text 1",
    "Text": "bytes tokens 1",
    "Input": "string key 1, Tensor value 2",
    "Tensor": "bytes dense 1, Sparse sparse 2, int32 dtype 3, int64* shape 4",
    "Sparse": "bytes values 1, bytes row_starts 2, bytes columns 3",
    "PassOutput": "string type 1, Record* records 2, Number* metrics 3",
    "Record": "Column* columns 2, int64 count 3",
    "Column": "string key 1, Batched value 2",
    "Batched": "bytes data 1, bytes offsets 2, int32 dtype 3, int64* trailing_shape 4",
    "Samples": "Sequence* sequences 1, bytes prompt_logprobs 2, Top prompt_top 3",
    "Sequence": "int32 stop_reason 1, bytes tokens 2, bytes logprobs 3, Top top 4",
    "Top": "bytes ids 1, bytes logprobs 2, int32 k 3, int32 length 4",
}
_DTYPES = {1: "<f4", 2: "<i8", 3: "<i4", 4: "<u2"}
_FLOAT32, _BFLOAT16 = 1, 4
_EMPTY_CELL = (0, -99999.0)


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="tinker.proto", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for message, fields in _SCHEMA.items():
        described = file.message_type.add(name=message)
        for written, name, number in map(str.split, fields.split(",")):
            kind, label = written.rstrip("*"), kinds.LABEL_REPEATED if "*" in written else kinds.LABEL_OPTIONAL
            field = described.field.add(name=name, number=int(number), label=label)
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _SCHEMA}


_MESSAGES = _build()


def read_pass(body: bytes) -> Any:
    try:
        return _MESSAGES["Pass"].FromString(body)
    except DecodeError:
        raise InputError("the body is not a protobuf ForwardBackwardRequest. Use tinker 0.43 or newer.") from None


def read_tokens(chunks: Sequence[Any]) -> list[int]:
    if not all(chunk.HasField("text") for chunk in chunks):
        raise InputError("only text is supported, and model_input has an image or audio")
    return [token for chunk in chunks for token in _numbers(chunk.text.tokens, "<i4", "model_input").tolist()]


def cells_of(tensor: Any) -> int:
    """An upper bound on the tensor's elements once decoded. A sparse tensor may be far larger than its bytes."""
    if tensor.HasField("sparse"):
        return math.prod(max(size, 1) for size in tensor.shape[:2])
    return len(tensor.dense) // np.dtype(_DTYPES.get(tensor.dtype, "u1")).itemsize


def read_tensor(tensor: Any, name: str) -> Array:
    if tensor.dtype not in _DTYPES:
        raise InputError(f"{name} has the unknown dtype {tensor.dtype}")
    is_sparse = tensor.HasField("sparse")
    values = _numbers(tensor.sparse.values if is_sparse else tensor.dense, _DTYPES[tensor.dtype], name)
    if tensor.dtype == _BFLOAT16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    shape = tuple(tensor.shape) or (len(values),)
    if len(shape) > 2 or min(shape) < 0 or 0 in shape[1:]:
        raise InputError(f"{name} must have the shape (N) or (N, K), not {shape[:8]}")
    if is_sparse:
        return _densify(values, tensor.sparse, shape, name)
    if len(values) != math.prod(shape):
        raise InputError(f"{name} has the shape {shape} and {len(values)} numbers")
    return values.reshape(shape)


def _densify(values: Array, sparse: Any, shape: tuple[int, ...], name: str) -> Array:
    starts, columns = _numbers(sparse.row_starts, "<i8", name), _numbers(sparse.columns, "<i8", name)
    fits = len(shape) == 2 and len(starts) == shape[0] + 1 and (0, len(values)) == (starts[0], starts[-1])
    fits = fits and len(columns) == len(values) and bool((starts[:-1] <= starts[1:]).all())
    if not fits or ((columns < 0) | (columns >= shape[1])).any():
        raise InputError(f"the sparse indices of {name} don't fit its shape {shape} and its {len(values)} values")
    dense = np.zeros(shape, values.dtype)
    dense[np.repeat(np.arange(shape[0]), np.diff(starts)), columns] = values
    return dense


def _numbers(raw: bytes, dtype: str, name: str) -> Array:
    if len(raw) % np.dtype(dtype).itemsize:
        raise InputError(f"{name} ends in the middle of a number")
    return np.frombuffer(raw, dtype)


def write_pass(logprobs: Sequence[Array], metrics: Mapping[str, float]) -> bytes:
    output = _MESSAGES["PassOutput"](type="ArrayRecord", metrics=[{"key": k, "value": x} for k, x in metrics.items()])
    for trailing, run in groupby(logprobs, lambda array: array.shape[1:]):  # a record has one trailing shape
        parts = [_packed(array, "<f4") for array in run]
        offsets = _packed(np.cumsum([0, *map(len, parts)]), "<i8")
        batched = {"data": b"".join(parts), "offsets": offsets, "dtype": _FLOAT32, "trailing_shape": trailing}
        output.records.add(columns=[{"key": "logprobs", "value": batched}], count=len(parts))
    return output.SerializeToString()


def write_samples(
    samples: Sequence[tuple[Sample, Ranked]], prompt_logprobs: Sequence[float | None], prompt_top: Ranked
) -> bytes:
    scores = _packed([math.nan if score is None else score for score in prompt_logprobs], "<f4")
    output = _MESSAGES["Samples"](prompt_logprobs=scores, prompt_top=_top(prompt_top))
    for sample, top in samples:
        tokens, logprobs = _packed(sample.tokens, "<i4"), _packed(sample.logprobs, "<f4")
        is_cut = sample.stop_reason == "length"
        output.sequences.add(stop_reason=int(is_cut), tokens=tokens, logprobs=logprobs, top=_top(top))
    return output.SerializeToString()


def _top(ranked: Ranked) -> Any:
    if not (k := max(map(len, ranked), default=0)):
        return None
    cells = np.array([[*row, *[_EMPTY_CELL] * (k - len(row))] for row in ranked])
    ids, logprobs = _packed(cells[..., 0], "<i4"), _packed(cells[..., 1], "<f4")
    return _MESSAGES["Top"](ids=ids, logprobs=logprobs, k=k, length=len(ranked))


def _packed(values: Any, dtype: str) -> bytes:
    return np.asarray(values, dtype).tobytes()
