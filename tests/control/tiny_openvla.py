"""Writes a folder in OpenVLA's published layout, with random weights, at a tiny size or at the published 7B.

python tests/control/tiny_openvla.py FOLDER [tiny|libero|published] [DEVICE]
"""

import json
import math
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from sapwood.config.choice import PolicyChoice
from sapwood.control.envs.spaces import Spaces, encode_instruction
from sapwood.control.policies.pretrained_policy import load_policy_on

DINO, SIGLIP = "vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"
_TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWERS = [{"embed_dim": 16, "depth": 3, "num_heads": 2}, {"embed_dim": 24, "depth": 3, "num_heads": 2}]
SIZES = {
    "tiny": (28, _TEXT | {"num_key_value_heads": 2}, _TOWERS),
    "libero": (224, _TEXT | {"num_key_value_heads": 2}, _TOWERS),  # as small, with the real 256 patches
    "published": (224, {}, None),
}
SUITES = [f"libero_{suite}_no_noops" for suite in ("spatial", "object", "goal", "10")]
STATISTICS = {
    "q01": [-0.75, -0.66, -0.94, -0.11, -0.21, -0.18, 0.0],
    "q99": [0.94, 0.88, 0.93, 0.1, 0.18, 0.15, 1.0],
    "mask": [True] * 6 + [False],
}
WORDS = """In Out What action should the robot take to pick up place put open close turn on in it and of next between
from top front black bowl plate ramekin table center cookie box drawer wooden cabinet stove basket"""

FRAMES = np.random.default_rng(0).integers(256, size=(3, 40, 48, 3), dtype=np.uint8)[[0, 1, 2, 0]]
INSTRUCTIONS = ["Pick up the black bowl", "Öffne die Tür", "close it", "put it on the plate"]
OBSERVATIONS = {
    "images.image": torch.from_numpy(FRAMES),
    "images.wrist_image": torch.from_numpy(255 - FRAMES),
    "state": torch.zeros(len(FRAMES), 8),
    "instruction": torch.from_numpy(np.stack([encode_instruction(text) for text in INSTRUCTIONS])),
}
SPACES = Spaces({name: tuple(x.shape[1:]) for name, x in OBSERVATIONS.items()}, (-1.0,) * 7, (1.0,) * 7)


def tower_shapes(width, depth, inner, patches, is_dino):
    def pair(name, *shape):
        return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}

    shapes = {"pos_embed": (1, patches, width)} | pair("patch_embed.proj", width, 3, 14, 14) | pair("norm", width)
    for block in (f"blocks.{number}" for number in range(depth)):
        shapes |= pair(f"{block}.norm1", width) | pair(f"{block}.norm2", width)
        shapes |= pair(f"{block}.attn.qkv", 3 * width, width) | pair(f"{block}.attn.proj", width, width)
        shapes |= pair(f"{block}.mlp.fc1", inner, width) | pair(f"{block}.mlp.fc2", width, inner)
        shapes |= {f"{block}.ls{n}.scale_factor": (width,) for n in (1, 2) if is_dino}
    if is_dino:
        return shapes | {"cls_token": (1, 1, width), "reg_token": (1, 4, width)}
    for name, rows in {"q": width, "kv": 2 * width, "proj": width, "mlp.fc1": inner}.items():
        shapes |= pair(f"attn_pool.{name}", rows, width)
    shapes |= pair("attn_pool.mlp.fc2", width, inner) | pair("attn_pool.norm", width)
    return shapes | {"attn_pool.latent": (1, 1, width)}


