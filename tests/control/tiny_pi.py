"""Writes a π0 or π0.5 folder in LeRobot's layout, with random weights. It imports nothing of Sapwood's.

python tests/control/tiny_pi.py FOLDER pi05 published cuda
"""

import json
import math
import string
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, models, processors

WORDS = "Task State Action pick up the black bowl and place it on plate in put open top drawer of to next between"
LIBERO_CAMERAS = ("observation.images.image", "observation.images.image2")


@dataclass(frozen=True)
class Size:
    """The vision tower always has 16 heads, so its width is a multiple of 16."""

    width: int
    mlp: int
    expert_width: int
    expert_mlp: int
    depth: int
    heads: int
    head_size: int
    vision_width: int
    vision_mlp: int
    vision_depth: int
    image: int
    patch: int
    vocabulary: int = 256


TINY = Size(32, 48, 16, 24, 3, 8, 4, 32, 40, 1, 28, 14)
SMALL = Size(64, 128, 64, 256, 2, 2, 32, 64, 128, 1, 64, 16)
PUBLISHED = Size(2048, 16384, 1024, 4096, 18, 8, 256, 1152, 4304, 27, 224, 14, 257152)


def shapes_of(kind, size, max_state_dim=32, max_action_dim=32):
    """Every tensor that LeRobot saves."""
    shapes = {}

    def linear(name, outputs, inputs=None, bias=True):
        shapes[f"model.{name}.weight"] = (outputs, inputs) if inputs else (outputs,)
        if bias:
            shapes[f"model.{name}.bias"] = (outputs,)

    def gemma(name, width, mlp, is_adaptive):
        norms = [f"{name}.norm"]
        for layer in (f"{name}.layers.{number}" for number in range(size.depth)):
            norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
            for part, outputs in {"q": size.heads * size.head_size, "k": size.head_size, "v": size.head_size}.items():
                linear(f"{layer}.self_attn.{part}_proj", outputs, width, bias=False)
            linear(f"{layer}.self_attn.o_proj", width, size.heads * size.head_size, bias=False)
            for part, shape in {"gate": (mlp, width), "up": (mlp, width), "down": (width, mlp)}.items():
                linear(f"{layer}.mlp.{part}_proj", *shape, bias=False)
        for norm in norms:
            linear(f"{norm}.dense", 3 * width, width) if is_adaptive else linear(norm, width, bias=False)

    vlm, expert = "paligemma_with_expert.paligemma", "paligemma_with_expert.gemma_expert"
    tower, width = f"{vlm}.model.vision_tower", size.vision_width
    linear(f"{tower}.embeddings.patch_embedding", width)
    shapes[f"model.{tower}.embeddings.patch_embedding.weight"] = (width, 3, size.patch, size.patch)
    linear(f"{tower}.embeddings.position_embedding", (size.image // size.patch) ** 2, width, bias=False)
    for layer in (f"{tower}.encoder.layers.{number}" for number in range(size.vision_depth)):
        for part in ("q", "k", "v", "out"):
            linear(f"{layer}.self_attn.{part}_proj", width, width)
        linear(f"{layer}.layer_norm1", width)
        linear(f"{layer}.layer_norm2", width)
        linear(f"{layer}.mlp.fc1", size.vision_mlp, width)
        linear(f"{layer}.mlp.fc2", width, size.vision_mlp)
    linear(f"{tower}.post_layernorm", width)
    linear(f"{vlm}.model.multi_modal_projector.linear", size.width, width)
    linear(f"{vlm}.model.language_model.embed_tokens", size.vocabulary, size.width, bias=False)
    gemma(f"{vlm}.model.language_model", size.width, size.mlp, is_adaptive=False)
    linear(f"{vlm}.lm_head", size.vocabulary, size.width, bias=False)
    width = size.expert_width
    gemma(f"{expert}.model", width, size.expert_mlp, is_adaptive=kind == "pi05")
    linear(f"{expert}.lm_head", size.vocabulary, width, bias=False)
    linear("action_in_proj", width, max_action_dim)
    linear("action_out_proj", max_action_dim, width)
    if kind == "pi0":
        linear("state_proj", width, max_state_dim)
        linear("action_time_mlp_in", width, 2 * width)
        linear("action_time_mlp_out", width, width)
    else:
        linear("time_mlp_in", width, width)
        linear("time_mlp_out", width, width)
    return shapes


def random_weights(shapes, seed=0, dtype=torch.float32, device="cpu"):
    """Scaled so that every input moves the actions, and so that a small model can be trained from them."""
    generator, weights = torch.Generator(device).manual_seed(seed), {}
    for name, shape in sorted(shapes.items()):
        scale = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.05
        is_gain = "vision_tower" in name and "norm" in name and name.endswith("weight")
        weights[name] = (torch.randn(shape, generator=generator, device=device) * scale + is_gain).to(dtype).cpu()
    return weights


def write_tokenizer(folder):
    """Like PaliGemma's, it starts with <bos> and has a token for each digit and for some common words."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>"]
    pieces = [*special, *string.printable, *(space + word for word in WORDS.split() for space in ("", " "))]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in special])
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {f"{token[1:-1]}_token": token for token in special}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | {"tokenizer_class": "PreTrainedTokenizerFast"}))


def statistics_of(samples):
    """Every statistic that LeRobot keeps, of `samples` [count, numbers]."""
    samples = torch.as_tensor(samples).float()
    quantiles = {f"q{percent:02}": samples.quantile(percent / 100, dim=0) for percent in (1, 10, 90, 99)}
    return quantiles | {"mean": samples.mean(0), "std": samples.std(0), "min": samples.amin(0), "max": samples.amax(0)}


def made_up_statistics(state_size, action_size):
    generator = torch.Generator().manual_seed(1)
    state, action = (torch.rand(50, size, generator=generator) for size in (state_size, action_size))
    return {"observation.state": statistics_of(3 * state - 1), "action": statistics_of(1.5 * action - 0.5)}


def write_pi(
    folder,
    kind="pi05",
    size=TINY,
    *,
    cameras=LIBERO_CAMERAS,
    state_size=8,
    action_size=7,
    statistics=None,
    normalization=None,
    rename_map=None,
    seed=0,
    dtype=torch.float32,
    device="cpu",
    **config,
):
    """By default it fits LIBERO. `config` holds other keys of config.json, such as chunk_size or max_action_dim.

    `statistics` is {"observation.state": {"mean": ..., ...}, "action": {...}}: see `statistics_of`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    mode = normalization or {"pi0": "MEAN_STD", "pi05": "QUANTILES"}[kind]
    inputs = {camera: {"type": "VISUAL", "shape": [3, size.image, size.image]} for camera in cameras}
    config = {
        "type": kind,
        "input_features": inputs | {"observation.state": {"type": "STATE", "shape": [state_size]}},
        "output_features": {"action": {"type": "ACTION", "shape": [action_size]}},
        "device": "cpu",
        "dtype": str(dtype).removeprefix("torch."),
        "chunk_size": 50,
        "n_action_steps": config.get("chunk_size", 50),
        "max_state_dim": max(32, state_size),
        "max_action_dim": 32,
        "use_relative_actions": False,
        "image_resolution": [size.image, size.image],
        "tokenizer_max_length": {"pi0": 48, "pi05": 200}[kind],
        "normalization_mapping": {"VISUAL": "IDENTITY", "STATE": mode, "ACTION": mode},
    } | config
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    shapes = shapes_of(kind, size, config["max_state_dim"], config["max_action_dim"])
    save_file(random_weights(shapes, seed, dtype, device), folder / "model.safetensors")
    write_tokenizer(folder / "tokenizer")
    statistics = made_up_statistics(state_size, action_size) if statistics is None else statistics
    _write_processors(folder, config, statistics, rename_map or {})
    return folder


def _write_processors(folder, config, statistics, rename_map):
    is_relative, outputs = config["use_relative_actions"], config["output_features"]
    scaling = {"eps": 1e-8, "norm_map": config["normalization_mapping"]}
    joints = {"exclude_joints": ["gripper"], "action_names": config.get("action_feature_names")}
    start = [("rename_observations_processor", {"rename_map": rename_map}), ("to_batch_processor", {})]
    numbers = [
        ("relative_actions_processor", {"enabled": is_relative} | joints),
        ("normalizer_processor", scaling | {"features": config["input_features"] | outputs}),
    ]
    tokenize = "tokenizer_processor", {"max_length": config["tokenizer_max_length"], "tokenizer_name": "tokenizer"}
    move = "device_processor", {"device": "cpu"}
    if config["type"] == "pi0":
        before = [*start, ("pi0_new_line_processor", {}), tokenize, move, *numbers]
    else:
        before = [*start, *numbers, ("pi05_prepare_state_tokenizer_processor_step", {}), tokenize, move]
    after = [
        ("unnormalizer_processor", scaling | {"features": outputs}),
        ("absolute_actions_processor", {"enabled": is_relative}),
        move,
    ]
    flat = {f"{key}.{name}": torch.as_tensor(x).float() for key in statistics for name, x in statistics[key].items()}
    for pipeline, steps in {"policy_preprocessor": before, "policy_postprocessor": after}.items():
        entries = [{"registry_name": name, "config": options} for name, options in steps]
        for number, entry in enumerate(entries):
            if entry["registry_name"] == "tokenizer_processor":
                entry["artifacts"] = {"tokenizer_name": "tokenizer"}
            if "normalizer" in entry["registry_name"] and flat:
                entry["state_file"] = f"{pipeline}_step_{number}_{entry['registry_name']}.safetensors"
                save_file({name: x.clone() for name, x in flat.items()}, folder / entry["state_file"])
        (folder / f"{pipeline}.json").write_text(json.dumps({"name": pipeline, "steps": entries}, indent=2))


if __name__ == "__main__":
    target, model, scale, *place = sys.argv[1:]
    precision = torch.bfloat16 if scale == "published" else torch.float32
    sizes = {"tiny": TINY, "small": SMALL, "published": PUBLISHED}
    write_pi(target, model, sizes[scale], dtype=precision, device=place[0] if place else "cpu", empty_cameras=1)
