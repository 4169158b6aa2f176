"""`TreeBackend`: computes each distinct token once, on any device, in any model whose token mixing it can replace."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import count, cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from sapwood.core.records import Ints
from sapwood.engine.backends.generic.attention import AttentionKernel, AttentionSpec, attend
from sapwood.engine.backends.generic.blocks import plan_blocks
from sapwood.engine.backends.generic.recurrent.interception import use_tree_recurrences
from sapwood.engine.backends.generic.recurrent.scan import LayerScan, Recurrence, TreeScan
from sapwood.engine.backends.generic.tree_decoder import TreeDecoder
from sapwood.engine.backends.generic.whole_sequences import are_whole, whole_attention
from sapwood.engine.backends.interface import Backend, Decoder, Images
from sapwood.engine.model.probe import Probe
from sapwood.engine.tree.image_layout import grid_positions, tokens_ahead
from sapwood.engine.tree.layer_states import KeyStates, LayerStates
from sapwood.engine.tree.micro_batches import Schedule, schedule_tree
from sapwood.engine.tree.prefix_tree import Branch, Tree, build_tree
from sapwood.engine.tree.tensors import to_device

_NAME = "sapwood_tree"


@dataclass(frozen=True)
class _Window:
    """Passed in place of the attention mask, since some layers learn their sliding window only from the mask."""

    size: int | None

    def __getitem__(self, index: object) -> "_Window":
        """Some layers trim their mask to their keys."""
        return self


@dataclass(frozen=True)
class TreePass:
    """One forward pass. It reaches each layer's attention as the keyword `sapwood_pass`."""

    kernel: AttentionKernel
    scan: LayerScan
    states: KeyStates | None
    _visits: dict[nn.Module, Iterator[int]] = field(default_factory=lambda: defaultdict(count))
    """Some models, such as DiffLlama, attend twice in a layer. Each call has its own states."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        if self.states is not None:
            key, value = self.states.extend((layer, next(self._visits[layer])), key, value)
        return self.kernel(query, key, value, spec)

    def recur(self, layer: nn.Module, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        return self.scan((layer, next(self._visits[layer])), recurrence, inputs)

    def run(self, decoder: nn.Module, inputs: Mapping[str, Any], positions: Tensor) -> Tensor:
        """`inputs` are the nodes' ids or embeddings. `positions` are one row or one column, or for M-RoPE three."""
        mask = positions.new_ones(positions.shape[-2:])  # without one, decreasing positions mean packed sequences
        output = decoder(**inputs, position_ids=positions, attention_mask=mask, use_cache=False, sapwood_pass=self)
        for layer, visits in self._visits.items():  # a layer that backward recomputes finds the same states
            self._visits[layer] = cycle(range(next(visits)))
        return output.last_hidden_state.flatten(0, 1)


def use_tree_attention(module: Any) -> None:
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    module.set_attn_implementation(_NAME)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Window,
    *,
    sapwood_pass: TreePass,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query, key and value are [rows, heads, columns, dim]. Returns [rows, columns, heads, dim]."""
    if others.get("position_bias") is not None:
        raise NotImplementedError("its attention has a position bias")
    spec = AttentionSpec(query.shape[-1] ** -0.5 if scaling is None else scaling, attention_mask.size, softcap, s_aux)
    by_node = [x.transpose(1, 2).flatten(0, 1) for x in (query, key, value)]
    return sapwood_pass.attend(module, by_node[0], by_node[1], by_node[2], spec).unflatten(0, (len(query), -1)), None


def _mask(*, local_size: int | None = None, **others: Any) -> _Window:
    return _Window(local_size)


_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "mamba", "hybrid"}
_UNKNOWN_RECURRENCE = "its recurrent layers are not short convolutions, gated DeltaNet or Mamba 2"
BRANCH_TOKENS = 32
"""A recurrent layer saves states for each branch. Over all layers, those take about this many tokens' activations."""


