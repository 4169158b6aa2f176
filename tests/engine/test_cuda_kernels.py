"""Each CUDA kernel against plain torch. With no GPU, Triton's kernels run in its interpreter, in fp32."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

pytest.importorskip("triton")
from cuda_stand_ins import plain_attention, use_flash_stand_in

from sapwood.engine.backends.cuda import decode_plan, flash_attention, flash_plan
from sapwood.engine.backends.cuda.decode_attention import DecodeStep, decode_attend, rows_per_split
from sapwood.engine.backends.cuda.kernel_checks import plain_delta_rule
from sapwood.engine.backends.cuda.layer_kernels import CudaLayerOps
from sapwood.engine.backends.cuda.logprob_kernels import float32_matmul, fused_pick
from sapwood.engine.backends.cuda.recurrent.convolution import CudaConvolution
from sapwood.engine.backends.cuda.recurrent.gated_delta import CudaDeltaRule
from sapwood.engine.backends.cuda.sampling_kernels import CudaVocabularyOps
from sapwood.engine.backends.generic.attention import AttentionSpec
from sapwood.engine.tree.prefix_tree import Branch, build_tree

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # the interpreter's bf16 `dot` is wrong
EXAMPLES = 25 if DEVICE == "cuda" else 4


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def assert_same(kernel, plain, inputs, has_backward=True, slack=1):
    """By the norm of the error, against `plain` in fp64."""
    results = []
    for function, given_inputs in (kernel, inputs), (plain, [x.double() for x in inputs]):
        leaves = [x.detach().requires_grad_(has_backward) for x in given_inputs]
        output = function(*leaves)
        direction = random(*output.shape, dtype=inputs[0].dtype).to(output.dtype)
        results.append([output, *(torch.autograd.grad(output, leaves, direction) if has_backward else ())])
    tolerance = 1e-5 if inputs[0].dtype == torch.float32 else 1e-2
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= slack * tolerance * exact.norm() + 1e-4


@st.composite
def trees(draw):
    sequences = [np.empty(0, np.int64)]
    for number in range(draw(st.integers(1, 10))):
        parent = draw(st.sampled_from(sequences))
        stem = parent[: draw(st.sampled_from([len(parent), len(parent) // 2, 64, 0]))]
        sequences.append(np.r_[stem, np.full(draw(st.sampled_from([130, 1, 2, 63, 64, 65])), number)])
    return build_tree(sequences[1:])


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim", "window", "softcap"),
    [
        (8, 2, 128, 128, None, None),
        (9, 3, 64, 64, 70, None),
        (2, 2, 24, 8, 3, 2.0),
        (40, 1, 16, 16, None, None),
        (4, 1, 256, 256, None, None),
    ],
)
@settings(max_examples=EXAMPLES)
@given(tree=trees())
def test_decoding_equals_plain_attention(monkeypatch, tree, dtype, heads, kv_heads, dim, value_dim, window, softcap):
    monkeypatch.setattr(decode_plan, "TARGET_SPLITS", 12)
    sinks = random(heads, dtype=dtype) + 3 if window else None
    slots = np.random.default_rng(0).permutation(len(tree.tokens))
    paths, spec = (
        [slots[path] for path in sorted(tree.paths, key=list)],
        AttentionSpec(dim**-0.5, window, softcap, sinks),
    )
    lengths, rows = np.array([len(path) for path in paths]), len(paths) + 1  # the last row is padding
    prefixes = decode_plan.shared_prefixes(paths, rows_per_split(heads // kv_heads))
    splits, counts = decode_plan.plan_splits(lengths, prefixes)
    fields = np.stack([lengths, lengths - 1, lengths, np.arange(len(paths))[::-1], counts])
    step = DecodeStep.view(torch.from_numpy(DecodeStep.buffer(rows, fields, splits)).to(DEVICE), rows)
    table = torch.from_numpy(np.stack([np.resize(path, 2048) for path in paths[::-1]])).to(DEVICE, torch.int32)

    def kernel(query, key, value):
        output = decode_attend(query, key, value, spec, step, table)
        assert not output[-1].any()
        return output[:-1]

    plain = partial(plain_attention, spec=spec, branches=[Branch(path, len(path) - 1) for path in paths])
    shapes = (rows, heads, dim), (len(slots), kv_heads, dim), (len(slots) + 1, kv_heads, value_dim)
    assert_same(kernel, plain, [random(*shape, dtype=dtype) for shape in shapes], has_backward=False)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40_000)), min_size=1, max_size=256), st.integers(1, 32))
@settings(max_examples=40)
def test_splits_cover_each_rows_keys_once_within_the_grid(rows, max_rows):
    paths = [np.r_[np.zeros(group * 700), np.full(length, row + 1)] for row, (group, length) in enumerate(rows)]
    lengths = np.array([len(path) for path in paths])
    splits, counts = decode_plan.plan_splits(lengths, decode_plan.shared_prefixes(paths, max_rows))
    assert len(splits) <= decode_plan.max_splits(len(rows)) and counts.max() <= decode_plan.MAX_SPLITS
    assert splits[:, 1].max() <= max_rows
    for row, path in enumerate(paths):
        own = splits[(splits[:, 0] <= row) & (row < splits[:, 0] + splits[:, 1])]
        own = own[own[:, 4].argsort()]
        assert own[:, 4].tolist() == list(range(counts[row]))
        assert np.array_equal(np.concatenate([np.arange(a, b) for a, b in own[:, 2:4]]), np.arange(len(path)))
        assert all(np.array_equal(paths[first][a:b], path[a:b]) for first, _, a, b, _ in own)


def test_a_groups_prompt_is_read_once():
    paths = [np.r_[np.zeros(400), np.full(600, 1 + row // 8), np.full(2000, 99 + row)] for row in range(256)]
    splits, _ = decode_plan.plan_splits(np.full(256, 3000), decode_plan.shared_prefixes(paths, rows_per_split(4)))
    assert (splits[:, 3] - splits[:, 2]).sum() == 32 * 1000 + 256 * 2000


@pytest.mark.parametrize(
    ("dim", "window", "max_keys", "merge_cost"),
    [(128, None, 2**15, 999), (16, None, 2**15, 0), (16, 9999, 400, 0), (8, 5, 300, 0), (256, 100, 1, 0)],
)
@settings(max_examples=3 * EXAMPLES)
@given(tree=trees())
def test_flash_attention_equals_plain_attention(monkeypatch, tree, dim, window, max_keys, merge_cost):
    """With no GPU, a stand-in for torch's kernel checks only the indices that it is given."""
    if DEVICE == "cpu":
        use_flash_stand_in(monkeypatch)
    monkeypatch.setattr(flash_plan, "MERGE_COST", merge_cost)
    calls = flash_plan.plan_flash(tree.branches, window, max_keys).calls(torch.device(DEVICE))
    dtype, nodes = torch.float32 if DEVICE == "cpu" else torch.bfloat16, len(tree.tokens)
    inputs = [*random(nodes, 10, dim, dtype=dtype).split([6, 2, 2], 1), *[random(6, dtype=dtype) + 1] * bool(window)]

    def with_spec(attend, last):
        return lambda query, key, value, *sinks: attend(
            query, key, value, AttentionSpec(dim**-0.5, window, None, *sinks), last
        )

    assert_same(with_spec(flash_attention.flash_attend, calls), with_spec(plain_attention, tree.branches), inputs)


