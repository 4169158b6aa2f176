"""Matmuls with LoRA's second product, a bias and a residual fused in, on weights that may be packed beforehand."""

import torch
from torch import Tensor

from sapwood.engine.backends.cpu.kernels.launch import NULL, PAIRS, Kernel, empty
from sapwood.engine.backends.cpu.kernels.tiles import ROWS, WIDTH, depths_in, fill_panels, multiply_tile
from sapwood.engine.backends.cpu.kernels.vectors import LANES, Pointer, cast, helper, is_given, load, scratch, store

TASK_ROWS, BLOCK_COLUMNS, BLOCK_DEPTH = 384, 96, 768
"""A block of weights and a task's sums stay in the L2 cache, and a tile's rows of x in L1."""
FEW_ROWS = 64
"""Up to this many rows, reading the weights from memory takes much of the time."""
TASK_MULTIPLICATIONS = 2**17
"""Less work than this isn't worth handing to another thread."""


def packed_dtype(weight: Tensor) -> torch.dtype:
    """Most checkpoints are stored in bf16, so that in fp32 the low half of every weight is 0."""
    low_halves = ((rows.view(torch.int32) & 0xFFFF).any() for rows in weight.split(1024))
    is_bf16 = weight.dtype == torch.bfloat16 or not any(low_halves)
    return PAIRS if is_bf16 and weight.shape[1] % 2 == 0 else torch.float32


