"""The classify workload as a task app: python benchmarks/classify_app.py STEPS. It prints its URL, and serves."""

import asyncio
import sys

import httpx
import workloads
from fastapi import FastAPI

from sapwood.net.addresses import below, listen, url_of
from sapwood.net.server import serve_until_signalled

app, chats = FastAPI(), workloads.prompts("classify", int(sys.argv[1]))
client = httpx.AsyncClient(timeout=None, trust_env=False, limits=httpx.Limits(max_keepalive_connections=None))


@app.get("/health")
@app.get("/task_info")
async def describe() -> dict:
    return {"count": len(chats)}


@app.post("/rollout")
async def rollout(request: dict) -> dict:
    url = below(request["policy"]["config"]["inference_url"], "/chat/completions")
    reply = await client.post(url, json={"model": "policy", "messages": chats[request["env"]["seed"]]})
    text = reply.raise_for_status().json()["choices"][0]["message"]["content"]
    return {"metrics": {"outcome_reward": workloads.noise(text, {})}}


if __name__ == "__main__":
    with listen("127.0.0.1", 0) as listener:
        print(url_of(listener), flush=True)
        asyncio.run(serve_until_signalled(app, listener))
