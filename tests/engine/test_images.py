"""Images in the engine, against plain `transformers`, its processors and PEFT."""

import asyncio
import base64
import io
from functools import cache

import numpy as np
import PIL.Image
import pytest
import tiny
import torch
import transformers

from sapwood import Datum, Image, InputError, Model, SamplingClient, TrainingClient
from sapwood.chat.image_parts import blanked
from sapwood.chat.template import ChatTemplate
from sapwood.core.records import Call

CHATS = [
    ("<image>What is it?", [0]),
    ("<image>What is it?", [1]),
    ("<image>What is that?", [0]),
    ("Is <image> like <image>?", [1, 0]),
    ("Is <image> like <image>?", [1, 1]),
    ("What is it?", []),
]


def encode(model, text, seeds, earlier=(), previous=None):
    chat = [*earlier, {"role": "user", "content": text, "images": [Image(tiny.picture(seed)) for seed in seeds]}]
    return ChatTemplate(model.tokenizer, model.eos_ids, model.image_tokenizer).encode(chat, previous)


def plain_inputs(model, text, seeds):
    processor = transformers.AutoProcessor.from_pretrained(model.name)
    images = [PIL.Image.fromarray(tiny.picture(seed)) for seed in seeds] or None
    inputs = processor(text=[f"<s>user:{text}</s>assistant:"], images=images, add_special_tokens=False)
    return {name: torch.as_tensor(np.array(x)).to(model.device) for name, x in inputs.items()}


