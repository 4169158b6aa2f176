"""`sapwood predict` and a served export against `eval`, and predict's peak memory as its file grows.

python benchmarks/predict.py banking77_train.csv [--folder DIR]

It trains briefly on four intents of BANKING77, a CSV of text and category. A second call reuses what --folder holds.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import httpx
from measuring import processor

from sapwood.runs.run_folder import Run

SAPWOOD = [sys.executable, "-m", "sapwood"]
TINY_MODEL = Path(__file__).parents[1] / "tests/promises/format_1/model"
INTENTS = {"card_arrival": "card", "exchange_rate": "exchange", "pin_blocked": "pin", "request_refund": "refund"}
SYSTEM = f"Name the topic of this bank customer's message: {', '.join(INTENTS.values())}."
STEPS, KEY = 12, "a-key-for-this-benchmark"


def sapwood(*arguments: object) -> float:
    """Runs a command, and returns its peak resident memory in MB. This process loads no model, so adds none."""
    child = subprocess.Popen([*SAPWOOD, *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"sapwood {arguments[0]} failed")
    return usage.ru_maxrss / 1e3


def read(path: Path) -> list[dict]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write(path: Path, rows: list[dict]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def predict(model: Path, source: Path, *flags: str) -> tuple[list[dict], float]:
    (out := source.with_suffix(".out.csv")).unlink(missing_ok=True)
    peak = sapwood("predict", model, source, "--out", out, *flags)
    return read(out), peak


def train(folder: Path) -> None:
    (config := folder / "config.yaml").write_text(
        f"output_dir: {folder}/run\nenv:\n  name: dataset\n  path: intents.csv\n  system: {SYSTEM!r}\n"
        f"  prompt: 'Message: {{text}}'\n  answer: '{{topic}}'\n  choices: {list(INTENTS.values())}\n"
        f"loop: {{iterations: {STEPS}}}\neval: {{every_steps: {STEPS}}}\n"
    )
    sapwood("train", config)
    sapwood("export", folder / "run", folder / "adapter")
    sapwood("export", folder / "run", folder / "merged", "--merge")
    (folder / "older").mkdir()
    for path in (folder / "merged").iterdir():  # as an export was before it held its prompts
        if path.name != "sapwood.json":
            os.link(path, folder / "older" / path.name)


def compare_with_eval(folder: Path, rows: list[dict]) -> None:
    evaluated = {x["task"]: x["calls"][0]["text"] for x in Run(folder / "run").rollouts.read(STEPS, "eval")}
    held_out, replies = [rows[task] for task in evaluated], {"eval": list(evaluated.values())}
    source = write(folder / "held_out.csv", [{"text": row["text"]} for row in held_out])
    for name in ("run", "adapter", "merged"):
        replies[f"predict {name}"] = [row["prediction"] for row in predict(folder / name, source)[0]]

    names = "adapter", "merged", "older"
    command = [*SAPWOOD, "serve", "--port=0", f"--data-dir={folder}/data", *(f"--model={folder / x}" for x in names)]
    variables = os.environ | {"SAPWOOD_API_KEY": KEY}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as server:
        try:
            url = next(word.rstrip(",") for word in server.stdout.readline().split() if word.startswith("http://"))
            client = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=600)
            for name in names:
                chats = ([{"role": "user", "content": f"Message: {row['text']}"}] for row in held_out)
                bodies = ({"model": name, "messages": chat, "temperature": 0, "max_tokens": 4} for chat in chats)
                answers = (client.post("/v1/chat/completions", json=body).json() for body in bodies)
                replies[f"serve {name}"] = [answer["choices"][0]["message"]["content"] for answer in answers]
        finally:
            server.terminate()

    print(f"\n| {len(held_out)} held-out rows | accuracy | same reply as eval |\n|---|---|---|")
    for name, texts in replies.items():
        accuracy = fmean(text == row["topic"] for text, row in zip(texts, held_out, strict=True))
        print(f"| {name} | {accuracy:.3f} | {sum(map(str.__eq__, texts, replies['eval']))} |", flush=True)


def measure_memory(folder: Path, texts: list[str]) -> None:
    tiny = "--prompt", "{text}", "--choice", "y", "--choice", "n"
    cases = [("tiny", TINY_MODEL, tiny, count) for count in (1_000, 10_000, 100_000)]
    cases += [("SmolLM2-135M", folder / "adapter", (), count) for count in (1_000, 10_000)]
    print("\n| model | rows | peak MB | in order, with their ids |\n|---|---|---|---|")
    for name, model, flags, count in cases:
        rows = [{"id": f"{number:07}", "text": text} for number, text in enumerate(islice(cycle(texts), count))]
        labelled, peak = predict(model, write(folder / "rows.csv", rows), *flags)
        is_in_order = [row["id"] for row in labelled] == [row["id"] for row in rows]
        print(f"| {name} | {count:,} | {peak:.0f} | {is_in_order} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    everything = read(arguments.data)
    rows = [{"text": x["text"], "topic": INTENTS[x["category"]]} for x in everything if x["category"] in INTENTS]
    print(processor())
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.folder or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        if not (folder / "older").exists():
            write(folder / "intents.csv", rows)
            train(folder)
        compare_with_eval(folder, rows)
        measure_memory(folder, [row["text"] for row in everything])


if __name__ == "__main__":
    main()
