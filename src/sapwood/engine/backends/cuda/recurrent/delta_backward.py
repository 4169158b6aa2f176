"""The gated delta rule's backward kernels, in the notation of `delta_forward`."""

import triton
import triton.language as tl

from sapwood.engine.backends.cuda.recurrent.delta_forward import CHUNK, cells, dot, load, log_decays, pair_decays, store


@triton.jit(do_not_specialize=["length"])
def scan_backward(
    query: tl.tensor,
    key: tl.tensor,
    beta: tl.tensor,
    logs: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    grad_output: tl.tensor,
    grad_last: tl.tensor,
    grad_errors: tl.tensor,
    grad_first: tl.tensor,
    grad_states: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """From the last chunk to the first, the gradients of R and of the state that each chunk ends with."""
    head, chunks, token = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK), tl.arange(0, CHUNK)
    key_at, value_at = tl.arange(0, KEYS), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    grad_s = load(grad_last, head * KEY_DIM + key_at, key_at < KEY_DIM, value_at, VALUE_DIM)
    for done in range(chunks):
        chunk = chunks - 1 - done
        store(grad_states, (head * chunks + chunk) * KEY_DIM + key_at, key_at < KEY_DIM, value_at, VALUE_DIM, grad_s)
        cell, exists = cells(head, chunk, length, HEADS)
        k, grad_o = load(key, cell, exists, key_at, KEY_DIM), load(grad_output, cell, exists, value_at, VALUE_DIM)
        log_d, log_last = log_decays(logs, cell, exists)
        grad_u = tl.exp(log_last - log_d)[:, None] * dot(k, grad_s, k)
        grad_u += dot(tl.trans(load(scores, cell, exists, token, CHUNK)), grad_o, k)
        grad_r = dot(tl.trans(load(inverses, cell, exists, token, CHUNK)), grad_u, k)
        store(grad_errors, cell, exists, value_at, VALUE_DIM, grad_r)
        d, b = tl.exp(log_d)[:, None], tl.load(beta + cell, exists, 0.0).to(tl.float32)[:, None]
        grad_s = grad_s * tl.exp(log_last) + dot(tl.trans(k), -b * d * grad_r, k)
        grad_s += dot(tl.trans(load(query, cell, exists, key_at, KEY_DIM)), d * grad_o, k)
    store(grad_first, head * KEY_DIM + key_at, key_at < KEY_DIM, value_at, VALUE_DIM, grad_s)


