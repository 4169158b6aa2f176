"""The gated delta rule's forward kernels. It is chunked as in Gated Delta Networks (Yang et al., 2024).

A token decays the state S [keys, values] by exp(g), adds `k u^T` to it with the update `u = beta (v - S^T k)`, and
gives `S^T q`. In a chunk that starts from S, let d be each token's decay so far, and D[i, j] = d[i] / d[j] for j <= i:

    errors   R = beta (V - d K S)
    updates  U = (I + A)^-1 R, where A is the part of `beta K K^T * D` below the diagonal
    output   O = d Q S + (Q K^T * D) U
    next S     = d[-1] S + (K d[-1] / d)^T U

Tensors are [segments, length, heads, ...], and a cell is one token of one head.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(32)


@triton.jit
def cells(head: tl.tensor, chunk: tl.tensor, length: tl.tensor, HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's cells, and which of them exist. `head` counts those of all segments."""
    time = chunk * CHUNK + tl.arange(0, CHUNK)
    return ((head // HEADS).to(tl.int64) * length + time) * HEADS + head % HEADS, time < length


@triton.jit
def load(x: tl.tensor, rows: tl.tensor, exists: tl.tensor, at: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(x + rows[:, None] * DIM + at[None], exists[:, None] & (at < DIM)[None], 0.0)


@triton.jit
def store(x: tl.tensor, rows: tl.tensor, exists: tl.tensor, at: tl.tensor, DIM: tl.constexpr, tile: tl.tensor) -> None:
    tl.store(x + rows[:, None] * DIM + at[None], tile, exists[:, None] & (at < DIM)[None])


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, like: tl.tensor) -> tl.tensor:
    """With its operands in the dtype of `like`, and its result in fp32."""
    return tl.dot(a.to(like.dtype), b.to(like.dtype), input_precision="ieee")


@triton.jit
def log_decays(logs: tl.tensor, cell: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logs of d and of d[-1]. Decays only shrink, so the last is the least."""
    own = tl.load(logs + cell, exists, 0.0)
    last = tl.min(own, 0)
    return tl.where(exists, own, last), last


@triton.jit
def pair_decays(log_d: tl.tensor) -> tl.tensor:
    """D"""
    token = tl.arange(0, CHUNK)
    return tl.exp(tl.where(token[:, None] >= token[None], log_d[:, None] - log_d[None], -float("inf")))


@triton.jit(do_not_specialize=["length"])
def solve_chunks(
    query: tl.tensor,
    key: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    logs: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """All that doesn't depend on S: the log of d, `(I + A)^-1` and `Q K^T * D`."""
    chunks, token = tl.cdiv(length, CHUNK), tl.arange(0, CHUNK)
    cell, exists = cells(tl.program_id(0) // chunks, tl.program_id(0) % chunks, length, HEADS)
    q, k = load(query, cell, exists, tl.arange(0, KEYS), KEY_DIM), load(key, cell, exists, tl.arange(0, KEYS), KEY_DIM)
    log_d = tl.cumsum(tl.load(g + cell, exists, 0.0).to(tl.float32), 0)
    decays = pair_decays(log_d)
    tl.store(logs + cell, log_d, exists)
    store(scores, cell, exists, token, CHUNK, dot(q, tl.trans(k), k) * decays)

    a = dot(k, tl.trans(k), k) * decays * tl.load(beta + cell, exists, 0.0).to(tl.float32)[:, None]
    apart = token[:, None] ^ token[None]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -a, 0.0))
    precision: tl.constexpr = "ieee" if k.dtype == tl.float32 else "tf32"
    for level in tl.static_range(1, 5):  # from the inverses of the diagonal blocks, those of blocks twice the size
        corners = tl.dot(tl.where(apart >> level == 1, a, 0.0), inverse, input_precision=precision)
        inverse -= tl.dot(inverse, corners, input_precision=precision)
    store(inverses, cell, exists, token, CHUNK, inverse)


@triton.jit(do_not_specialize=["length"])
def scan_chunks(
    query: tl.tensor,
    key: tl.tensor,
    beta: tl.tensor,
    logs: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    value: tl.tensor,
    first: tl.tensor,
    result: tl.tensor,
    last: tl.tensor,
    states: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Gives O and the last state or, if there is room for `states`, U and each chunk's S."""
    head, chunks, token = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK), tl.arange(0, CHUNK)
    key_at, value_at = tl.arange(0, KEYS), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    state = load(first, head * KEY_DIM + key_at, key_at < KEY_DIM, value_at, VALUE_DIM)
    for chunk in range(chunks):
        cell, exists = cells(head, chunk, length, HEADS)
        k, v = load(key, cell, exists, key_at, KEY_DIM), load(value, cell, exists, value_at, VALUE_DIM)
        log_d, log_last = log_decays(logs, cell, exists)
        d = tl.exp(log_d)[:, None]
        errors = tl.load(beta + cell, exists, 0.0).to(tl.float32)[:, None] * (v - d * dot(k, state, k))
        updates = dot(load(inverses, cell, exists, token, CHUNK), errors, k)
        if states is None:
            output = d * dot(load(query, cell, exists, key_at, KEY_DIM), state, k)
            output += dot(load(scores, cell, exists, token, CHUNK), updates, k)
            store(result, cell, exists, value_at, VALUE_DIM, output)
        else:
            store(result, cell, exists, value_at, VALUE_DIM, updates)
            store(states, (head * chunks + chunk) * KEY_DIM + key_at, key_at < KEY_DIM, value_at, VALUE_DIM, state)
        state = state * tl.exp(log_last) + dot(tl.trans(k), updates * tl.exp(log_last - log_d)[:, None], k)
    if last is not None:
        store(last, head * KEY_DIM + key_at, key_at < KEY_DIM, value_at, VALUE_DIM, state)


@triton.jit
def delta_step(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    pool: tl.tensor,
    rows: tl.tensor,
    output: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """One token of each row, with a single read and write of its state. Row 0 of the pool is padding, and skipped."""
    cell, key_at, value_at = tl.program_id(0), tl.arange(0, KEYS), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    row = tl.load(rows + cell // HEADS)
    place, exists = (row * HEADS + cell % HEADS) * KEY_DIM + key_at, (key_at < KEY_DIM) & (row > 0)
    state = load(pool, place, exists, value_at, VALUE_DIM) * tl.exp(tl.load(g + cell).to(tl.float32))
    q = tl.load(query + cell * KEY_DIM + key_at, exists, 0.0).to(tl.float32)[:, None]
    k = tl.load(key + cell * KEY_DIM + key_at, exists, 0.0).to(tl.float32)[:, None]
    v = tl.load(value + cell * VALUE_DIM + value_at, value_at < VALUE_DIM, 0.0)
    q, k = q * tl.rsqrt((tl.sum(q * q) + eps) * KEY_DIM), k * tl.rsqrt(tl.sum(k * k) + eps)
    state += k * (tl.load(beta + cell).to(tl.float32) * (v - tl.sum(state * k, 0)))[None]
    store(pool, place, exists, value_at, VALUE_DIM, state)
    tl.store(output + cell * VALUE_DIM + value_at, tl.sum(state * q, 0), value_at < VALUE_DIM)
