"""Images on Qwen's and Gemma's models, against each checkpoint's own class with its own processor's inputs."""

import asyncio
import json
import shutil
from dataclasses import replace
from functools import cache

import PIL.Image
import pytest
import tiny
import tiny_vision
import torch
from transformers.utils import is_torchvision_available

import sapwood
from sapwood import Datum, Image, InputError, Model, SamplingClient, TrainingClient
from sapwood.chat.image_parts import as_parts, blanked
from sapwood.chat.template import ChatTemplate
from sapwood.core.records import Call
from sapwood.engine.backends.generic import blocks
from sapwood.engine.model.vision.processor import load_image_processor
from sapwood.engine.model.vocabulary import load_vocabulary

WIDE, TALL, OTHER = (Image(tiny.picture(*own)) for own in ((0, 24, 48), (1, 40, 16), (2, 24, 48)))


def user(text, *images):
    return {"role": "user", "content": text, "images": list(images)}


CHATS = [
    [user("What is it?", WIDE)],
    [user("What is it?", OTHER)],
    [user("What is that?", WIDE)],
    [user("Is <image> like <image><image>?", TALL, WIDE, TALL)],
    [user("What is it?", WIDE), {"role": "assistant", "content": "A cat."}, user("And<image>?", TALL)],
    [user("What is it?")],
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: tiny_vision.save_model(family, tmp_path_factory.mktemp(family)))


def encode(model, chat, previous=None):
    return ChatTemplate(model.tokenizer, model.eos_ids, model.image_tokenizer).encode(chat, previous)


def plain_inputs(processor, model, chat, reply=()):
    """What the processor makes of the whole chat at once, followed by the reply's ids."""
    text = model.tokenizer.apply_chat_template(list(map(as_parts, chat)), tokenize=False, add_generation_prompt=True)
    images = [image.pixels() for message in chat for image in message.get("images", ())]
    inputs = dict(processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt"))
    for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(reply)))
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([reply], dtype=torch.long)], 1)
    return {name: x.to(model.device) for name, x in inputs.items() if name != "attention_mask"}


