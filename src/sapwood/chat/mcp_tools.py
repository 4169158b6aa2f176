"""An MCP server's tools, as `Tool`s for the tool loop."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache, partial
from typing import Any

from sapwood.chat.tools import Tool
from sapwood.core.errors import InputError, SapwoodError
from sapwood.net.addresses import shown_url
from sapwood.system.extras import import_extra

log = logging.getLogger(__name__)

McpServer = Any
"""A connected `mcp.Client`, or what one is made from: a URL, `StdioServerParameters` or a server in this process."""
_INVALID_PARAMS = -32602
"""JSON-RPC's code for arguments that don't fit, which is the model's mistake. Any other error fails the episode."""


class _McpTool(Tool):
    def keywords(self, arguments: Any, context: Any) -> dict[str, Any]:
        """The server checks them against its own schema."""
        if not isinstance(arguments, dict):
            raise InputError("the arguments must be a JSON object")
        return {"arguments": arguments}


@asynccontextmanager
async def opened(given: Sequence[Any]) -> AsyncIterator[list[Tool]]:
    """Each function's tool and each server's tools. A server is connected for this block, unless it is a `Client`."""
    failure = None
    async with AsyncExitStack() as connections:
        try:
            tools = []
            for each in given:
                tools += await _tools_of(each, connections) if _is_server(each) else [Tool.of(each)]
            names = Counter(tool.name for tool in tools)
            for tool in (tool for tool in tools if isinstance(tool, _McpTool) and names[tool.name] > 1):
                raise InputError(f"an MCP server's tool is named {tool.name}, and so is another tool")
            yield tools
        except Exception as error:  # a connection would wrap it in an ExceptionGroup
            failure = error
    if failure:
        raise failure


def _is_server(given: Any) -> bool:
    is_url = isinstance(given, str) and given.startswith(("http://", "https://"))
    if is_url or any(kind.__module__.partition(".")[0] == "mcp" for kind in type(given).__mro__):
        return True
    if not callable(given):
        raise InputError(
            f"a tool is a function, or an MCP server as a URL, StdioServerParameters or mcp.Client, not {given!r:.60}"
        )
    return False


async def _tools_of(server: Any, connections: AsyncExitStack) -> list[Tool]:
    mcp = import_extra("mcp", "mcp")
    client = server if isinstance(server, mcp.Client) else await connections.enter_async_context(_connected(server))
    listed, page = [], await client.list_tools()
    while page.next_cursor:
        listed += page.tools
        page = await client.list_tools(cursor=page.next_cursor)
    return [
        _McpTool(tool.name, tool.description or "", tool.input_schema, partial(_call, client, tool.name))
        for tool in (*listed, *page.tools)
    ]


class McpConnectionError(SapwoodError):
    """It fails the episode, and is not shown to the model."""


@asynccontextmanager
async def _connected(server: Any) -> AsyncIterator[Any]:
    """The client reports a failure inside nested exception groups, which name neither the server nor the cause."""
    try:
        async with import_extra("mcp", "mcp").Client(server) as client:
            yield client
    except ExceptionGroup as group:
        cause: Exception = group
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        if isinstance(cause, McpConnectionError):  # another server's
            raise cause from None
        name = shown_url(server) if isinstance(server, str) else getattr(server, "command", type(server).__name__)
        raise McpConnectionError(f"the connection to the MCP server {name} failed: {cause!r}") from None


async def _call(client: Any, name: str, arguments: dict[str, Any]) -> Any:
    try:
        result = await client.call_tool(name, arguments)
    except import_extra("mcp", "mcp").MCPError as error:
        if error.code != _INVALID_PARAMS:
            raise
        raise InputError(error.message) from None
    text, structured = "\n".join(_text_of(name, block) for block in result.content), result.structured_content
    if result.is_error:
        raise InputError(text)
    has_reward = isinstance(structured, dict) and "reward" in structured
    return structured if structured is not None and (has_reward or not text) else text


def _text_of(tool: str, block: Any) -> str:
    if (text := getattr(getattr(block, "resource", block), "text", None)) is not None:
        return text
    if block.type == "resource_link":
        return str(block.uri)
    _warn_once(tool, block.type)
    return f"[{block.type} not shown]"


@cache
def _warn_once(tool: str, kind: str) -> None:
    log.warning("The MCP tool %s returned content of the type %s. The model is shown only text.", tool, kind)