@pytest.fixture(scope="module")
def pair(folder_of, tmp_path_factory):
    @cache
    def make(architecture, device="cpu", **settings):
        model = Model(folder_of(architecture), device=device, dtype="float32", **settings)
        client = tiny.perturb(TrainingClient(model, lora_rank=4, lora_alpha=12))
        return client, tiny.plain_model(client, tmp_path_factory.mktemp("state"))

    return make


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", [{}, {"token_budget": 7}, {"share_prefixes": False}], ids=str)
@pytest.mark.parametrize("architecture", ["idefics3", "llava"])
def test_tokens_samples_logprobs_and_gradients_equal_plain_transformers(pair, architecture, settings, device):
    client, plain = pair(architecture, device, **settings)
    model = client.model
    assert (model.backend.name != "padded") == settings.get("share_prefixes", True)
    prompts = [encode(model, *chat) for chat in CHATS]
    samples = tiny.sample_each(client.save_weights_and_get_sampling_client(), prompts, temperature=0, max_tokens=4)
    expected, unknown = [], list(range(len(model.tokenizer), model.vocab_size))
    for chat, prompt, sample in zip(CHATS, prompts, samples, strict=True):
        inputs = plain_inputs(model, *chat)
        assert blanked(prompt, plain.config.image_token_id) == inputs["input_ids"][0].tolist()
        whole = plain.generate(**inputs, do_sample=False, max_new_tokens=4, suppress_tokens=unknown)
        assert tuple(whole[0, len(prompt) :].tolist()) == sample.tokens
        logits = plain(**inputs | {"input_ids": whole[:, :-1], "attention_mask": None}).logits[0, len(prompt) - 1 :]
        expected.append(logits[:, : unknown[0]].log_softmax(-1)[range(len(logits)), sample.tokens].cpu())
    torch.cat(expected).sum().neg().backward()
    named = ((n.removeprefix("base_model.model.").replace(".default", ""), x.grad) for n, x in plain.named_parameters())

    data = list(map(tiny.sample_datum, prompts, samples))
    data = [Datum(**vars(datum) | {"weights": [1.0] * len(datum.target_tokens)}) for datum in data]
    output, close = client.forward_backward(data, "cross_entropy"), {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(output.logprobs, expected, **close)
    torch.testing.assert_close([torch.tensor(sample.logprobs) for sample in samples], expected, **close)
    torch.testing.assert_close(tiny.take_gradients(client), {n: x for n, x in named if x is not None}, **close)
    assert (expected[0][0] - expected[1][0]).abs() > 1e-3, "the test can't tell two images apart"


def test_an_image_is_encoded_once_and_shares_nodes_only_with_itself(model_of):
    client = TrainingClient(model := model_of("idefics3", image_size=32), lora_rank=4)
    nearly = tiny.picture(0)
    nearly[0, 0, 0] ^= 1
    prompts = [[1, *model.image_tokens(Image(pixels)), 5] for pixels in (tiny.picture(0), tiny.picture(0), nearly)]
    sampler = client.save_weights_and_get_sampling_client()
    data = [tiny.sample_datum(p, sample) for p in prompts for sample in tiny.sample(sampler, p, 8, max_tokens=1)]
    own = next(place for place, token in enumerate(prompts[0]) if token >= model.vocab_size)
    assert client.forward(data).tokens_computed == own + 2 * (len(prompts[0]) - own)
    assert model.vision.images_encoded == 2
    scores = asyncio.run(sampler.compute_logprobs(prompts[0]))
    assert [place for place, score in enumerate(scores) if score is None] == [0, *range(own, own + 4)]


def test_a_later_turn_starts_with_the_very_tokens_of_the_last(model_of):
    model = model_of("idefics3", image_size=16)
    first = {"role": "user", "content": "A?", "images": [Image(tiny.picture(0))]}
    prompt = encode(model, "A?", [0])
    sample = tiny.sample(SamplingClient(model), prompt, choices=[" cat", " no"])[0]
    earlier = [first, {"role": "assistant", "content": sample.text}]
    later = encode(model, "B?", [1], earlier, Call((first,), tuple(prompt), sample, 1.0, 0))
    assert later[: len(prompt) + len(sample.tokens)] == [*prompt, *sample.tokens]
    assert [token.image for token in later if hasattr(token, "image")] == [Image(tiny.picture(n)) for n in (0, 1)]


@pytest.mark.parametrize(
    ("architecture", "size", "text", "message"),
    [
        ("llama", None, "?", "not a vision-language model"),
        ("llama", 16, "?", "image_size would be ignored"),
        ("llava", 16, "?", "fixed resolution"),
        ("idefics3", 20, "?", "multiple of 16 up to 32"),
        ("idefics3", None, "<image><image>", "1 images, and 2 <image> marks"),
    ],
)
def test_what_a_model_cannot_see_is_refused(model_of, architecture, size, text, message):
    with pytest.raises(InputError, match=message):
        encode(model_of(architecture, image_size=size), text, [0])


def test_a_mark_with_no_image_is_refused_unless_the_model_wrote_it(model_of):
    with pytest.raises(InputError, match="0 images, and its prompt has 1 places"):
        encode(model := model_of("llava"), "<image>?", [])
    chats = ([{"role": "user", "content": "A"}, {"role": "assistant", "content": text}] for text in ("<image>", ""))
    assert len({tuple(encode(model, "?", [0], chat)) for chat in chats}) == 1


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_an_image_is_what_a_viewer_shows(tmp_path):
    pixels = tiny.picture(0)
    content = saved(picture := PIL.Image.fromarray(pixels))
    (tmp_path / "a.png").write_bytes(content)
    (turned := PIL.Image.Exif())[274] = 6
    url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    for source in (pixels, picture, content, tmp_path / "a.png", url, saved(picture.rotate(90, 0, True), exif=turned)):
        assert np.array_equal(Image(source).pixels(), pixels)
    assert Image(saved(PIL.Image.new("RGBA", (2, 2)))).pixels().getpixel((0, 0)) == (255, 255, 255)
    assert Image(saved(PIL.Image.new("I;16", (2, 2), 0x8000))).pixels().getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: "http://127.0.0.1/a.png", "fetches no URL"),
        (lambda: "data:image/png;base64,***", "not Base64"),
        (lambda: "absent.png", "No such file"),
        (lambda: b"<svg/>", "not an image"),
        (lambda: bytes(20_000_001), "20 MB"),
        (lambda: saved(PIL.Image.new("1", (6000, 5000))), "6000 by 5000"),
        (lambda: saved(PIL.Image.fromarray(tiny.picture(0)))[:-900], "truncated"),
        (lambda: np.zeros((4, 4, 3)), "uint8"),
    ],
)
def test_a_bad_image_names_its_fault(source, message):
    with pytest.raises(InputError, match=message):
        Image(source())
