"""What lets the CUDA back end run on a CPU: stand-ins for some kernels, graph capture and the device's memory."""

from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import torch

from sapwood.engine.backends.cuda import cuda_backend, decode_plan, decoder_checks, flash_attention, graphs
from sapwood.engine.backends.cuda.kernel_checks import plain_delta_rule
from sapwood.engine.backends.cuda.recurrent import gated_delta
from sapwood.engine.backends.generic.attention import AttentionSpec
from sapwood.engine.model import device
from sapwood.engine.tree.prefix_tree import Branch


def _attention_and_log_sums(query, key, value, spec, branches, counts=None):
    """With `counts`, each branch has that many queries, which see all its keys."""
    outputs, log_sums, group = [], [], query.shape[1] // key.shape[1]
    for number, branch in enumerate(branches):
        depths, first = torch.arange(len(branch.path), device=query.device), sum(map(len, outputs))
        distances = (depths[branch.start :] if counts is None else depths[-1].expand(counts[number]))[:, None] - depths
        keys, values = (x[torch.as_tensor(branch.path)].repeat_interleave(group, 1) for x in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[first : first + len(distances)], keys) * spec.scale
        scores = (scores / spec.softcap).tanh() * spec.softcap if spec.softcap else scores
        hidden = (distances < 0) | (distances >= (spec.window or len(depths)))
        scores = scores.masked_fill(hidden, -torch.inf)
        log_sum = (
            scores.logsumexp(-1)
            if spec.sinks is None
            else scores.logsumexp(-1).logaddexp(spec.sinks.to(scores)[:, None])
        )
        outputs.append(torch.einsum("hqk,khd->qhd", (scores - log_sum[..., None]).exp(), values))
        log_sums.append(log_sum)
    return torch.cat(outputs), torch.cat(log_sums, 1)


def plain_attention(query, key, value, spec, branches):
    return _attention_and_log_sums(query, key, value, spec, branches)[0]


def _varlen(query, key, value, queries, keys, max_queries, max_keys, dropout, is_causal, scale, **window):
    assert queries.dtype == keys.dtype == torch.int32 and (queries[-1], keys[-1]) == (len(query), len(key))
    assert queries.diff().max() <= max_queries and keys.diff().max() <= max_keys and keys.diff().min() > 0
    assert not dropout and not window.get("window_size_right") and (is_causal or not window)
    pairs = zip(pairwise(keys.tolist()), counts := queries.diff().tolist(), strict=True)
    branches = [Branch(np.arange(start, stop), stop - start - count) for (start, stop), count in pairs]
    spec = AttentionSpec(scale, window.get("window_size_left", -1) + 1 or None, None)
    return _attention_and_log_sums(query, key, value, spec, branches, None if is_causal else counts)


def use_flash_stand_in(monkeypatch):
    def forward(*given, **options):
        output, log_sum = _varlen(*(x.float() for x in given[:3]), *given[3:9], **options)
        return output.to(given[0].dtype), log_sum, None, None

    def backward(grad, query, key, value, output, log_sum, *given, **options):
        """Like the kernel, it takes the softmax's denominator and its mean slope from the results that it is given."""
        leaves = [x.detach().requires_grad_() for x in (query, key, value)]
        with torch.enable_grad():
            own_output, own_log_sum = _varlen(*leaves, *given[:6], **options)
            share = (own_log_sum - log_sum).exp().T[..., None]
            return torch.autograd.grad((own_output - output) * share, leaves, grad)

    monkeypatch.setattr(flash_attention, "_flash_forward", forward)
    monkeypatch.setattr(flash_attention, "_flash_backward", backward)


def use_delta_stand_in(monkeypatch):
    """The interpreter takes a second for each call of the delta rule's kernels."""

    def rule(_, inputs, state, lengths):
        inputs = gated_delta._laid_out(inputs)
        key, value = inputs[1:3]
        first = key.new_zeros(len(key), *key.shape[2:], value.shape[3], dtype=torch.float32) if state is None else state
        output, last = plain_delta_rule([x.float() for x in inputs], first)
        return output.to(value.dtype), last

    def step(_, inputs, pool, rows):
        output, last = rule(None, [x[:, None] for x in inputs], pool.index_select(0, rows), None)
        pool.index_copy_(0, rows, last)
        return output[:, 0]

    monkeypatch.setattr(gated_delta.CudaDeltaRule, "__call__", rule)
    monkeypatch.setattr(gated_delta.CudaDeltaRule, "step", step)


def use_cuda_backend(monkeypatch):
    """Models on the CPU then take the CUDA back end. Like a graph, a captured step keeps the weights that it had."""
    init = graphs.GraphCache.__init__

    def with_stand_in(cache, model):
        def capture(step):
            weights = model.weights
            return lambda: model.using(weights)(step)()

        monkeypatch.setattr(graphs, "Capture", lambda: capture)
        init(cache, model)

    use_flash_stand_in(monkeypatch)
    use_delta_stand_in(monkeypatch)
    monkeypatch.setattr(cuda_backend, "supports_flash", lambda *given: given[-1] is None)
    monkeypatch.setattr(device, "CUDA_TYPES", {"cpu"})
    monkeypatch.setattr(device, "free_bytes", lambda device: 10**9)
    monkeypatch.setattr(graphs.GraphCache, "__init__", with_stand_in)
    monkeypatch.setattr(cuda_backend, "describe_setup", lambda device: "no card")
    monkeypatch.setattr(cuda_backend, "kernel_failure", lambda shape: None)
    monkeypatch.setattr(decoder_checks, "forbidding_syncs", nullcontext)
    monkeypatch.setattr(decode_plan, "TARGET_SPLITS", 4)  # each program takes the interpreter milliseconds
