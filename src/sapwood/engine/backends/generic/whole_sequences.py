"""Attention for a pass whose sequences share nothing and are bidirectional throughout, as one padded batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sapwood.core.records import Ints
from sapwood.engine.backends.generic.attention import AttentionKernel, AttentionSpec
from sapwood.engine.model.device import SDPA_KERNELS
from sapwood.engine.tree.prefix_tree import Branch
from sapwood.engine.tree.tensors import to_device


def are_whole(branches: Sequence[Branch], ahead: Ints) -> bool:
    """Whether each branch starts at the root, with a first node that sees its last."""
    lengths = np.array([len(branch.path) for branch in branches])
    return lengths.sum() == len(ahead) and bool((ahead[lengths.cumsum() - lengths] == lengths - 1).all())


def whole_attention(branches: Sequence[Branch], device: torch.device, otherwise: AttentionKernel) -> AttentionKernel:
    """One kernel call for each layer. Masked blocks would make one for each sequence."""
    lengths = np.array([len(branch.path) for branch in branches])[:, None]
    is_real = np.arange(lengths.max()) < lengths
    padded = to_device((is_real.cumsum() - 1), device)  # padding repeats its row's last node
    real, mask = to_device(np.flatnonzero(is_real), device), to_device(is_real[:, None, None], device)
    visible = None if is_real.all() else mask

    def attend(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if spec.window or spec.softcap or spec.sinks is not None or query.shape != key.shape:
            return otherwise(query, key, value, spec)
        q, k, v = (x.index_select(0, padded).unflatten(0, is_real.shape).transpose(1, 2) for x in (query, key, value))
        with sdpa_kernel(SDPA_KERNELS):
            output = scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=spec.scale)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, real)

    return attend
