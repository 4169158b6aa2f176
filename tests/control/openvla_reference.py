"""Runs OpenVLA's or OpenVLA-OFT's own code, in its own environment, and prints the results as JSON.

python openvla_reference.py SOURCE act FOLDER CASES.npz [ADAPTER]
python openvla_reference.py SOURCE rlinf FOLDER CASES.npz RLINF_SOURCE
python openvla_reference.py SOURCE shapes
python openvla_reference.py SOURCE frames CASES.npz OUT.npz
"""

import ast
import json
import sys
import types
from pathlib import Path

import numpy as np
import PIL.Image
import timm
import torch
from transformers import AutoTokenizer

SOURCE, COMMAND, *ARGUMENTS = sys.argv[1:]


def skip_init_files(source, *packages):
    """Those import the whole training stack."""
    for package in packages:
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(Path(source, *package.split(".")))]


skip_init_files(SOURCE, "prismatic", "prismatic.vla", "prismatic.training")

from prismatic.extern.hf import modeling_prismatic, processing_prismatic  # noqa: E402

OpenVla = modeling_prismatic.OpenVLAForActionPrediction
KEY = "libero_spatial_no_noops"
IS_OFT = hasattr(modeling_prismatic, "NUM_ACTIONS_CHUNK")


def script_functions(*files):
    """The functions of upstream's evaluation scripts, without the simulator and servers that those import."""
    import tensorflow as tf

    scope = {"np": np, "tf": tf, "torch": torch, "Image": PIL.Image, "OPENVLA_IMAGE_SIZE": 224}
    for file in files:
        tree = ast.parse(Path(SOURCE, "experiments/robot", file).read_text())
        tree.body = [*ast.parse("from __future__ import annotations").body, *tree.body]
        tree.body[1:] = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        exec(compile(tree, file, "exec"), scope)
    return scope


def load(folder, adapter=None, kind=OpenVla, **arguments):
    """timm is given the folder's smaller sizes. All else is upstream's own loading."""
    config, create = json.loads(Path(folder, "config.json").read_text()), timm.create_model
    sizes = dict(zip(config["timm_model_ids"], config["timm_model_args"], strict=True))
    timm.create_model = lambda name, **options: create(name, **options, **sizes[name])
    model, report = kind.from_pretrained(folder, output_loading_info=True, attn_implementation="sdpa", **arguments)
    assert not any(report.values()), report
    model.norm_stats = json.loads(Path(folder, "dataset_statistics.json").read_text())
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return model.eval()


@torch.no_grad()
def act(folder, cases, adapter=None):
    model, cases, results, logits = load(folder, adapter), np.load(cases), [], []
    images = processing_prismatic.PrismaticImageProcessor.from_pretrained(folder)
    processor = processing_prismatic.PrismaticProcessor(images, AutoTokenizer.from_pretrained(folder))
    model.language_model.register_forward_hook(lambda module, given, output: logits.append(output.logits[0]))
    scripts = script_functions("robot_utils.py")
    for frame, instruction in zip(cases["frames"], cases["instructions"], strict=True):
        logits.clear()
        prompt = f"In: What action should the robot take to {instruction.lower()}?\nOut:"
        inputs = processor(prompt, PIL.Image.fromarray(frame))
        inputs["attention_mask"] = torch.ones(1, inputs["input_ids"].shape[1] + 1, dtype=torch.long)  # with 29871
        actions = model.predict_action(**inputs, unnorm_key=KEY, do_sample=False)
        actions = actions[0] if IS_OFT else actions[None]
        rows = logits[0][-2 - actions.size : -2] if IS_OFT else torch.stack([own[-1] for own in logits])
        on_libero = scripts["invert_gripper_action"](scripts["normalize_gripper_action"](actions.copy()))
        logprobs = rows[:, 31744:32000].log_softmax(1).amax(1).view(actions.shape).sum(1)
        found = {"tokens": rows.argmax(1), "actions": actions, "grippers": on_libero[:, -1], "logprobs": logprobs}
        results.append({name: values.tolist() for name, values in found.items()})
    return results