def pack(weight: Tensor) -> Tensor:
    """weight [out, in] as panels, in bf16 if that loses nothing. `matmul` gives the same bits with it as without."""
    dtype, (columns, depth) = packed_dtype(weight), weight.shape
    panels = torch.empty(-(-columns // WIDTH), depth // 2 if dtype == PAIRS else depth, WIDTH, dtype=dtype)
    for part, rows in zip(panels.split(128), weight.split(128 * WIDTH), strict=True):
        rows = rows.bfloat16() if dtype == PAIRS else rows
        rows = rows if rows.T.is_contiguous() else rows.contiguous()
        _pack(len(part), part, rows, *rows.stride(), len(rows), panels.shape[1])
    return panels


@Kernel
def _pack(task: int, panels: Pointer, weight: Pointer, row: int, step: int, columns: int, depth: int) -> None:
    start = task * WIDTH
    fill_panels(panels + start * depth, weight + start * row, row, step, min(WIDTH, columns - start), depth)


def matmul(
    x: Tensor,
    weight: Tensor,
    packed: Tensor | None = None,
    lora: tuple[Tensor, Tensor] | None = None,
    scale: float = 1.0,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """(x [rows, in] @ weight [out, in].T + lora[0] [rows, rank] @ lora[1] [out, rank].T) * scale + bias + residual.

    Operands share a dtype, and sums are in fp32. The result has `dtype`, which by default is theirs. No gradient.
    """
    (rows, depth), (columns, weight_depth), null = x.shape, weight.shape, NULL[x.dtype]
    if weight_depth != depth:
        raise ValueError(f"can't multiply {tuple(x.shape)} by {tuple(weight.shape)} transposed")
    result = empty((rows, columns), dtype or x.dtype)
    if not (rows and columns):
        return result
    (x_row, x_step), (weight, weight_row, weight_step) = x.stride(), _strided(weight)
    takes_pairs = x.dtype == torch.bfloat16 and depth % 2 == 0
    if takes_pairs and (x_step != 1 or (weight_step == 1 and weight_row % 2)):
        packed, takes_pairs = None, False
    second = (lora[0], *lora[0].stride(), *_strided(lora[1]), lora[1].shape[1]) if lora else (null, 0, 0, null, 0, 0, 0)
    task_rows, task_columns = _task_shape(rows, columns, depth)
    _matmul(
        -(-rows // task_rows) * -(-columns // task_columns),
        *(result, rows, columns, task_rows, task_columns, float(scale)),
        *(null if bias is None else bias.contiguous(), null if residual is None else residual.contiguous()),
        *(x, x_row, x_step, weight, weight_row, weight_step, depth),
        NULL[PAIRS if takes_pairs else torch.float32] if packed is None else packed,
        *second,
    )
    return result


def _strided(matrix: Tensor) -> tuple[Tensor, int, int]:
    """The matrix and its strides, one of which is 1."""
    row, step = matrix.stride()
    return (matrix, row, step) if row == 1 or step == 1 else (matrix.contiguous(), matrix.shape[1], 1)


def _task_shape(rows: int, columns: int, depth: int) -> tuple[int, int]:
    """With few rows, a task is a long run of panels, so that each can be fetched during the one before."""
    wanted = max(1, min(rows * columns * depth // TASK_MULTIPLICATIONS, 2 * torch.get_num_threads()))
    panels = -(-columns // WIDTH)
    if rows <= FEW_ROWS:
        across = min(panels, wanted if panels < 256 else 4 * wanted)
        task_columns = -(-panels // across) * WIDTH
    else:
        task_columns, across, wanted = BLOCK_COLUMNS, -(-columns // BLOCK_COLUMNS), 3 * wanted
    down = max(-(-rows // TASK_ROWS), wanted // across)
    return -(-rows // (down * ROWS)) * ROWS, task_columns


@Kernel
def _matmul(
    task: int,
    result: Pointer,
    all_rows: int,
    columns: int,
    task_rows: int,
    task_columns: int,
    scale: float,
    bias: Pointer,
    residual: Pointer,
    x: Pointer,
    x_row: int,
    x_step: int,
    weight: Pointer,
    weight_row: int,
    weight_step: int,
    depth: int,
    packed: Pointer,
    narrow: Pointer,
    narrow_row: int,
    narrow_step: int,
    up: Pointer,
    up_row: int,
    up_step: int,
    rank: int,
) -> None:
    sums, panels = scratch(TASK_ROWS * BLOCK_COLUMNS), scratch(BLOCK_DEPTH * BLOCK_COLUMNS)
    across = -(-columns // task_columns)
    top, left = task // across * task_rows, task % across * task_columns
    rows, right = min(task_rows, all_rows - top), min(left + task_columns, columns)
    block = WIDTH if all_rows <= FEW_ROWS and weight_step == 1 else BLOCK_COLUMNS
    for start in range(left, right, block):
        width = min(block, right - start)
        own = packed + start * (depth // depths_in(packed)) if is_given(packed) else cast(panels, packed)
        matrix = weight + start * weight_row, weight_row, weight_step, width, depth
        _add_product(sums, True, x + top * x_row, x_row, x_step, rows, own, is_given(packed), *matrix)
        if rank:
            matrix = up + start * up_row, up_row, up_step, width, rank
            _add_product(sums, False, narrow + top * narrow_row, narrow_row, narrow_step, rows, panels, False, *matrix)
        for row in range(rows):
            at = (top + row) * columns + start
            for n in range(0, width, LANES):
                value = load(sums + row * BLOCK_COLUMNS + n) * scale
                if is_given(bias):
                    value = value + load(bias + start + n, width - n)
                if is_given(residual):
                    value = value + load(residual + at + n, width - n)
                store(result + at + n, value, width - n)


@helper
def _add_product(
    sums: Pointer,
    is_first: bool,
    x: Pointer,
    x_row: int,
    x_step: int,
    rows: int,
    panels: Pointer,
    is_packed: bool,
    weight: Pointer,
    weight_row: int,
    weight_step: int,
    width: int,
    depth: int,
) -> None:
    """Unless they are packed, `panels` is room for one block of the weights."""
    each, tiles = depths_in(panels), -(-rows // ROWS)
    for start in range(0, max(1, depth), BLOCK_DEPTH):
        count = min(BLOCK_DEPTH, depth - start) // each
        block, length = panels + start // each * WIDTH, depth // each
        if not is_packed:
            block, length = panels, count
            fill_panels(block, weight + start * weight_step, weight_row, weight_step, width, count)
        for row in range(0, rows, ROWS):
            factors = x + row * x_row + start * x_step, x_row, x_step, rows - row
            share = WIDTH // tiles if is_packed else 0
            for n in range(0, width, WIDTH):
                ahead = block + (n * length + count * WIDTH + row // ROWS * share * count), share
                place = sums + row * BLOCK_COLUMNS + n, BLOCK_COLUMNS, is_first and start == 0
                multiply_tile(*(place + factors + (block + n * length, WIDTH, count) + ahead))