def shapes_of(size):
    pixels, text, towers = SIZES[size]
    towers = towers or [{"embed_dim": 1024, "depth": 24}, {"embed_dim": 1152, "depth": 27}]
    hidden, inner, shapes = text.get("hidden_size", 4096), text.get("intermediate_size", 11008), {}
    for name, tower, ratio in zip(("featurizer", "fused_featurizer"), towers, (4, 3.7362), strict=True):
        width = tower["embed_dim"]
        own = tower_shapes(width, tower["depth"], int(width * ratio), (pixels // 14) ** 2, name == "featurizer")
        shapes |= {f"vision_backbone.{name}.{key}": shape for key, shape in own.items()}
    both = sum(tower["embed_dim"] for tower in towers)
    for name, shape in {"fc1": (4 * both, both), "fc2": (hidden, 4 * both), "fc3": (hidden, hidden)}.items():
        shapes |= {f"projector.{name}.weight": shape, f"projector.{name}.bias": shape[:1]}
    layer = {f"self_attn.{x}_proj": (hidden, hidden) for x in "qkvo"} | {"mlp.down_proj": (hidden, inner)}
    layer |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    llama = {
        f"model.layers.{n}.{x}": shape for n in range(text.get("num_hidden_layers", 32)) for x, shape in layer.items()
    }
    llama |= {"model.embed_tokens": (32064, hidden), "model.norm": (hidden,), "lm_head": (32064, hidden)}
    return shapes | {f"language_model.{name}.weight": shape for name, shape in llama.items()}


def random_tensor(name, shape, seed, device, is_deep):
    """Only action tokens have logits that aren't 0, so that upstream's unconstrained argmax picks one of them."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()) + seed)
    x = torch.rand(shape, generator=generator, device=device).sub_(0.5).mul_(math.sqrt(12))
    if "norm" in name or "scale_factor" in name:
        return x / 4 + (not name.endswith(".bias"))
    if name.endswith(".bias"):
        return x / 4
    if not name.endswith(".weight") or "embed_tokens" in name:
        return x
    if "lm_head" in name:
        x[:31744] = x[32000:] = 0
    # Unit gains through 32 random layers would amplify bf16's rounding far more than trained ones do.
    gain = 0.25 if is_deep and name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    return x.mul_(gain / math.sqrt(math.prod(shape[1:])))


def tokenizer_files():
    """Llama 2's special tokens, byte fallback, handling of spaces and token 29871, with a few words of our own."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*map(chr, range(33, 127)), "Out", *(f"▁{word}" for word in WORDS.split())]
    pieces += [chr(0x20000 + number) for number in range(len(pieces), 32000)]
    pieces[29871] = "▁"
    vocab = [[piece, -99.0 if id < 259 else -1.0] for id, piece in enumerate(pieces)]  # no text spells those first ones
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    special = {0: "<unk>", 1: "<s>", 2: "</s>", 32000: "<PAD>"}
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": text} | flags for id, text in special.items()],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]},
        "decoder": {"type": "ByteFallback"},
        "model": {"type": "Unigram", "unk_id": 0, "byte_fallback": True, "vocab": vocab},
    }
    names = dict(zip(("unk_token", "bos_token", "eos_token", "pad_token"), special.values(), strict=True))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False} | names
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}


def settings_files(size, action):
    pixels, text, towers = SIZES[size]
    config = {
        "model_type": "openvla",
        "architectures": ["OpenVLAForActionPrediction"],
        "vision_backbone_id": "dinosiglip-vit-so-224px",
        "llm_backbone_id": "llama2-7b-pure",
        "image_resize_strategy": "resize-naive",
        "timm_model_ids": [DINO, SIGLIP],
        "image_sizes": [pixels, pixels],
        "n_action_bins": 256,
        "pad_to_multiple_of": 64,
        "pad_token_id": 32000,
        "text_config": {"model_type": "llama", "pad_token_id": 32000, "vocab_size": 32064, "torch_dtype": "bfloat16"}
        | text,
        "norm_stats": {"bridge_orig": {"action": {"q01": [-0.03] * 7, "q99": [0.04] * 7}}},
    }
    means, stds = [[0.485, 0.456, 0.406], [0.5] * 3], [[0.229, 0.224, 0.225], [0.5] * 3]
    rounded = torch.tensor([means, stds]).bfloat16().transpose(0, 1).tolist()  # as upstream's converter leaves them
    processor = {
        "image_processor_type": "PrismaticImageProcessor",
        "image_resize_strategy": "resize-naive",
        "use_fused_vision_backbone": True,
        "input_sizes": [[3, pixels, pixels]] * 2,
        "interpolations": ["bicubic"] * 2,
        "means": means,
        "stds": stds,
        "tvf_normalize_params": [{"mean": mean, "std": std, "inplace": False} for mean, std in rounded],
    }
    return {
        "config.json": config | ({"timm_model_args": towers} if towers else {}),
        "preprocessor_config.json": processor,
        "dataset_statistics.json": {suite: {"action": action} for suite in SUITES},
    }


def write_openvla(folder, size="tiny", seed=0, device="cpu", dtype=None, action=STATISTICS):
    """The weights are made on `device`, a shard at a time. They are fp32, or bf16 at the published size."""
    folder, shapes, is_published = Path(folder), shapes_of(size), size == "published"
    dtype, count, places = dtype or (torch.bfloat16 if is_published else torch.float32), 8 if is_published else 2, {}
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        file, names = f"model-{number + 1:05}-of-{count:05}.safetensors", list(shapes)[number::count]
        tensors = {x: random_tensor(x, shapes[x], seed, device, is_published).to(dtype).cpu() for x in names}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        places |= dict.fromkeys(names, file)
    index = {"model.safetensors.index.json": {"metadata": {}, "weight_map": places}}
    for file, fields in (index | settings_files(size, action) | tokenizer_files()).items():
        (folder / file).write_text(json.dumps(fields))
    return folder


def openvla_policy(folder, spaces=SPACES, device="cpu", **options):
    given = {"name": "openvla", "model": str(folder), "unnorm_key": "libero_spatial", "lora_rank": 2} | options
    return load_policy_on(torch.device(device), PolicyChoice.parse(given), spaces)


@torch.no_grad()
def perturbed(policy):
    """As if it had been trained."""
    generator = torch.Generator().manual_seed(0)
    for parameter in policy.parameters():
        parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return policy


if __name__ == "__main__":
    write_openvla(sys.argv[1], *sys.argv[2:3], device=sys.argv[3] if sys.argv[3:] else "cpu")