def test_in_bf16_a_prompt_that_takes_nearly_all_attention_leaves_the_replies_their_share(monkeypatch):
    """As a first token does in real models, where its value is near 0."""
    if DEVICE == "cpu":
        use_flash_stand_in(monkeypatch)
    tree = build_tree([np.r_[np.zeros(80), np.full(6, 1 + reply)] for reply in range(8)])
    query, key, value = (0.2 * x for x in random(len(tree.tokens), 6, 16).split(2, 1))
    query[..., 0], key[0, :, 0], value[:80] = 2, 14, 0
    inputs, spec = [x.bfloat16() for x in (query, key, value)], AttentionSpec(0.25, None, None)
    (call,) = flash_plan.plan_flash(tree.branches, None, 300).calls(torch.device(DEVICE))
    ours = flash_attention.flash_attend(*inputs, spec, [call])
    exact = plain_attention(*(x.double() for x in inputs), spec, tree.branches)
    assert call.shared and (ours - exact).norm() < 0.005 * exact.norm()


@pytest.mark.parametrize(("window", "keys"), [(None, 8004 + 8000 + 255 * 4 + 1), (100, 8004 + 255 * 103)])
def test_short_replies_do_not_each_gather_their_long_prompt(window, keys):
    tree = build_tree([np.r_[np.zeros(8000), np.full(4, 1 + reply)] for reply in range(256)])
    (call,) = flash_plan.plan_flash(tree.branches, window, 40_000).calls(torch.device("cpu"))
    assert len(call.keys) == keys


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(("nodes", "heads", "dim"), [(1, 1, 8), (37, 3, 80), (5, 8, 128), (3, 1, 5120)])
def test_norm_rope_and_gate_equal_plain_torch(dtype, is_trained, nodes, heads, dim):
    ops, x, weight = CudaLayerOps(), random(nodes, heads, dim, dtype=dtype), random(dim, dtype=dtype)
    cos, sin = random(2, nodes, 1, dim, dtype=dtype)
    inputs = [x, weight] if is_trained else [x]

    def module(own=weight):
        return SimpleNamespace(weight=own, variance_epsilon=0.1)

    def normed(x, own=weight):
        return x / (x.square().mean(-1, True) + 0.1).sqrt() * own

    def rotated(x):
        return x * cos + x.roll(dim // 2, -1) * sin

    assert_same(lambda x, *own: ops.norm(module(*own), x), normed, inputs)
    assert_same(lambda x, *own: ops.rotate(module(*own), x, cos, sin), lambda *all: rotated(normed(*all)), inputs)
    assert_same(lambda x: ops.rotate(None, x, cos, sin), rotated, [x])
    assert_same(ops.gate, lambda gate, up: gate * gate.sigmoid() * up, [x, x.flip(-1)])


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("width", [1, 3, 4096, 9001])
def test_logprobs_equal_log_softmax_with_banned_tokens_and_repeated_targets(width, entropy):
    rows = torch.tensor([0, 1, 1, 1, 3], device=DEVICE)
    columns = torch.tensor([0, width - 1, width - 1, width // 2, width - 1], device=DEVICE)
    banned = random(4, width) > 0.5
    banned[3], banned[rows, columns], banned[2, 0] = True, False, False  # the last row's first tiles are all banned

    def plain(logits):
        logprobs = logits.masked_fill(banned, -1e5).log_softmax(1)
        return torch.stack([logprobs[rows, columns], -(logprobs.exp() * logprobs).sum(1)[rows]], 1)[:, : 1 + entropy]

    assert_same(
        lambda x: fused_pick(x.masked_fill(banned, -torch.inf), rows, columns, entropy),
        plain,
        [random(4, width) * 5 + 20],
    )


def plain_delta(query, key, value, g, beta, state):
    query, key = (x.repeat_interleave(value.shape[2] // key.shape[2], 2) for x in (query, key))
    return plain_delta_rule([query, key, value, g, beta], state)


def delta_inputs(segments, length, heads, key_dim, value_dim, dtype, forgetting=0.05):
    """Keys are alike, as in real text, which makes a chunk's system far from the identity."""
    query, key = random(2, segments, length, heads, key_dim, dtype=dtype) + 1
    g, beta = random(2, segments, length, heads)
    value, state = random(segments, length, heads, value_dim, dtype=dtype), random(segments, heads, key_dim, value_dim)
    query, key = query[:, :, : max(1, heads // 2)], key[:, :, : max(1, heads // 2)]  # each serves two value heads
    return [query, key, value, -forgetting * g.abs(), (beta + 1).sigmoid().to(dtype), state]


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("result", [0, 1], ids=["output", "state"])
@pytest.mark.parametrize(
    ("shape", "forgetting"),
    [
        ((2, 70, 2, 8, 12), 0.05),
        ((2, 1, 4, 8, 12), 0.05),
        ((1, 64, 1, 128, 128), 0.0),
        ((1, 33, 2, 24, 40), 9.0),
        pytest.param((2, 2000, 4, 128, 128), 0.01, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_the_chunked_delta_rule_equals_a_token_at_a_time(dtype, result, shape, forgetting):
    def plain(*inputs):
        return plain_delta(*inputs)[result] + 0 * inputs[0].sum()  # no state depends on a query

    inputs = delta_inputs(*shape, dtype, forgetting)
    assert_same(lambda *inputs: CudaDeltaRule()(inputs[:5], inputs[5], None)[result], plain, inputs, slack=2)


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("shape", [(2, 8, 12), (2, 128, 128)], ids=str)
def test_a_step_of_the_delta_rule_advances_only_its_own_rows(dtype, shape):
    *inputs, before = delta_inputs(5, 1, *shape, dtype)
    pool, rows = before.clone(), torch.tensor([3, 1, 4, 0, 0], device=DEVICE)  # the last two are padding
    output = CudaDeltaRule().step([x[:, 0] for x in inputs], pool, rows)
    expected, states = plain_delta(*(x[:3].float() for x in inputs), before[rows[:3]])
    torch.testing.assert_close(output[:3], expected[:, 0].to(dtype))
    torch.testing.assert_close(pool, before.index_copy(0, rows[:3], states))
    assert not output[3:].any()


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize(
    ("length", "channels", "taps", "has_bias", "activation"),
    [(21, 300, 4, False, "silu"), (1, 8, 4, True, "silu"), (8, 256, 3, True, None)],
)
def test_the_short_convolution_equals_torchs(dtype, length, channels, taps, has_bias, activation):
    weight, bias = random(channels, taps, dtype=dtype), random(channels, dtype=dtype) if has_bias else None

    def plain(x):
        y = torch.conv1d(x.mT, weight[:, None].double(), bias.double() if has_bias else None, groups=channels).mT
        return y * y.sigmoid() if activation else y

    kernel = CudaConvolution(None, weight, bias, activation).convolve
    assert_same(kernel, plain, [random(3, length + taps - 1, channels, dtype=dtype)])


@pytest.mark.parametrize("width", [1, 5, 8192, 20_000])
def test_a_draw_lands_on_the_token_whose_share_holds_it(width):
    logits = random(8, width).masked_fill(random(width, 8).T > 0, -torch.inf)
    logits[1, :-1], logits[:, -1] = -torch.inf, 0
    logprobs, uniform = logits.log_softmax(1), torch.tensor([0, 0, 0.1, 0.3, 0.5, 0.9, 0.9999, 2], device=DEVICE)
    drawn = CudaVocabularyOps().inverse_cdf(logprobs, uniform[:, None])
    shares = logprobs.double().exp()
    own, upto = (x[:7].gather(1, drawn[:7])[:, 0] for x in (shares, shares.cumsum(1)))
    assert (own > 0).all() and (upto - own <= uniform[:7] + 1e-6).all() and (uniform[:7] < upto + 1e-6).all()
    assert drawn[7] == width


@pytest.mark.gpu
def test_logits_are_not_rounded_to_bf16():
    x, head = random(7, 256, dtype=torch.bfloat16), random(1001, 256, dtype=torch.bfloat16)
    torch.testing.assert_close(float32_matmul(x, head).double(), x.double() @ head.double().T, atol=1e-3, rtol=0)
    assert_same(float32_matmul, lambda x, head: x @ head.T, [x, head])


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        pytest.param(80, "bfloat16", marks=pytest.mark.slow),
        pytest.param(89, "bfloat16", marks=pytest.mark.slow),
        (90, "bfloat16"),
        pytest.param(75, "float32", marks=pytest.mark.slow),
        pytest.param(89, "float32", marks=pytest.mark.slow),
    ],
)
def test_kernels_compile_within_shared_memory_with_no_spills(capability, dtype, tmp_path):
    """In a process of its own, since the interpreter must be off when Triton is imported."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).parents[1] / "compile_kernels.py"
    done = subprocess.run(
        [sys.executable, script, str(capability), dtype], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "attend_splits" in done.stdout
