"""Tiny random models, and the plain `transformers` and PEFT computations that the engine is compared with."""

import asyncio
from dataclasses import replace

import numpy as np
import torch
import transformers
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from sapwood import Datum, SamplingParams

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS = 1, 2
VOCAB, KNOWN = 272, 264
"""The LM head has rows that the tokenizer has no token for, as real ones do."""
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PARTS_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{{ ' ' * (m.role == 'assistant') }}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}",
)

_COMMON = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
_DECODER = {
    **_COMMON,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rms_norm_eps": 1e-3,  # heads this small often give almost 0, and their norm would magnify its rounding
}
ARCHITECTURES = {
    "llama": ("llama", _DECODER | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", _DECODER),
    "deep": ("llama", _DECODER | {"tie_word_embeddings": True, "num_hidden_layers": 4, "initializer_range": 0.1}),
    "qwen3": ("qwen3", _DECODER | {"head_dim": 16}),
    "gpt2": (
        "gpt2",
        _COMMON | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, "initializer_range": 0.15},
    ),
    "sliding": ("mistral", _DECODER | {"sliding_window": 5}),
    # Sliding and full layers in turn, with soft caps on both attention and logits.
    "gemma2": (
        "gemma2",
        _DECODER | {"head_dim": 8, "sliding_window": 7, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    ),
    # Wide enough for the fast matmuls, which small ones skip.
    "wide": ("qwen2", _DECODER | {"hidden_size": 256, "intermediate_size": 320, "initializer_range": 0.05}),
    # Nothing divides by two, and its attention has biases and norms.
    "odd": (
        "qwen3",
        _DECODER
        | {
            "hidden_size": 33,
            "intermediate_size": 47,
            "head_dim": 8,
            "num_attention_heads": 6,
            "num_key_value_heads": 3,
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    # It attends twice in each layer.
    "differential": ("diffllama", _DECODER),
    "qwen3_moe": ("qwen3_moe", _DECODER | _EXPERTS),
    # As it is published: with an image encoder beside the language model.
    "qwen3_5": (
        "qwen3_5",
        {
            "text_config": _DECODER | _DELTA_NET,
            "vision_config": {
                "depth": 1,
                "hidden_size": 16,
                "num_heads": 2,
                "intermediate_size": 8,
                "out_hidden_size": 32,
            },
        },
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DECODER | _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3_next": ("qwen3_next", _DECODER | _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "nemotron_h": (
        "nemotron_h",
        _DECODER
        | {"layers_block_type": ["mamba", "attention", "moe", "mamba"], "head_dim": 8, "chunk_size": 16}
        | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2, "num_hidden_layers": 4}
        | {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16},
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        _DECODER
        | {"layer_types": ["mamba", "attention", "mamba"], "num_hidden_layers": 3, "shared_intermediate_size": 16}
        | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "num_local_experts": 4},
    ),
    # Sliding and full layers in turn, with attention sinks.
    "gpt_oss": (
        "gpt_oss",
        _DECODER | {"head_dim": 8, "sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    # Mamba 1 beside attention.
    "jamba": (
        "jamba",
        _DECODER | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    ),
    "dynamic_rope": ("llama", _DECODER | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "short": ("llama", _DECODER | {"max_position_embeddings": 64}),
    "long": ("llama", _DECODER | {"max_position_embeddings": 100_000}),
    "mamba": (
        "mamba",
        _COMMON | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "initializer_range": 0.3},
    ),
    "lfm2": (
        "lfm2",
        _DECODER
        | {
            "layer_types": ["conv", "conv", "full_attention"],
            "num_hidden_layers": 3,
            "block_auto_adjust_ff_dim": False,
        },
    ),
    "rwkv": ("rwkv", _COMMON | {"hidden_size": 32, "num_hidden_layers": 2, "context_length": 512}),
    "alibi": ("bloom", _COMMON | {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.15}),
}


def make_tokenizer():
    """Bytes, a few merges that give "cat" two spellings, and a BOS that both it and its chat template add."""
    merges = [("c", "a"), ("ca", "t"), ("y", "e"), ("ye", "s"), ("n", "o")]
    tokens = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **names)


def save_model(architecture, folder, seed=0):
    if architecture in ("idefics3", "llava"):
        return save_seeing_model(architecture, folder, seed)
    model_type, settings = ARCHITECTURES[architecture]
    torch.manual_seed(seed)
    kind = (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
        if name.endswith("A_log"):  # as initialised, most heads forget within a token, and a wrong state would not show
            parameter.data.uniform_(-4, -1)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def save_seeing_model(architecture, folder, seed):
    """Idefics3 is SmolVLM's architecture. It cuts an image into tiles of 32 pixels, each of 4 tokens."""
    tokenizer, vision = make_tokenizer(), {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8, "initializer_range": 0.15}
    if architecture == "idefics3":
        pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor = transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=4, chat_template=PARTS_TEMPLATE)
        own = {"scale_factor": 2, "pad_token_id": EOS}
    else:
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
        processor = transformers.LlavaProcessor(
            pixels, tokenizer, 8, "default", PARTS_TEMPLATE, num_additional_image_tokens=1
        )
        own = {"vision_feature_layer": -1}
    own |= {"text_config": _DECODER | {"model_type": "llama"}, "vision_config": vision}
    config = transformers.AutoConfig.for_model(architecture, **own)
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    torch.manual_seed(seed)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def picture(seed, height=40, width=56):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def perturb(client, scale=0.05):
    """Moves the trained weights off their start, where an adapter is zero and half of its gradients are too."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in client.parameters.values():
            parameter += scale * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return client


def plain_model(client, folder, dtype=torch.float32):
    """The client's weights in unmodified `transformers` and PEFT, by way of the files that it saves."""
    client.save_state(folder)
    is_adapter = (folder / "adapter_config.json").exists()
    sees = client.model.is_vision_language
    model = (transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM).from_pretrained(
        client.model.name if is_adapter else folder, dtype=dtype, attn_implementation="eager"
    )
    if is_adapter:
        model = PeftModel.from_pretrained(model, folder, is_trainable=True)
    return model.to(client.model.device).eval()


def plain_logprobs(model, datum):
    logits = model(torch.tensor([list(datum.model_input)], device=model.device), use_cache=False).logits[0].float()
    positions = range(len(datum.model_input)) if datum.positions is None else datum.positions
    values = []
    for i, (position, target) in enumerate(zip(positions, datum.target_tokens, strict=True)):
        ids = list(range(logits.shape[1]) if datum.allowed is None or datum.allowed[i] is None else datum.allowed[i])
        values.append((logits[position, ids] / datum.temperature).log_softmax(0)[ids.index(target)])
    return torch.stack(values).cpu()


def plain_cross_entropy(model, data):
    """Each datum's log-probs and the gradient of the summed loss, one sequence at a time."""
    model.zero_grad()
    logprobs = [plain_logprobs(model, datum) for datum in data]
    sum(-(torch.tensor(d.weights) * values).sum() for d, values in zip(data, logprobs, strict=True)).backward()
    named = (
        (name.removeprefix("base_model.model.").replace(".default", ""), x) for name, x in model.named_parameters()
    )
    return [values.detach() for values in logprobs], {name: x.grad for name, x in named if x.grad is not None}


def take_gradients(client):
    gradients = {name: x.grad for name, x in client.parameters.items() if x.grad is not None}
    for parameter in client.parameters.values():
        parameter.grad = None
    return gradients


def assert_matches_plain(client, plain, data, gradient_rtol=0):
    expected_logprobs, expected_gradients = plain_cross_entropy(plain, data)
    output = client.forward_backward(data, "cross_entropy")
    gradients = take_gradients(client)
    torch.testing.assert_close(output.logprobs, expected_logprobs, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=gradient_rtol)
    return output


def next_token_datum(tokens, weight=0.1):
    return Datum(tokens[:-1], tokens[1:], weights=[weight] * (len(tokens) - 1))


def sample_datum(prompt, sample, temperature=1.0):
    return Datum(
        [*prompt, *sample.tokens[:-1]],
        sample.tokens,
        positions=range(len(prompt) - 1, len(prompt) + len(sample.tokens) - 1),
        allowed=sample.allowed,
        temperature=temperature,
    )


def sample(sampler, prompt, n=1, **params):
    return asyncio.run(sampler.sample(prompt, n, SamplingParams(**{"seed": 0, "max_tokens": 8} | params)))


STEM = list(range(3, 40))
PROMPTS = [[*STEM, 7, 8], [*STEM, 7, 8], [*STEM, 9], [5, 6]]


def sampled_data(sampler, prompts=PROMPTS, max_tokens=6):
    samples = [sample(sampler, prompt, 2, seed=i, max_tokens=max_tokens) for i, prompt in enumerate(prompts)]
    data = [sample_datum(prompt, one) for prompt, some in zip(prompts, samples, strict=True) for one in some]
    return [replace(datum, weights=[0.1] * len(datum.target_tokens)) for datum in data]


def sample_each(sampler, prompts, **params):
    """One sample of each prompt, all in flight together."""

    async def run():
        settings = SamplingParams(**{"seed": 0, "max_tokens": 8} | params)
        return await asyncio.gather(*(sampler.submit(prompt, settings) for prompt in prompts))

    return asyncio.run(run())


def plain_greedy(model, prompt, max_tokens):
    tokens = torch.tensor([prompt], device=model.device)
    options = {"do_sample": False, "max_new_tokens": max_tokens, "suppress_tokens": list(range(KNOWN, VOCAB))}
    output = model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)
    return tuple(output[0, len(prompt) :].tolist())