@triton.jit(do_not_specialize=["length"])
def pair_gradients(
    query: tl.tensor,
    key: tl.tensor,
    beta: tl.tensor,
    logs: tl.tensor,
    updates: tl.tensor,
    grad_output: tl.tensor,
    grad_errors: tl.tensor,
    grad_qk: tl.tensor,
    grad_kk: tl.tensor,
    grad_g: tl.tensor,
    grad_beta: tl.tensor,
    value: tl.tensor,
    grad_value: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A chunk's gradients of V, `Q K^T` and `K K^T`, and the part of g's and beta's that doesn't pass through S."""
    program, chunks, token = tl.program_id(0), tl.cdiv(length, CHUNK), tl.arange(0, CHUNK)
    cell, exists = cells(program // chunks, program % chunks, length, HEADS)
    b = tl.load(beta + cell, exists, 0.0).to(tl.float32)[:, None]
    grad_scores, grad_a = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    grad_b = tl.zeros([CHUNK], tl.float32)
    for begin in range(0, VALUE_DIM, VALUES):
        at = begin + tl.arange(0, VALUES)
        u, grad_r = load(updates, cell, exists, at, VALUE_DIM), load(grad_errors, cell, exists, at, VALUE_DIM)
        store(grad_value, cell, exists, at, VALUE_DIM, b * grad_r)
        grad_b += tl.sum(grad_r.to(tl.float32) * load(value, cell, exists, at, VALUE_DIM), 1)
        grad_scores += dot(load(grad_output, cell, exists, at, VALUE_DIM), tl.trans(u), u)
        grad_a -= dot(grad_r, tl.trans(u), u)

    q, k = load(query, cell, exists, tl.arange(0, KEYS), KEY_DIM), load(key, cell, exists, tl.arange(0, KEYS), KEY_DIM)
    decays, is_below = pair_decays(log_decays(logs, cell, exists)[0]), token[:, None] > token[None]
    grad_scores, grad_a = grad_scores * decays, tl.where(is_below, grad_a * decays, 0.0)
    store(grad_qk, cell, exists, token, CHUNK, grad_scores)
    store(grad_kk, cell, exists, token, CHUNK, b * grad_a + tl.trans(b * grad_a))
    through_a = grad_a * dot(k, tl.trans(k), k)
    tl.store(grad_beta + cell, grad_b + tl.sum(through_a, 1), exists)
    # A token's g is in D[i, j] where j is before it, and i isn't.
    pairs = tl.where(is_below, b * through_a + grad_scores * dot(q, tl.trans(k), k), 0.0)
    net = tl.sum(pairs, 1) - tl.sum(pairs, 0)
    tl.store(grad_g + cell, tl.sum(tl.where(is_below, 0.0, net[None]), 1), exists)


@triton.jit(do_not_specialize=["length"])
def vector_gradients(
    query: tl.tensor,
    key: tl.tensor,
    beta: tl.tensor,
    logs: tl.tensor,
    updates: tl.tensor,
    grad_output: tl.tensor,
    grad_errors: tl.tensor,
    grad_qk: tl.tensor,
    grad_kk: tl.tensor,
    grad_g: tl.tensor,
    grad_beta: tl.tensor,
    states: tl.tensor,
    grad_states: tl.tensor,
    grad_query: tl.tensor,
    grad_key: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A chunk's gradients of Q and K, and the rest of g's and beta's. Joined to `pair_gradients`, it would spill."""
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    cell, exists = cells(program // chunks, program % chunks, length, HEADS)
    token, key_at, zero = tl.arange(0, CHUNK), tl.arange(0, KEYS), tl.zeros([CHUNK, KEYS], tl.float32)
    read, erased, written, kept = zero, zero, zero, 0.0  # the gradients of d Q, -beta d K, K d[-1] / d and d[-1]
    for begin in range(0, VALUE_DIM, VALUES):
        at = begin + tl.arange(0, VALUES)
        s = load(states, program * KEY_DIM + key_at, key_at < KEY_DIM, at, VALUE_DIM)
        grad_s = load(grad_states, program * KEY_DIM + key_at, key_at < KEY_DIM, at, VALUE_DIM)
        read += dot(load(grad_output, cell, exists, at, VALUE_DIM), tl.trans(s), s)
        erased += dot(load(grad_errors, cell, exists, at, VALUE_DIM), tl.trans(s), s)
        written += dot(load(updates, cell, exists, at, VALUE_DIM), tl.trans(grad_s), s)
        kept += tl.sum(s.to(tl.float32) * grad_s)

    q, k = load(query, cell, exists, key_at, KEY_DIM), load(key, cell, exists, key_at, KEY_DIM)
    b = tl.load(beta + cell, exists, 0.0).to(tl.float32)[:, None]
    log_d, log_last = log_decays(logs, cell, exists)
    read, erased = read * tl.exp(log_d)[:, None], erased * tl.exp(log_d)[:, None]
    written *= tl.exp(log_last - log_d)[:, None]
    tl.store(grad_beta + cell, -tl.sum(erased * k, 1), exists)
    # A token's g is in d for itself and later tokens, and in d[-1] / d for earlier ones.
    of_later, of_earlier = tl.sum(read * q - b * erased * k, 1), tl.sum(written * k, 1)
    total = tl.sum(tl.where(token[:, None] > token[None], of_earlier[None], of_later[None]), 1)
    tl.store(grad_g + cell, total + kept * tl.exp(log_last), exists)

    qk, kk = load(grad_qk, cell, exists, token, CHUNK), load(grad_kk, cell, exists, token, CHUNK)
    store(grad_query, cell, exists, key_at, KEY_DIM, read + dot(qk, k, k))
    store(grad_key, cell, exists, key_at, KEY_DIM, written - b * erased + dot(tl.trans(qk), q, k) + dot(kk, k, k))
