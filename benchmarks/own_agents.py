"""Trains three agents on the `sql_agent` recipe's task. Checks the log-prob gap, and that every call is recorded."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import anthropic
import openai
from agents import OpenAIProvider, RunConfig, Runner

import sapwood
from sapwood.examples.sql_agent import ANALYST, TOOL, questions, run_sql

TALLY = "SAPWOOD_BENCH_TALLY"
"""Names a file that gains a byte for each reply that an agent's HTTP client gets."""
TURNS = 2


def tally(response) -> None:
    with open(os.environ[TALLY], "a") as file:
        file.write("." * (response.status_code == 200))


async def with_openai_agents(prompt, base_url, api_key):
    async def hook(response):
        tally(response)

    http = openai.DefaultAsyncHttpxClient(event_hooks={"response": [hook]})
    provider = OpenAIProvider(openai_client=openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http))
    config = RunConfig(model_provider=provider, tracing_disabled=True)
    return (await Runner.run(ANALYST, prompt, max_turns=TURNS, run_config=config)).final_output


def with_anthropic(prompt, anthropic_base_url, api_key):
    http = anthropic.DefaultHttpxClient(event_hooks={"response": [tally]})
    client = anthropic.Anthropic(base_url=anthropic_base_url, api_key=api_key, http_client=http)
    tools = [{"name": TOOL.name, "description": TOOL.description, "input_schema": TOOL.params_json_schema}]
    chat = [{"role": "user", "content": prompt}]
    for _ in range(TURNS):
        reply = client.messages.create(
            model="m", max_tokens=64, system=ANALYST.instructions, messages=chat, tools=tools
        )
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            break
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": run_sql(**call.input)} for call in calls]
        chat += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def as_script() -> None:
    client = openai.OpenAI(http_client=openai.DefaultHttpxClient(event_hooks={"response": [tally]}))
    function = {"name": TOOL.name, "description": TOOL.description, "parameters": TOOL.params_json_schema}
    chat = [{"role": "system", "content": ANALYST.instructions}, {"role": "user", "content": sys.stdin.read()}]
    for _ in range(TURNS):
        reply = client.chat.completions.create(
            model="m", messages=chat, tools=[{"type": "function", "function": function}]
        )
        chat.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return print(message.content)
        for call in message.tool_calls:
            result = run_sql(**json.loads(call.function.arguments))
            chat.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


def measure(name: str, agent: dict, start: Path, steps: int, folder: Path) -> None:
    os.environ[TALLY] = str(counted := folder / f"{name}.tally")
    run = sapwood.train(
        {
            "output_dir": folder / name,
            "model": {"init_from": start, "activation_cache_gb": 0},  # so that the trainer computes all for itself
            "env": {"name": "agent", "rows": list(questions()), **agent},
            "loop": {"iterations": steps, "batch_size": 4, "group_size": 4, "learning_rate": 2e-4},
            "sampling": {"max_new_tokens": 64},
            "eval": {"every_steps": 0},
        }
    )
    lines = run.metrics()
    recorded = sum(len(x["calls"]) for step in range(1, steps + 1) for x in run.rollouts.read(step, "train"))
    print(
        f"{name}: {counted.stat().st_size} replies, {recorded} recorded, {sum(x['updates'] for x in lines)} updates, "
        f"largest gap {max(x['logprob_gap'] or 0 for x in lines):.1e}, "
        f"mean reward {sum(x['reward'] for x in lines) / steps:.2f}"
    )


if __name__ == "__main__" and sys.argv[1:] == ["--as-script"]:
    as_script()
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("warm_start", type=Path, help="the recipe's FOLDER-warm-start/run")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    agents = {
        "openai-agents": {"function": with_openai_agents},
        "anthropic": {"function": with_anthropic},
        "command": {"command": [sys.executable, os.path.abspath(__file__), "--as-script"]},
    }
    with tempfile.TemporaryDirectory() as scratch:
        for label, options_of_env in agents.items():
            measure(label, options_of_env, options.warm_start, options.steps, Path(scratch))
