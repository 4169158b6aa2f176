"""Whichever library a matmul goes to, on whichever processor, it gives the same numbers."""

import itertools

import pytest
import torch

from sapwood.engine.backends.cpu import matmul


def laid_out(matrix, by_columns):
    return matrix.T.contiguous().T if by_columns else matrix


@pytest.mark.skipif(not matmul._HAS_ONEDNN, reason="needs oneDNN on x86")
@pytest.mark.parametrize(
    ("has_avx512", "rows", "outputs", "takes_onednn"),
    [
        (True, 32, 300, True),
        (True, 130, 300, True),
        (True, 1, 300, False),
        (False, 15, 300, True),
        (False, 32, 300, False),
        (False, 32, 770, True),
        (False, 130, 770, False),
        (False, 130, 2100, True),
    ],
)
def test_a_matmul_is_right_in_every_layout(monkeypatch, has_avx512, rows, outputs, takes_onednn):
    calls, onednn = [], matmul._onednn
    monkeypatch.setattr(matmul, "_HAS_AVX512", has_avx512)
    monkeypatch.setattr(matmul, "_onednn", lambda *operands: calls.append(1) or onednn(*operands))
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(count, 257, generator=generator) for count in (rows, outputs))
    expected = (x.double() @ weight.double().T).float()
    for first, second in itertools.product([False, True], repeat=2):
        found = matmul.cpu_matmul(laid_out(x, first), laid_out(weight, second))
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    assert len(calls) == 4 * takes_onednn
