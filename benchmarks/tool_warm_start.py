"""Warm-starts SmolLM2-135M from tool-call traces, on three seeds: python benchmarks/tool_warm_start.py

It then asks, unconstrained, about cities that no trace has, in wordings of which half are new too.
"""

import asyncio
import json
import random
import tempfile
from pathlib import Path
from statistics import fmean

import sapwood
from sapwood.chat.turn import ToolSpec, Turn
from sapwood.runs.prompting import Prompting
from sapwood.runs.saved_model import SavedModel

SEEDS = (0, 1, 2)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "The weather in a city now.", "parameters": PARAMETERS}
CITIES = [
    "Oslo",
    "Lima",
    "Cairo",
    "Paris",
    "Tokyo",
    "Delhi",
    "Quito",
    "Dublin",
    "Madrid",
    "Berlin",
    "Vienna",
    "Athens",
    "Lagos",
    "Seoul",
    "Hanoi",
    "Sydney",
    "Boston",
    "Denver",
    "Havana",
    "Prague",
    "Warsaw",
    "Lisbon",
    "Manila",
    "New York",
    "Cape Town",
    "Buenos Aires",
    "Accra",
    "Riga",
]
HELD_OUT_CITIES = [
    "Rome",
    "Nairobi",
    "Toronto",
    "Helsinki",
    "Bogota",
    "Perth",
    "Osaka",
    "Zurich",
    "Dakar",
    "Mumbai",
    "Chicago",
    "Ankara",
    "Tunis",
    "Bergen",
    "San Diego",
    "Hong Kong",
    "Kuala Lumpur",
    "Glasgow",
    "Krakow",
    "Santiago",
]
WORDINGS = ("What is the weather in {}?", "Is it raining in {}?", "How warm is {} today?", "Weather for {}, please.")
NEW_WORDINGS = ("Do I need a coat in {}?", "Tell me how cold it is in {}.", "Is {} sunny right now?", "{}: any snow?")


def trace(city: str, wording: str, rng: random.Random) -> dict:
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": json.dumps({"city": city})}}
    result = {"sky": rng.choice(["clear", "cloudy", "rainy"]), "celsius": rng.randint(-5, 35)}
    messages = [
        {"role": "user", "content": wording.format(city)},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": json.dumps(result)},
        {"role": "assistant", "content": f"It is {result['sky']} in {city}, and {result['celsius']} degrees."},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}


async def rates(sampler: sapwood.SamplingClient) -> str:
    template = Prompting().template(sampler.model)

    async def ask(city: str, wording: str) -> tuple[bool, bool]:
        prompt = template.prepare(Turn([{"role": "user", "content": wording.format(city)}], [ToolSpec.of(FUNCTION)]))
        params = prompt.constrain(sapwood.SamplingParams(max_tokens=40, temperature=0))
        calls = prompt.reader.read((await sampler.submit(prompt.tokens, params)).text).tool_calls
        is_called = [call.name for call in calls] == ["get_weather"]
        return is_called, is_called and json.loads(calls[0].arguments) == {"city": city}

    results = await asyncio.gather(*(ask(city, x) for city in HELD_OUT_CITIES for x in WORDINGS + NEW_WORDINGS))
    called, right = map(fmean, zip(*results, strict=True))
    return f"calls the tool on {called:.1%} of {len(results)} prompts, and with the right city on {right:.1%}"


def warm_start(seed: int, folder: Path) -> sapwood.SamplingClient:
    rng, data = random.Random(seed), folder / "traces.jsonl"
    data.write_text("".join(json.dumps(trace(city, x, rng)) + "\n" for city in CITIES for x in WORDINGS))
    env = {"name": "supervised", "path": str(data), "holdout": 0}
    loop = {"iterations": 14, "batch_size": 8, "learning_rate": 1e-3}
    config = {"seed": seed, "output_dir": str(folder / "run"), "env": env, "loop": loop, "eval": {"every_steps": 0}}
    return SavedModel.find(sapwood.train(config).folder).sampler()


if __name__ == "__main__":
    print("untrained:", asyncio.run(rates(sapwood.SamplingClient("HuggingFaceTB/SmolLM2-135M-Instruct"))), flush=True)
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"seed {seed}:", asyncio.run(rates(warm_start(seed, Path(folder)))), flush=True)
