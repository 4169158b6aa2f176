"""Compares an export's greedy replies and tokens in llama.cpp and Ollama with Sapwood's.

    python benchmarks/gguf_agreement.py replies [RUN]
    python benchmarks/gguf_agreement.py tokens [LLAMA_CPP_SOURCE/models]

It needs `llama-server` on the PATH, and includes `ollama` if it is there. With no run, `replies` trains the quickstart
for 8 steps. With llama.cpp's folder of vocabularies, `tokens` also tries the real ones of Llama 3 and Qwen.
"""

import asyncio
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gguf import GGUFReader, TokenType
from transformers import AutoTokenizer

from sapwood import SamplingParams
from sapwood.commands.gguf import write_gguf
from sapwood.runs.prompting import Prompting
from sapwood.runs.saved_model import SavedModel

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import gguf_models
from gguf_programs import AWKWARD, EXACT, llama_server, ollama
from servers import SAPWOOD
from step_llama_cpp import convert

CONFIG = Path(__file__).parents[1] / "configs/rl/first_run.yaml"
MAX_TOKENS, PARALLEL = 40, 25
FORMS = (
    "Explain {} to a child.",
    "Write a short story about {}.",
    "List 3 facts about {}, and number them.",
    "What's the most common mistake that people make about {}?",
    'My friend said: "I don\'t care for {}!" How should I reply?',
)
TOPICS = (
    "volcanoes, the year 1969, crème brûlée, chess, C++ pointers, Tokyo (東京), bees, 5% inflation, jazz, glaciers, "
    "the Roman Empire, sleep, prime numbers, sailing, vaccines, e-mail, black holes, gardening 🌱, football, libraries"
)
CHATS = [[{"role": "user", "content": form.format(topic)}] for topic in TOPICS.split(", ") for form in FORMS]


def sapwood_replies(run: Path) -> list[str]:
    saved = SavedModel.find(run)
    sampler, system = saved.sampler(), saved.prompting.system
    template, params = saved.prompting.template(sampler.model), SamplingParams(temperature=0, max_tokens=MAX_TOKENS)
    opening = [{"role": "system", "content": system}] if system else []

    async def sample_all():
        return await asyncio.gather(*(sampler.submit(template.encode(opening + chat), params) for chat in CHATS))

    replies = [[x for x in sample.tokens if x not in template.eos_ids] for sample in asyncio.run(sample_all())]
    texts = list(map(template.decode, replies))
    print(f"Sapwood: {len(set(texts))} distinct replies, of {sum(map(len, replies)) / len(replies):.1f} tokens each")
    return texts


def compare(name: str, replies: list[str], expected: list[str]) -> None:
    different = [(ours, theirs) for ours, theirs in zip(expected, replies, strict=True) if ours != theirs]
    print(f"{name}: {len(expected) - len(different)} of {len(expected)} replies are the same", flush=True)
    for ours, theirs in different[:3]:
        print(f"  {ours!r}\n  {theirs!r}")


def ask_all(post, path: str, **body) -> list[dict]:
    with ThreadPoolExecutor(PARALLEL) as pool:
        return list(pool.map(lambda chat: post(path, messages=chat, **body), CHATS))


def command(*arguments) -> None:
    subprocess.run([*SAPWOOD, *arguments], check=True, stdout=sys.stderr)


def compare_replies(folder: Path, run: Path | None) -> None:
    if run is None:
        command("train", CONFIG, "loop.iterations=8", "model.device=cpu", f"output_dir={(run := folder / 'run')}")
    command("export", run, gguf := folder / "gguf", "--gguf")
    expected = sapwood_replies(run)
    for name, flags in ("fp32 KV cache", EXACT), ("its default fp16 KV cache", ()):
        with llama_server(gguf / "model.gguf", *flags, parallel=PARALLEL) as post:
            answers = ask_all(post, "/v1/chat/completions", temperature=0, max_tokens=MAX_TOKENS)
        compare(f"llama.cpp, {name}", [x["choices"][0]["message"]["content"] for x in answers], expected)
    if not shutil.which("ollama"):
        return
    command("export", run, merged := folder / "merged", "--merge")
    (folder / "Modelfile").write_text("FROM ./merged\nPARAMETER repeat_penalty 1\n")
    options = {"temperature": 0, "num_predict": MAX_TOKENS, "num_thread": 1, "num_ctx": 256}
    with ollama(PARALLEL) as post:
        for name, place in ("the GGUF", gguf), ("the merge and its Modelfile", merged), ("FROM ./merged", folder):
            post.create("m", place)
            answers = ask_all(post, "/api/chat", model="m", options=options, stream=False)
            compare(f"Ollama, {name}", [x["message"]["content"] for x in answers], expected)


def read_bpe(path: Path) -> tuple[dict[str, int], list[tuple[str, ...]]]:
    fields = GGUFReader(path).fields
    tokens, kinds, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges"))
    vocabulary = {token: i for i, token in enumerate(tokens) if kinds[i] == TokenType.NORMAL}
    return vocabulary, [tuple(merge.split(" ")) for merge in merges]


def compare_tokens(name: str, folder: Path) -> None:
    tokenizer, texts = AutoTokenizer.from_pretrained(folder), [(k, x) for k, some in AWKWARD.items() for x in some]
    with llama_server(folder / "model.gguf") as post:
        given = [post("/tokenize", content=text, add_special=True)["tokens"] for _, text in texts]
    different = [(kind, text) for (kind, text), ids in zip(texts, given, strict=True) if ids != tokenizer.encode(text)]
    print(f"{name}: {len(texts) - len(different)} of {len(texts)} texts have the same tokens", flush=True)
    for kind, text in different:
        print(f"  {kind}: {text!a}")


def compare_tokenizers(folder: Path, vocabularies: Path | None) -> None:
    compare_tokens("SmolLM2", convert(folder / "smollm2", "f16").parent)
    for family, kind in {"llama3": "llama-bpe", "qwen3": "qwen2", "qwen3_5": "qwen35"}.items() if vocabularies else ():
        model = gguf_models.save_model(family, folder / family, bpe=read_bpe(vocabularies / f"ggml-vocab-{kind}.gguf"))
        write_gguf(model, model, Prompting())
        compare_tokens(family, model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        match sys.argv[1:]:
            case ["replies", *run]:
                compare_replies(Path(scratch), Path(*run) if run else None)
            case ["tokens", *vocabularies]:
                compare_tokenizers(Path(scratch), Path(*vocabularies) if vocabularies else None)
            case _:
                sys.exit(__doc__)
