"""Compares each CUDA kernel with the plain path, forward and backward, over several tiles of a model's own shapes.

Run as a program, it takes a `ModelShape` as JSON, and prints the first mismatch, or null, as JSON.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu, softplus

from sapwood.engine.backends.cuda.decode_attention import DecodeStates, DecodeStep, decode_attend, rows_per_split
from sapwood.engine.backends.cuda.decode_plan import plan_splits, shared_prefixes
from sapwood.engine.backends.cuda.flash_attention import flash_attend, supports_flash
from sapwood.engine.backends.cuda.flash_plan import plan_flash
from sapwood.engine.backends.cuda.layer_kernels import CudaLayerOps
from sapwood.engine.backends.cuda.logprob_kernels import TILE, float32_matmul, fused_pick
from sapwood.engine.backends.cuda.lora_linear import LoraLinear
from sapwood.engine.backends.cuda.model_shape import AttentionShape, ModelShape
from sapwood.engine.backends.cuda.recurrent.convolution import CudaConvolution
from sapwood.engine.backends.cuda.recurrent.gated_delta import L2_EPS, CudaDeltaRule
from sapwood.engine.backends.cuda.sampling_kernels import CudaVocabularyOps
from sapwood.engine.backends.generic.attention import AttentionSpec, attend
from sapwood.engine.backends.generic.blocks import plan_blocks
from sapwood.engine.model.probe import agree
from sapwood.engine.tree.layer_states import KVCache
from sapwood.engine.tree.prefix_tree import Branch, build_tree

HALF_PRECISION_TOLERANCE = 0.02
NO_DEVICE = 75
"""The program's exit code if it can't open the device."""

_Function = Callable[..., Tensor]
_Check = tuple[str, _Function, _Function, list[Tensor], bool]
"""A kernel's name, the kernel, the plain function, their inputs, and whether the kernel has a backward."""


def first_mismatch(shape: ModelShape) -> str | None:
    generator, dtype = torch.Generator().manual_seed(0), getattr(torch, shape.dtype)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(shape.device, dtype)

    def results(function: _Function, inputs: Sequence[Tensor], has_backward: bool) -> list[Tensor]:
        leaves = [x.detach().requires_grad_(has_backward) for x in inputs]
        output = function(*leaves)
        direction = torch.arange(output.numel(), device=output.device).sin().view_as(output).to(output.dtype)
        return [output, *(torch.autograd.grad(output, leaves, direction) if has_backward else ())]

    attention = (check for layer in shape.attention for check in _attention_checks(layer, random))
    with torch.enable_grad(), torch.cuda.device_of(random(1)):  # Triton launches on the current device
        checks = *attention, *_recurrent_checks(shape, random), *_layer_checks(shape, random), _sampling_check(random)
        for name, kernel, plain, inputs, has_backward in checks:
            expected = results(plain, [x.float() for x in inputs], has_backward)
            for number, (ours, theirs) in enumerate(zip(results(kernel, inputs, has_backward), expected, strict=True)):
                if not agree(ours, theirs.to(dtype), HALF_PRECISION_TOLERANCE):
                    return f"{name} differs from the plain path in {'backward' if number else 'forward'}"
    return None