class TreeBackend(Backend):
    name = "tree"

    @cached_property
    def _layer_types(self) -> set[str]:
        return set(getattr(self.model.module.config.get_text_config(), "layer_types", None) or ())

    @cached_property
    def _is_recurrent(self) -> bool:
        return bool(self._layer_types & _RECURRENT_LAYERS or getattr(self.model.module, "_is_stateful", False))

    def install(self, probe: Probe) -> str | None:
        module, decoder = self.model.module, self.model.decoder
        if others := self._layer_types - _ATTENTION_LAYERS - _RECURRENT_LAYERS:
            return f"it has {' and '.join(sorted(others))} layers"
        if not (self._is_recurrent or module.is_backend_compatible()):  # hybrid models leave that flag unset
            return "its attention can't be replaced"
        if self._is_recurrent and not use_tree_recurrences(decoder):
            return _UNKNOWN_RECURRENCE
        if hasattr(module.config, "vision_config") and decoder.config is not module.config:  # skip the vision encoder
            module = decoder
        original = module.config._attn_implementation
        use_tree_attention(module)
        try:
            if self._is_recurrent and not probe.hidden.is_meta and self._leaks_between_branches(probe):
                reason = _UNKNOWN_RECURRENCE
            elif self.matches(probe):
                return None
            else:
                reason = "a trial on a small tree gave other numbers than plain attention"
        except Exception as error:  # the model's own code may fail in any way with our attention
            reason = f"a trial on a small tree failed: {error}"
        module.set_attn_implementation(original)
        return reason

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _leaks_between_branches(self, probe: Probe) -> bool:
        """Whether a node depends on any but its ancestors. A gradient shows a leak that half precision would hide."""
        tree = self.pack(list(probe.ids))
        ids = self.model.inputs(tree.tokens[None], {})["input_ids"]
        embedded = self.model.decoder.get_input_embeddings()(ids).detach().requires_grad_()
        last = self._run(tree, {"inputs_embeds": embedded}, {}, None)[-1]
        (grad,) = torch.autograd.grad(last[: len(last) // 2].float().sum(), embedded)
        return bool(grad[0, np.setdiff1d(np.arange(len(tree.tokens)), tree.branches[-1].path)].any())

    def split(self, sequences: Sequence[Ints]) -> Schedule:
        return schedule_tree(sequences, self.model.token_budget, self.fits, bool(self.model.bidirectional))

    def fits(self, branches: Sequence[Branch]) -> bool:
        """Whether a micro-batch that is within the token budget may have these branches."""
        return not self._is_recurrent or len(branches) <= max(8, self.model.token_budget // BRANCH_TOKENS)

    def pack(self, sequences: Sequence[Ints]) -> Tree:
        return build_tree(sequences)

    def attention(self, branches: Sequence[Branch]) -> AttentionKernel:
        """Plans the branches as masked blocks. A back end whose kernel takes index ranges overrides this."""
        return partial(attend, blocks=plan_blocks(branches, self.model.device))

    def scan(self, branches: Sequence[Branch], states: LayerStates | None) -> LayerScan:
        """Plans the branches for recurrent layers. A back end with kernels for those overrides this."""
        return TreeScan(branches, states, self.model.device)

    def forward(self, tree: Tree, images: Images, states: LayerStates | None = None) -> Tensor:
        return self._run(tree, self.model.inputs(tree.tokens[None], images), images, states)

    def _run(self, tree: Tree, inputs: Mapping[str, Any], images: Images, states: LayerStates | None) -> Tensor:
        positions = to_device(_positions(tree, images if self.model.has_grids else {}), self.model.device)
        scan = self.scan(tree.branches, states)
        return TreePass(self._attention_with_images(tree), scan, states).run(self.model.decoder, inputs, positions)

    def _attention_with_images(self, tree: Tree) -> AttentionKernel:
        """Layers that are bidirectional within an image run as masked blocks, since a faster kernel is only causal."""
        causal, windows = self.attention(tree.branches), set(self.model.bidirectional.values())
        if not (windows and (ahead := tokens_ahead(tree.tokens)).any()):
            return causal
        blocks = cache(partial(plan_blocks, tree.branches, self.model.device, ahead))

        def masked(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
            return attend(query, key, value, spec, blocks())

        own = whole_attention(tree.branches, self.model.device, masked) if are_whole(tree.branches, ahead) else masked
        return lambda query, key, value, spec: (own if spec.window in windows else causal)(query, key, value, spec)

    def new_decoder(self) -> Decoder:
        return TreeDecoder(self)


def _positions(tree: Tree, images: Images) -> Ints:
    """[1, nodes], which are the nodes' depths, or after `images` M-RoPE's [3, 1, nodes]."""
    if not images:
        return np.concatenate([np.arange(branch.start, len(branch.path)) for branch in tree.branches])[None]
    pairs = zip(tree.branches, tree.sequences, strict=True)
    parts = [grid_positions(np.asarray(tokens[: len(own.path)]), images)[:, own.start :] for own, tokens in pairs]
    return np.concatenate(parts, 1)[:, None]
