"""Each native kernel gives what plain torch does in fp64, at sizes that no tile divides."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm, silu

from sapwood.engine.backends.cpu import matmul_dispatch
from sapwood.engine.backends.cpu.cpu_attention import CpuAttention
from sapwood.engine.backends.cpu.kernels import launch, layers, vocabulary
from sapwood.engine.backends.cpu.kernels.matmul import matmul, pack
from sapwood.engine.backends.generic.attention import AttentionSpec
from sapwood.engine.tree.prefix_tree import build_tree

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def assert_near(found, expected):
    tolerance = 1e-5 if found.dtype == torch.float32 else 1e-2
    torch.testing.assert_close(found.double(), expected, atol=tolerance * float(expected.abs().max()), rtol=0)


def layouts(matrix):
    return matrix, matrix.T.contiguous().T, torch.stack([matrix, matrix], 2)[..., 0]


@DTYPES
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 33, 7), (3, 2, 1), (13, 64, 100), (70, 1570, 201), (801, 50, 97)]
)
def test_a_matmul_is_right_in_every_layout(dtype, rows, depth, columns):
    shapes = (rows, depth), (columns, depth), (rows, 5), (columns, 5), (columns,), (rows, columns)
    x, weight, narrow, up, bias, residual = tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    wide = [tensor.double() for tensor in tensors]
    expected = (wide[0] @ wide[1].T + wide[2] @ wide[3].T) / 2 + wide[4] + wide[5]
    for first, second, third in itertools.product(layouts(x), layouts(weight), layouts(up)):
        assert_near(matmul(first, second, None, (narrow, third), 0.5, bias, residual), expected)
    assert_near(matmul(x, weight, dtype=torch.float32), wide[0] @ wide[1].T)


@DTYPES
@pytest.mark.parametrize(("depth", "is_exact", "bytes_each"), [(800, True, 2), (800, False, 4), (33, True, 4)])
def test_weights_are_packed_in_bf16_only_if_that_loses_nothing(dtype, depth, is_exact, bytes_each):
    x, weight = torch.randn(70, depth).to(dtype), torch.randn(4128, depth).bfloat16().to(dtype)
    weight[-1, -1] += 0 if is_exact else 1e-4
    for own in layouts(weight):
        packed = pack(own)
        assert packed.nbytes == weight.numel() * (2 if dtype.itemsize == 2 and depth % 2 == 0 else bytes_each)
        assert torch.equal(matmul(x, weight, packed), matmul(x, weight))
        assert torch.equal(matmul(x[:1], weight, packed), matmul(x, weight)[:1])


def test_torchs_own_matmul_stands_in_for_many_rows_on_other_processors(monkeypatch):
    x, weight, narrow, up, residual = (torch.randn(shape) for shape in [(70, 9), (5, 9), (70, 2), (5, 2), (70, 5)])
    given = x, weight, None, (narrow, up), 0.5, residual[0], residual
    expected = matmul(*given)
    monkeypatch.setitem(matmul_dispatch._KERNEL_IS_FASTEST, torch.float32, False)
    monkeypatch.setattr(matmul_dispatch, "matmul", None)
    assert_near(matmul_dispatch.cpu_matmul(*given), expected.double())


def plain_attention(query, key, value, sinks, branches, window):
    outputs = []
    for branch in branches:
        for depth in range(branch.start, len(branch.path)):
            seen = branch.path[max(0, depth + 1 - (window or math.inf)) : depth + 1]
            keys, values = (x[seen].repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
            scores = torch.einsum("hd,khd->hk", query[branch.path[depth]], keys) * 0.3
            weights = torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, :-1]
            outputs.append(torch.einsum("hk,khd->hd", weights, values))
    return torch.stack(outputs)


@DTYPES
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "has_sinks"),
    [(9, 3, 64, None, False), (2, 2, 6, 70, True), (4, 1, 40, 1, True), (100, 1, 2, 17, False)],
)
def test_attention_and_its_gradients_are_right_on_a_tree(dtype, heads, kv_heads, dim, window, has_sinks):
    stem = np.arange(130)
    tree = build_tree([np.r_[stem[:cut], np.full(own, 999)] for cut, own in [(130, 3), (64, 1), (63, 70), (0, 5)]])
    inputs = [torch.randn(len(tree.tokens), count, dim).to(dtype) for count in (heads, kv_heads, kv_heads)]
    inputs.append(torch.randn(heads) if has_sinks else torch.full([heads], -math.inf))
    ours, wide = [x.requires_grad_() for x in inputs], [x.detach().double().requires_grad_() for x in inputs]
    found = CpuAttention(tree.branches, list)(
        *ours[:3], AttentionSpec(0.3, window, None, ours[3] if has_sinks else None)
    )
    expected, grad = plain_attention(*wide, tree.branches, window), torch.randn_like(found)
    assert_near(found.detach(), expected.detach())
    count = 3 + has_sinks
    grads = torch.autograd.grad(found, ours[:count], grad), torch.autograd.grad(expected, wide[:count], grad.double())
    for own, plain in zip(*grads, strict=True):
        assert_near(own.to(dtype), plain)


@DTYPES
@pytest.mark.parametrize("dim", [6, 64, 70])
def test_norm_rope_and_gate_are_right_in_both_directions(dtype, dim):
    x, up, grad = (torch.randn(3, 150, 2, dim) * 30).to(dtype)
    weight, angles = torch.randn(dim).to(dtype), torch.randn(150, 1, dim // 2)
    cos, sin = torch.cat([angles.cos()] * 2, 2).to(dtype), torch.cat([-angles.sin(), angles.sin()], 2).to(dtype)
    wide, wide_up = x.double().requires_grad_(), up.double().requires_grad_()
    cases = [
        (rms_norm(wide, [dim], weight.double(), 0.1), [layers.rms_norm(x, weight, 0.1, own) for own in (None, grad)]),
        (wide * cos + wide.roll(dim // 2, 2) * sin, [layers.rotate(x, cos, sin), layers.rotate(grad, cos, sin, -1.0)]),
        (silu(wide) * wide_up, [layers.swiglu(x, up), *layers.swiglu_backward(x, up, grad)]),
    ]
    for output, found in cases:
        grads = torch.autograd.grad(output, [wide, wide_up][: len(found) - 1], grad.double())
        for own, expected in zip(found, [output.detach(), *grads], strict=True):
            assert_near(own, expected)


def test_exp_is_within_two_ulps_and_keeps_nan():
    x = torch.linspace(-87, 0, 100_001)
    torch.testing.assert_close(
        vocabulary.exponentials(x, torch.float32).double(), x.double().exp(), rtol=2.4e-7, atol=0
    )
    edges = vocabulary.exponentials(torch.tensor([0, -math.inf, -1e30, math.nan]), torch.float32)
    assert edges[:3].tolist() == [1, 0, 0] and edges[3].isnan()


@pytest.mark.parametrize("width", [1, 17, 50_001])
def test_log_probs_and_draws_are_right_with_banned_tokens(width):
    logits, uniform = torch.randn(40, width) * 5, torch.rand(40, 1)
    logits[:, 1::3], uniform[0] = -math.inf, 0
    logprobs, expected = vocabulary.log_softmax(logits), logits.double().log_softmax(1)
    torch.testing.assert_close(logprobs.double(), expected, atol=1e-5, rtol=0)
    drawn, cumulative = vocabulary.inverse_cdf(logprobs, uniform), expected.exp().cumsum(1)
    above, own = cumulative.gather(1, drawn), expected.gather(1, drawn).exp()
    assert (own > 0).all() and (above - own < uniform + 1e-6).all() and (uniform < above + 1e-6).all()


def test_a_graph_replays_on_new_values_in_a_few_buffers():
    def chain(x):
        for _ in range(20):
            x = matmul(layers.rms_norm(x, gain, 0.1), weight)
        return x

    x, gain, weight, graph = torch.zeros(5, 40), torch.randn(40), torch.randn(40, 40), launch.Graph()
    with launch.capturing(graph):
        result = chain(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(result, chain(x))
    assert len(graph._buffers) == 3
