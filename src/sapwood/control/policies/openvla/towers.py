"""OpenVLA's image encoder: DINOv2 and SigLIP side by side, and a projector. Parameters have the checkpoint's names."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

EPS = 1e-6


@dataclass(frozen=True)
class TowerShape:
    """A vision transformer, in timm's terms. DINOv2 has registers, a class token and layer scales. SigLIP has none."""

    embed_dim: int
    depth: int
    mlp_ratio: float
    reg_tokens: int
    num_heads: int = 16
    patch_size: int = 14


TOWERS = {
    "vit_large_patch14_reg4_dinov2.lvd142m": TowerShape(1024, 24, 4.0, 4),
    "vit_so400m_patch14_siglip_224": TowerShape(1152, 27, 3.7362, 0),
}


def _linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})


class _LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale_factor = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale_factor


class _Block(nn.Module):
    def __init__(self, shape: TowerShape) -> None:
        super().__init__()
        width, inner, self._heads = shape.embed_dim, int(shape.embed_dim * shape.mlp_ratio), shape.num_heads
        self.norm1, self.norm2 = nn.LayerNorm(width, EPS), nn.LayerNorm(width, EPS)
        self.attn = _linears(qkv=(width, 3 * width), proj=(width, width))
        self.mlp = _linears(fc1=(width, inner), fc2=(inner, width))
        self.ls1, self.ls2 = (_LayerScale(width) if shape.reg_tokens else nn.Identity() for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = x + self.ls1(self.attn["proj"](attended))
        return x + self.ls2(self.mlp["fc2"](gelu(self.mlp["fc1"](self.norm2(x)))))


def _attention_pool(width: int, inner: int) -> nn.Module:
    pool = _linears(q=(width, width), kv=(width, 2 * width), proj=(width, width))
    pool.update({"norm": nn.LayerNorm(width, EPS), "mlp": _linears(fc1=(width, inner), fc2=(inner, width))})
    pool.latent = nn.Parameter(torch.empty(1, 1, width))
    return pool


class _Tower(nn.Module):
    """The last block, the last norm and SigLIP's pool are in every checkpoint, and never run."""

    def __init__(self, shape: TowerShape, size: int) -> None:
        super().__init__()
        width, patch, self._has_registers = shape.embed_dim, shape.patch_size, bool(shape.reg_tokens)
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, patch, patch)})
        self.pos_embed = nn.Parameter(torch.empty(1, (size // patch) ** 2, width))
        self.blocks = nn.ModuleList(_Block(shape) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(width, EPS)
        if self._has_registers:
            self.cls_token = nn.Parameter(torch.empty(1, 1, width))
            self.reg_token = nn.Parameter(torch.empty(1, shape.reg_tokens, width))
        else:
            self.attn_pool = _attention_pool(width, int(width * shape.mlp_ratio))

    def forward(self, pixels: Tensor) -> Tensor:
        """pixels [rows, 3, size, size] to the second-to-last block's patches [rows, patches, width]."""
        x = self.patch_embed["proj"](pixels).flatten(2).mT + self.pos_embed
        if self._has_registers:
            x = torch.cat([self.cls_token.expand(len(x), -1, -1), self.reg_token.expand(len(x), -1, -1), x], 1)
        for block in list(self.blocks)[:-1]:
            x = block(x)
        return x[:, -self.pos_embed.shape[1] :]


class ImageEncoder(nn.Module):
    def __init__(self, first: TowerShape, second: TowerShape, size: int, hidden_size: int) -> None:
        super().__init__()
        self.patches, width = (size // first.patch_size) ** 2, first.embed_dim + second.embed_dim
        towers = {"featurizer": _Tower(first, size), "fused_featurizer": _Tower(second, size)}
        self.vision_backbone = nn.ModuleDict(towers)
        self.projector = _linears(fc1=(width, 4 * width), fc2=(4 * width, hidden_size), fc3=(hidden_size, hidden_size))

    def forward(self, pixels: Tensor) -> Tensor:
        """pixels [towers, rows, 3, size, size] to the language model's inputs [rows, patches, hidden]."""
        pairs = zip(self.vision_backbone.values(), pixels.to(next(self.parameters()).dtype), strict=True)
        x = torch.cat([tower(own) for tower, own in pairs], 2)
        return self.projector["fc3"](gelu(self.projector["fc2"](gelu(self.projector["fc1"](x)))))