def assert_equals_plain(model, folder, rank=4):
    client = tiny.perturb(TrainingClient(model, lora_rank=rank), 0.05 if rank else 0)
    plain, processor = tiny.plain_model(client, folder), load_image_processor(model.name, model.config)
    sampler, prompts = client.save_weights_and_get_sampling_client(), [encode(model, chat) for chat in CHATS]
    settings = {"max_tokens": 4, "regex": "[a-z]{20}"}  # a random model could write an image's placeholder
    samples = tiny.sample_each(sampler, prompts[:3], **settings)
    samples += tiny.sample_each(sampler, [*prompts[3:], prompts[0]], **settings, seed=1)  # from cached prefixes
    prompts, expected = [*prompts, prompts[0]], []
    for chat, prompt, sample in zip([*CHATS, CHATS[0]], prompts, samples, strict=True):
        inputs = plain_inputs(processor, model, chat, sample.tokens[:-1])
        assert blanked(prompt, model.config.image_token_id) == inputs["input_ids"][0, : len(prompt)].tolist()
        logits = plain(**inputs, use_cache=False).logits[0, len(prompt) - 1 :].cpu()
        rows = zip(logits, sample.tokens, sample.allowed, strict=True)
        expected.append(torch.stack([row[token] - row[list(allowed)].logsumexp(0) for row, token, allowed in rows]))
    (torch.cat(expected).sum() * -0.1).backward()
    named = ((n.removeprefix("base_model.model.").replace(".default", ""), x.grad) for n, x in plain.named_parameters())
    gradients = {name: x for name, x in named if x is not None}

    data = [replace(tiny.sample_datum(*pair), weights=[0.1] * 4) for pair in zip(prompts, samples, strict=True)]
    output, close = client.forward_backward(data, "cross_entropy"), {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close([torch.tensor(sample.logprobs) for sample in samples], expected, **close)
    torch.testing.assert_close(output.logprobs, expected, **close)
    ours = tiny.take_gradients(client)
    torch.testing.assert_close(ours, gradients if rank else {name: gradients[name] for name in ours}, **close)
    assert model.vision.images_encoded == 3
    first, second = client.forward(
        [replace(data[0], model_input=[*x, *samples[0].tokens[:-1]]) for x in prompts[:2]]
    ).logprobs
    assert (first - second).abs().max() > 1e-3, "the test can't tell two images apart"


SETTINGS = {"whole": {}, "cut": {"token_budget": 13}, "padded": {"share_prefixes": False}}
QUICK = {("qwen3_vl", "cut"), ("qwen3_5", "whole"), ("gemma3", "cut"), ("gemma3", "padded"), ("gemma4_small", "whole")}
CASES = [(x, y) if (x, y) in QUICK else slow(x, y) for x in tiny_vision.FAMILIES for y in SETTINGS]


@pytest.mark.parametrize(("family", "settings"), CASES)
def test_tokens_logprobs_and_gradients_equal_plain_transformers(saved, tmp_path, monkeypatch, family, settings):
    if family == "gemma4_unified":
        pytest.importorskip("torchvision")
    monkeypatch.setattr(blocks, "MAX_QUERIES", 32)  # so that images straddle blocks
    model = Model(saved(family), device="cpu", **SETTINGS[settings])
    assert model.backend.name == ("padded" if settings == "padded" else "cpu")
    assert_equals_plain(model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4_small", "gemma3"])
def test_full_training_with_gradient_checkpointing_equals_plain_transformers(saved, tmp_path, family):
    assert_equals_plain(Model(saved(family), device="cpu", gradient_checkpointing=True, token_budget=50), tmp_path, 0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_the_cuda_back_end_equals_plain_transformers(saved, tmp_path, monkeypatch, family):
    pytest.importorskip("triton")
    from cuda_stand_ins import use_cuda_backend

    if not (has_gpu := torch.cuda.is_available()):
        use_cuda_backend(monkeypatch)
    model = Model(saved(family), device="cuda" if has_gpu else "cpu", dtype="float32", token_budget=90)
    assert model.backend.name == "cuda"
    assert_equals_plain(model, tmp_path)


@pytest.mark.parametrize("family", ["qwen3_vl", slow("qwen3_5"), slow("gemma3"), slow("gemma4")])
def test_a_group_computes_its_image_prompt_once(saved, family):
    client = TrainingClient(model := Model(saved(family), device="cpu"), lora_rank=4)
    sampler, prompt = client.save_weights_and_get_sampling_client(), encode(model, CHATS[0])
    data = [tiny.sample_datum(prompt, sample) for sample in tiny.sample(sampler, prompt, 256, max_tokens=1)]
    assert sampler.tokens_computed == client.forward(data).tokens_computed == len(prompt)
    assert model.vision.images_encoded == 1


def test_a_later_turn_keeps_gemmas_own_image_markers(saved):
    model = Model(saved("gemma3"), device="cpu")
    prompt = encode(model, CHATS[0])
    sample = tiny.sample(SamplingClient(model), prompt, choices=["a", "b"])[0]
    chat = [*CHATS[0], {"role": "assistant", "content": sample.text}, user("And?", TALL)]
    later = encode(model, chat, Call(tuple(CHATS[0]), tuple(prompt), sample, 1.0, 0))
    assert later[: len(prompt) + len(sample.tokens)] == [*prompt, *sample.tokens]
    assert later == encode(model, chat)


@pytest.mark.parametrize("family", [slow("qwen3_5"), "gemma3", slow("gemma4")])
def test_a_demonstration_starts_with_the_prompt_for_its_images(saved, family):
    model = Model(saved(family), device="cpu")
    template = ChatTemplate(model.tokenizer, model.eos_ids, model.image_tokenizer)
    prompt, target = template.demonstration(CHATS[3], {"role": "assistant", "content": "Yes."})
    assert prompt == template.encode(CHATS[3]) and template.decode(target[:-1]) == "Yes."


def test_a_position_within_a_bidirectional_image_sees_all_of_it(saved):
    client = TrainingClient(model := Model(saved("gemma3"), device="cpu"))
    tokens = [1, *model.image_tokens(WIDE), 5]
    alone, with_last = (client.forward([Datum(tokens, [7] * len(x), positions=x)]).logprobs[0] for x in ([6], [6, 21]))
    torch.testing.assert_close(alone[0], with_last[0])
    with pytest.raises(InputError, match="has 7 of the 16 tokens"):
        client.forward([Datum(tokens[:10], [7], positions=[9])])


@pytest.mark.slow
def test_an_image_that_was_partly_evicted_is_computed_as_before(saved):
    roomy = Model(saved("gemma3"), device="cpu")
    prompt, token_bytes = [1, *roomy.image_tokens(WIDE), 5], roomy.backend.new_decoder().token_bytes
    sampler = SamplingClient(Model(roomy.name, device="cpu", kv_cache_gb=30.5 * token_bytes / 1e9))
    first, _, again = (tiny.sample(sampler, own, max_tokens=1)[0] for own in (prompt, [9] * 19, prompt))
    assert len(prompt) + 19 + 2 < sampler.tokens_computed < 2 * len(prompt) + 19 - 3
    assert again.tokens == first.tokens and again.logprobs == pytest.approx(first.logprobs, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "size", "tokens"), [("qwen3_vl", 32, 15), slow("qwen2_5_vl", 64, 60), slow("gemma4", 48, 135)]
)
def test_image_size_caps_an_images_area(saved, family, size, tokens):
    model = Model(saved(family), device="cpu", image_size=size)
    prompt = [1, *model.image_tokens(Image(tiny.picture(0, 300, 500))), 5]
    assert sum(token >= model.vocab_size for token in prompt) == tokens
    assert asyncio.run(SamplingClient(model).compute_logprobs(prompt))[-1] < 0


@pytest.mark.parametrize(
    ("family", "size", "message"),
    [
        ("gemma3", 32, "fixed resolution"),
        slow("qwen3_vl", 4, "at least 8"),
        slow("gemma4", 20, "at least 34"),
        slow("gemma4", 70, "sliding window holds 144"),
    ],
)
def test_a_size_that_a_model_cannot_take_is_refused(saved, family, size, message):
    with pytest.raises(InputError, match=message):
        model = Model(saved(family), device="cpu", image_size=size)
        tiny.sample(SamplingClient(model), encode(model, CHATS[0]))


def test_text_needs_no_processor_and_gets_the_template_that_is_kept_with_it(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3_vl"), tmp_path / "model", ignore=shutil.ignore_patterns("*processor*"))
    model = Model(folder, device="cpu")
    assert "<|vision_start|>" in model.tokenizer.chat_template
    assert load_vocabulary(str(folder), None).tokenizer.chat_template == model.tokenizer.chat_template
    assert tiny.sample(SamplingClient(model), encode(model, CHATS[-1]))[0].tokens
    with pytest.raises(InputError, match="can't load the image processor"):
        encode(model, CHATS[0])


@pytest.mark.slow
@pytest.mark.skipif(is_torchvision_available(), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_says_so(saved):
    with pytest.raises(InputError, match="needs torchvision"):
        Model(saved("gemma4_unified"), device="cpu").image_tokens(WIDE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: given | {"position_ids": given["position_ids"] + 1}, "positions of an unknown kind"),
        (lambda given: given | {"attention_mask": torch.zeros(1, 1, 66, 66)}, "mask of an unknown kind"),
        (lambda given: given | {"inputs_embeds": given["inputs_embeds"] * 1.1}, "another inputs_embeds"),
        (lambda given: given | {"gates": torch.ones(1)}, "another gates"),
    ],
)
def test_a_model_that_treats_images_in_an_unknown_way_refuses_them(saved, change, message):
    model = Model(saved("qwen3_vl"), device="cpu")
    model.decoder.register_forward_pre_hook(lambda _, given, named: (given, change(named)), with_kwargs=True)
    with pytest.raises(InputError, match=f"can't be given images: .*{message}"):
        model.image_tokens(WIDE)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_run_learns_to_tell_pictures_apart(saved, tmp_path, family):
    rows = []
    for number in range(16):
        colour, shape = ("red", "blue")[number % 2], (24 + 8 * (number // 2 % 3), 32)
        PIL.Image.new("RGB", shape, colour).save(tmp_path / f"{number}.png")
        rows.append(json.dumps({"photo": f"{number}.png", "answer": ("yes", "no")[number % 2]}))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    env = {"name": "dataset", "path": str(tmp_path / "rows.jsonl"), "image": "photo", "prompt": "Red?", "holdout": 0}
    config = {"model": {"name": str(saved(family)), "device": "cpu"}, "env": env | {"choices": ["yes", "no"]}}
    loop = {"iterations": 25, "batch_size": 8, "group_size": 8, "learning_rate": 3e-3}
    run = sapwood.train(config | {"loop": loop, "eval": {"every_steps": 0}, "output_dir": str(tmp_path / "run")})
    rewards = [line["reward"] for line in run.metrics()]
    assert rewards[0] < 0.7 and min(rewards[-3:]) > 0.9, rewards
