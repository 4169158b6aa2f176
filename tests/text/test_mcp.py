"""`use_tools` with real MCP servers: in this process, over stdio and over HTTP."""

import asyncio
import json
import re
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import mcp
import pytest
from mcp.server import MCPServer
from mcp.types import ImageContent
from pydantic import BaseModel

import sapwood
from sapwood import Env, InputError, ScriptedPolicy, Task
from sapwood.chat.calls.call_format import FALLBACK
from sapwood.chat.mcp_tools import McpConnectionError
from sapwood.chat.turn import ToolCall
from sapwood.net.addresses import listen, url_of
from sapwood.net.server import serving

HELLO = [{"role": "user", "content": "Hi"}]


class Verdict(BaseModel):
    reward: float


def shop():
    server = MCPServer("shop", log_level="CRITICAL")

    @server.tool()
    def stock(part: str, context: str = "today") -> str:
        """How many are in stock."""
        return f"{len(part)} {context}"

    @server.tool(structured_output=False)
    def photo():
        return ImageContent(type="image", data="AAAA", mime_type="image/png")

    @server.tool()
    def ship(yes: bool) -> Verdict:
        return Verdict(reward=float(yes))

    return server


def player(*calls):
    script = iter([*(FALLBACK.write([ToolCall(name, json.dumps(given))]) for name, given in calls), "Done"])
    return ScriptedPolicy(lambda chat: next(script))


def results(transcript):
    return [message["content"] for message in transcript.messages if message["role"] == "tool"]


def test_a_servers_tools_are_called_beside_functions_and_a_mistake_is_shown_to_the_model(caplog):
    def greet():
        return "hello"

    calls = [("stock", {"part": "bolt", "context": "now"}), ("greet", {}), ("stock", {"part": []}), ("photo", {})]
    played = asyncio.run(player(*calls).use_tools(HELLO, [shop(), greet], context="not the model's argument"))
    found, greeting, mistake, photo = results(played)
    assert (found, greeting, photo, played.answer) == ("4 now", "hello", "[image not shown]", "Done")
    assert "part" in json.loads(mistake)["error"] and played.failed_calls == 1
    assert "photo returned content of the type image" in caplog.text


def test_a_connected_client_is_shared_and_left_open_and_a_reward_ends_the_loop():
    async def play():
        async with mcp.Client(shop()) as client:
            episodes = (player(("ship", {"yes": yes})).use_tools(HELLO, [client]) for yes in (True, False))
            return [played.result for played in await asyncio.gather(*episodes)], await client.list_tools()

    rewards, listed = asyncio.run(play())
    assert rewards == [{"reward": 1.0}, {"reward": 0.0}] and len(listed.tools) == 3


def test_a_server_is_reached_by_its_url():
    async def play():
        listener = listen("127.0.0.1", 0)
        async with serving(shop().streamable_http_app(), listener):
            return await player(("stock", {"part": "nut"})).use_tools(HELLO, [f"{url_of(listener)}/mcp"])

    assert results(asyncio.run(play())) == ["3 today"]


def test_a_server_that_is_down_is_named_without_its_key():
    async def play():
        listener = listen("127.0.0.1", 0)
        url = f"{url_of(listener)}/mcp?key=secret"
        async with serving(shop().streamable_http_app(), listener):
            await player().use_tools(HELLO, [url])
        await player().use_tools(HELLO, [shop(), url])

    with pytest.raises(McpConnectionError, match=r"^the connection to the MCP server http://[\d.:]+/mcp failed: Conn"):
        asyncio.run(play())


@pytest.mark.parametrize("is_lost", [False, True])
def test_the_guides_shared_client_is_closed_by_another_task_and_its_loss_cancels_no_run(is_lost):
    """A cluster's worker calls `start` and `close` in tasks of their own."""
    guide = (Path(__file__).parents[2] / "docs/guides/agents.md").read_text()
    (example,) = re.findall(r"```python\n(class Shop.*?)```", guide, re.DOTALL)

    async def play():
        listener = listen("127.0.0.1", 0)
        exec(example, names := {"Env": object, "asyncio": asyncio, "mcp": mcp, "server": f"{url_of(listener)}/mcp"})
        env = names["Shop"]()

        def episode():
            return asyncio.create_task(player(("stock", {"part": "nut"})).use_tools(HELLO, [env.client]))

        async with AsyncExitStack() as server:
            await server.enter_async_context(serving(shop().streamable_http_app(), listener))
            await env.start(None)
            assert results(await episode()) == ["3 today"]
            if is_lost:
                await server.aclose()
                for _ in range(2):
                    with pytest.raises((mcp.MCPError, RuntimeError)):
                        await episode()
            await asyncio.create_task(env.close())
        assert is_lost or env.holder.exception() is None

    asyncio.run(play())


@pytest.mark.slow
def test_a_server_is_started_as_a_command_and_its_death_is_not_blamed_on_the_model():
    code = (
        "import os; from mcp.server import MCPServer; s = MCPServer('s'); "
        "s.tool('pid')(lambda: 'here'); s.tool('die')(lambda: os._exit(1)); s.run()"
    )
    server = mcp.StdioServerParameters(command=sys.executable, args=["-c", code])
    assert results(asyncio.run(player(("pid", {})).use_tools(HELLO, [server]))) == ["here"]
    with pytest.raises(mcp.MCPError):
        asyncio.run(player(("die", {})).use_tools(HELLO, [server]))


@pytest.mark.parametrize(
    ("tools", "message"), [(lambda: [shop(), shop()], "named stock, and so is another"), (lambda: ["x.py"], "a URL")]
)
def test_tools_that_cannot_be_offered_are_refused(tools, message):
    with pytest.raises(InputError, match=message):
        asyncio.run(player().use_tools(HELLO, tools()))


class Shipping(Env):
    def tasks(self):
        return [Task("Ship?"), Task("Ship now?"), Task("Ship " * 600)]

    async def episode(self, task, policy, rng):
        server = MCPServer("shop", log_level="CRITICAL")
        server.tool("ship")(self.ship)
        return (await policy.use_tools(task.messages, [server], required=True, max_turns=1)).result

    def ship(self, yes: bool) -> Verdict:
        return Verdict(reward=float(yes))


def test_a_model_trains_on_a_servers_tools_and_a_long_prompt_is_still_known_as_one(config_of):
    sapwood.register_env("shipping")(type("Shipping", (Shipping,), {"holdout": 0}))
    keys = ["env=null", "env.name=shipping", "loop.iterations=1", "loop.batch_size=3", "sampling.max_new_tokens=80"]
    (line,) = sapwood.train(config_of(*keys)).metrics()
    assert 0 < line["reward"] < 1 and line["logprob_gap"] < 1e-4 and line["episodes_too_long"] == 6