@torch.no_grad()
def rlinf(folder, cases, source):
    """RLinf's own class, on one left-padded batch. It is given upstream's pixels, since it resizes in another way."""
    embodiment = "rlinf.models.embodiment"
    inner = (f"{embodiment}.{name}" for name in ("modules", "prismatic", "openvla_oft", "openvla_oft.rlinf"))
    skip_init_files(source, "rlinf", "rlinf.utils", "rlinf.models", embodiment, *inner)
    sys.modules["rlinf.scheduler"] = types.SimpleNamespace(Worker=None)  # it needs Ray, and so do the metrics
    sys.modules["rlinf.utils.metric_utils"] = types.SimpleNamespace(compute_loss_mask=None)
    from rlinf.models.embodiment.openvla_oft.rlinf.openvla_oft_action_model import OpenVLAOFTForRLActionPrediction
    from rlinf.models.embodiment.prismatic import processing_prismatic as theirs

    config, cases = OpenVla.config_class.from_pretrained(folder), np.load(cases)
    config.unnorm_key, config.norm_stats = KEY, json.loads(Path(folder, "dataset_statistics.json").read_text())
    sizes = {"action_dim": 7, "num_action_chunks": 8, "add_value_head": False, "max_prompt_length": 128}
    model = load(folder, kind=OpenVLAOFTForRLActionPrediction, config=config, **sizes)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    processor = theirs.MultiInputPrismaticProcessor(theirs.PrismaticImageProcessor.from_pretrained(folder), tokenizer)
    prompts = [f"In: What action should the robot take to {text.lower()}?\nOut: " for text in cases["instructions"]]
    frames = {"images": torch.from_numpy(cases["frames"]).permute(0, 3, 1, 2)[:, None]}
    inputs = processor(prompts, frames, None, padding="max_length", max_length=128)
    images = processing_prismatic.PrismaticImageProcessor.from_pretrained(folder)
    inputs["pixel_values"] = images(list(map(PIL.Image.fromarray, cases["frames"])), return_tensors="pt")[
        "pixel_values"
    ]
    actions, more = model.predict_action_batch(**inputs, do_sample=False)
    rows = zip(more["forward_inputs"]["action_tokens"].flatten(1).tolist(), actions.tolist(), strict=True)
    logprobs = more["prev_logprobs"].view(actions.shape).sum(2).tolist()
    return [{"tokens": x, "actions": y, "logprobs": z} for (x, y), z in zip(rows, logprobs, strict=True)]


def shapes():
    """Everything but the parameters is made for real, since timm reads values while it builds."""
    from accelerate import init_empty_weights

    config = OpenVla.config_class(vision_backbone_id="dinosiglip-vit-so-224px", llm_backbone_id="llama2-7b-pure")
    config.text_config.vocab_size += config.pad_to_multiple_of  # as its converter does
    with init_empty_weights():
        return {name: list(x.shape) for name, x in OpenVla(config).state_dict().items()}


def frames(cases, out):
    """Each stage of the LIBERO evaluation, taken from `get_vla_action` as it hands its picture to the processor."""
    import tensorflow as tf

    scripts, found = script_functions("openvla_utils.py", "libero/libero_utils.py"), {}
    scripts["DEVICE"], model = "cpu", types.SimpleNamespace(predict_action=lambda **_: None)

    def cropped(frame):
        seen = []

        def processor(prompt, image):
            seen.append(np.asarray(image))
            return types.SimpleNamespace(to=lambda *_, **__: {})

        scripts["get_vla_action"](model, processor, "", {"full_image": frame}, "", None, center_crop=True)
        return seen[0]

    given = np.load(cases)["frames"]
    found["cropped"] = [cropped(frame) for frame in given]
    found["lanczos"] = np.round(tf.image.resize(given, (224, 224), "lanczos3", antialias=True)).clip(0, 255)
    found["libero"] = [cropped(scripts["resize_image"](frame, (224, 224))) for frame in given]
    np.savez(out, **{name: np.array(values, np.uint8) for name, values in found.items()})


print(json.dumps({"act": act, "rlinf": rlinf, "shapes": shapes, "frames": frames}[COMMAND](*ARGUMENTS)))