def _attention_checks(layer: AttentionShape, random: _Function) -> Iterator[_Check]:
    """On a tree with a prompt of 300 tokens, replies from 1 to 200 long, and one unrelated sequence."""
    replies = [np.r_[np.zeros(300), np.full(length, length)] for length in (1, 2, 64, 129, 200)]
    tree = build_tree([*replies, np.ones(7, np.int64)])
    nodes, sinks = len(tree.tokens), random(layer.heads) + 3 if layer.has_sinks else None
    spec = AttentionSpec(layer.key_dim**-0.5, layer.window, layer.softcap, sinks)
    query = random(nodes, layer.heads, layer.key_dim)
    key, value = random(nodes, layer.kv_heads, layer.key_dim), random(nodes, layer.kv_heads, layer.value_dim)
    device = query.device
    if supports_flash(device, key.dtype, layer.key_dim, layer.value_dim, layer.softcap):
        plain = partial(attend, spec=spec, blocks=plan_blocks(tree.branches, device))
        for max_keys in 2000, 1200:  # with the second, the replies attend to their prompt together
            calls = plan_flash(tree.branches, layer.window, max_keys).calls(device)
            yield "FlashAttention", partial(flash_attend, spec=spec, calls=calls), plain, [query, key, value], True

    paths = [branch.path for branch in tree.branches]
    lengths, last = np.array([len(path) for path in paths]), np.array([path[-1] for path in paths])
    splits, counts = plan_splits(lengths, shared_prefixes(paths, rows_per_split(layer.heads // layer.kv_heads)))
    fields, rows = np.stack([last, lengths - 1, last, np.arange(len(paths)), counts]), len(paths) + 2
    step = DecodeStep.view(torch.from_numpy(DecodeStep.buffer(rows, fields, splits)).to(device), rows)
    table = torch.from_numpy(np.stack([np.resize(path, 512) for path in paths])).to(device, torch.int32)

    def decode(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache, new = KVCache(), step.slots[: len(paths)]
        cache.pools = {(0, "key"): key.index_fill(0, new, 0), (0, "value"): value.index_fill(0, new, 0)}
        pools = DecodeStates(cache, step.slots).extend(0, key[step.slots], value[step.slots])
        return decode_attend(query, *pools, spec, step, table)[: len(paths)]

    blocks = plan_blocks([Branch(path, len(path) - 1) for path in paths], device)
    yield "decoding attention", decode, partial(attend, spec=spec, blocks=blocks), [query[:rows], key, value], False


def plain_delta_rule(inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """A token at a time."""
    outputs = []
    for query, key, value, g, beta in zip(*(x.unbind(1) for x in inputs), strict=True):
        query, key = (x[..., None] * (x.square().sum(-1) + L2_EPS).rsqrt()[..., None, None] for x in (query, key))
        state = state * g.exp()[..., None, None]
        state = state + key * (beta[..., None] * (value - (state * key).sum(-2)))[..., None, :]
        outputs.append((state * query).sum(-2) / key.shape[-2] ** 0.5)
    return torch.stack(outputs, 1), state


def _recurrent_checks(shape: ModelShape, random: _Function) -> Iterator[_Check]:
    """On two segments of 70 tokens, which go on from earlier states."""

    def flat(*tensors: Tensor) -> Tensor:
        return torch.cat([x.flatten().float() for x in tensors])

    def chunked(state: Tensor, *inputs: Tensor) -> Tensor:
        output, last = CudaDeltaRule()(inputs, state.float(), None)
        return flat(16 * output, last)  # so that both count

    def stepped(state: Tensor, *inputs: Tensor) -> Tensor:
        pool, rows = torch.cat([state[:1], state]).float(), torch.arange(1, 3, device=state.device)
        return flat(16 * CudaDeltaRule().step([x[:, 0] for x in inputs], pool, rows), pool[1:])

    def plain(state: Tensor, *inputs: Tensor) -> Tensor:
        output, last = plain_delta_rule(inputs, state)
        return flat(16 * output, last)

    for heads, key_dim, value_dim in shape.delta_rules:
        state, (query, key) = random(2, heads, key_dim, value_dim), random(2, 2, 70, heads, key_dim) + 0.5
        g, beta = random(2, 70, heads).float(), random(2, 70, heads)
        inputs = [query, key, random(2, 70, heads, value_dim), -softplus(g - 4), beta.sigmoid()]
        yield "the delta rule", chunked, plain, [state, *inputs], True
        yield "the delta rule's decoding step", stepped, plain, [state, *(x[:, :1] for x in inputs)], False

    def convolved(layer: CudaConvolution, x: Tensor) -> Tensor:
        y = (x.unfold(1, layer.reach + 1, 1) * layer.weight).sum(-1) + (0 if layer.bias is None else layer.bias)
        return silu(y) if layer.activation else y

    for channels, taps, has_bias, activation in shape.convolutions:
        layer = CudaConvolution(None, random(channels, taps), random(channels) if has_bias else None, activation)
        yield "the short convolution", layer.convolve, partial(convolved, layer), [random(2, 70, channels)], True


def _sampling_check(random: _Function) -> _Check:
    """Each row draws its likeliest token, from the middle of that token's share."""
    logprobs = (3 * random(5, 20_000).float()).log_softmax(1)
    best = logprobs.argmax(1, keepdim=True)
    uniform = (logprobs.exp().cumsum(1) - logprobs.exp() / 2).gather(1, best)

    def is_drawn(x: Tensor) -> Tensor:
        return (CudaVocabularyOps().inverse_cdf(x, uniform) == best).float()

    return "the sampling kernel", is_drawn, lambda _: torch.ones_like(uniform), [logprobs], False


def _layer_checks(shape: ModelShape, random: _Function) -> Iterator[_Check]:
    ops, layer, nodes = CudaLayerOps(), shape.attention[0], 37
    norm, head_norm = (
        SimpleNamespace(weight=random(size), variance_epsilon=1e-6) for size in (shape.hidden_size, layer.key_dim)
    )
    cos, sin = random(nodes, 1, layer.key_dim), random(nodes, 1, layer.key_dim)

    def normed(norm: SimpleNamespace, x: Tensor) -> Tensor:
        return rms_norm(x, x.shape[-1:], norm.weight.float(), norm.variance_epsilon)

    def rotated(x: Tensor) -> Tensor:
        return x * cos + x.roll(layer.key_dim // 2, -1) * sin

    hidden, heads = random(nodes, shape.hidden_size), random(nodes, layer.heads, layer.key_dim)
    yield "RMSNorm", partial(ops.norm, norm), partial(normed, norm), [hidden], True
    yield "RoPE", lambda x: ops.rotate(None, x, cos, sin), rotated, [heads], True
    fused = partial(ops.rotate, head_norm, cos=cos, sin=sin)
    yield "RMSNorm with RoPE", fused, lambda x: rotated(normed(head_norm, x)), [heads], True
    yield "SwiGLU", ops.gate, lambda gate, up: silu(gate) * up, [random(nodes, 304), random(nodes, 304)], True

    weight = random(304, shape.hidden_size)

    def adapted(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return linear(x, weight.float()) + 0.25 * linear(linear(x, down), up)

    def fused_lora(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return LoraLinear.apply(x, weight, None, down, up, 0.25)

    yield "the LoRA layer", fused_lora, adapted, [hidden, random(16, shape.hidden_size), random(304, 16)], True

    width = 2 * TILE + 16
    rows = torch.arange(nodes + 3, device=hidden.device) % nodes
    columns = rows * 997 % width

    def picked(x: Tensor, head: Tensor) -> Tensor:
        logprobs = linear(x, head).log_softmax(1)
        return torch.stack([logprobs[rows, columns], -(logprobs.exp() * logprobs).sum(1)[rows]], 1)

    def kernel(x: Tensor, head: Tensor) -> Tensor:
        return fused_pick(float32_matmul(x, head), rows, columns, True)

    yield "the log-prob kernel", kernel, picked, [random(nodes, 16), random(width, 16)], True


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    try:
        torch.ones(1, device=given["device"])
    except (RuntimeError, AssertionError):  # torch raises the second if it was built without that kind of device
        sys.exit(NO_DEVICE)
    layers = [AttentionShape(**layer) for layer in given["attention"]]
    print(json.dumps(first_mismatch(ModelShape(**given | {"attention": layers}))))
