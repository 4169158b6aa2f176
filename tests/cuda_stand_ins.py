"""What lets the CUDA back end run on a CPU: stand-ins for FlashAttention, graph capture and the device's memory."""

from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import torch

from sapwood.engine.backends import selection
from sapwood.engine.backends.cuda import cuda_backend, decode_plan, decoder_checks, flash_attention, graphs, memory
from sapwood.engine.backends.generic.attention import AttentionSpec
from sapwood.engine.tree.prefix_tree import Branch


def plain_attention(query, key, value, spec, branches):
    outputs, group = [], query.shape[1] // key.shape[1]
    for branch in branches:
        depths, first = torch.arange(len(branch.path), device=query.device), sum(map(len, outputs))
        distances = depths[branch.start :, None] - depths
        keys, values = (x[torch.as_tensor(branch.path)].repeat_interleave(group, 1) for x in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[first : first + len(distances)], keys) * spec.scale
        scores = (scores / spec.softcap).tanh() * spec.softcap if spec.softcap else scores
        hidden = (distances < 0) | (distances >= (spec.window or len(depths)))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
    return torch.cat(outputs)


def _varlen(query, key, value, queries, keys, max_queries, max_keys, scale, window_size_left=-1, window_size_right=0):
    assert queries.dtype == keys.dtype == torch.int32 and (queries[-1], keys[-1]) == (len(query), len(key))
    assert queries.diff().max() <= max_queries and keys.diff().max() <= max_keys and window_size_right == 0
    pairs = zip(pairwise(keys.tolist()), queries.diff().tolist(), strict=True)
    branches = [Branch(np.arange(start, stop), stop - start - count) for (start, stop), count in pairs]
    return plain_attention(query, key, value, AttentionSpec(scale, window_size_left + 1 or None, None), branches)


def use_flash_stand_in(monkeypatch):
    def forward(*given, **options):
        return _varlen(*given[:7], **options), torch.empty(0), None, None

    def backward(grad, *given, **options):
        leaves = [x.detach().requires_grad_() for x in given[:3]]
        with torch.enable_grad():
            return torch.autograd.grad(_varlen(*leaves, *given[5:9], **options), leaves, grad)

    monkeypatch.setattr(flash_attention, "_flash_forward", forward)
    monkeypatch.setattr(flash_attention, "_flash_backward", backward)
    monkeypatch.setattr(cuda_backend, "supports_flash", lambda key, value, spec: spec.softcap is None)


def use_cuda_backend(monkeypatch):
    """Models on the CPU then take the CUDA back end. Like a graph, a captured step keeps the weights that it had."""

    def new_backend(model):
        def capture(step):
            weights = model.weights
            return lambda: model.using(weights)(step)()

        monkeypatch.setattr(graphs, "Capture", lambda device: capture)
        return cuda_backend.CudaBackend(model, None)

    use_flash_stand_in(monkeypatch)
    monkeypatch.setattr(selection, "CpuBackend", new_backend)
    monkeypatch.setattr(cuda_backend, "kernel_failure", lambda shape: None)
    monkeypatch.setattr(decoder_checks, "forbidding_syncs", nullcontext)
    monkeypatch.setattr(decode_plan, "TARGET_SPLITS", 4)  # each program takes the interpreter milliseconds
    monkeypatch.setattr(memory, "free_bytes", lambda device: 10**9)
