"""A reply as OpenAI's `Response`, and as the events of its stream."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from sapwood.api.body import Json
from sapwood.api.reply_writer import Kind, ReplyWriter, arguments_of
from sapwood.api.responses_items import packed
from sapwood.api.responses_request import ResponsesRequest
from sapwood.api.responses_tools import flat_name
from sapwood.chat.turn import ToolCall
from sapwood.core.records import Sample
from sapwood.net.server import ApiError

_PARTS = {"reasoning": "reasoning_text", "content": "output_text"}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class ResponseWriter(ReplyWriter):
    def __init__(self, body: ResponsesRequest) -> None:
        super().__init__(body)
        self._body, self._numbers = body, count()
        self._tools = {
            flat_name(group.name if group else None, tool.name): (group, tool) for group, tool in body.flat_tools()
        }

    def start(self) -> Iterator[Json]:
        params = self.responder.settings(self.request)  # in training they are the run's, whatever was asked for
        self.whole = self._body.model_dump(include={"instructions", "metadata", "tools", "tool_choice"}) | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.responder.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "parallel_tool_calls": self._body.parallel_tool_calls is not False,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": False,
        }
        yield self._event("created", response=self.whole)
        yield self._event("in_progress", response=self.whole)

    def open(self, kind: Kind) -> Iterator[Json]:
        part: Json = {"type": _PARTS[kind], "text": ""}
        if kind == "reasoning":
            yield self._begin({"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": []})
        else:
            yield self._begin({"type": "message", "id": _new_id("msg"), "role": "assistant", "content": []})
            part |= {"annotations": [], "logprobs": []}
        self._item["content"].append(part)
        yield self._item_event("content_part.added", content_index=0, part=part)

    def extend(self, kind: Kind, text: str) -> Iterator[Json]:
        self._item["content"][0]["text"] += text
        yield self._text_event(kind, "delta", delta=text)

    def close(self, kind: Kind, is_cut_off: bool) -> Iterator[Json]:
        (part,) = self._item["content"]
        if kind == "reasoning" and "reasoning.encrypted_content" in self._body.include:
            self._item["encrypted_content"] = packed(part["text"])
        yield self._text_event(kind, "done", text=part["text"])
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._end("incomplete" if is_cut_off else "completed")

    def call(self, call: ToolCall) -> Iterator[Json]:
        group, tool = self._tools.get(call.name, (None, None))
        kind, key, value = "function_call", "arguments", call.arguments
        if tool and tool.type == "custom":
            text = (arguments_of(call) or {}).get("input")
            kind, key, value = "custom_tool_call", "input", text if isinstance(text, str) else call.arguments
        names = {"name": tool.name, "namespace": group.name} if group and tool else {"name": call.name}
        yield self._begin({"type": kind, "id": _new_id("fc"), "call_id": _new_id("call"), key: ""} | names)
        self._item[key] = value
        yield self._item_event(f"{kind}_{key}.delta", delta=value)
        yield self._item_event(f"{kind}_{key}.done", **{key: value}, name=names["name"])
        yield self._end("completed")

    def finish(self, sample: Sample) -> Iterator[Json]:
        read, sampled = len(self.prompt.tokens), len(sample.tokens)
        self.whole["usage"] = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": sampled,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens(sample)},
            "total_tokens": read + sampled,
        }
        self.whole["status"] = "completed"
        if sample.stop_reason == "length":
            self.whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        yield self._event(self.whole["status"], response=self.whole)

    def fail(self, error: ApiError) -> Iterator[Json]:
        """The official client raises at an event that has an `error`. Other clients wait for `response.failed`."""
        yield error.body | error.body["error"] | {"type": "error", "sequence_number": next(self._numbers)}
        self.whole |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield self._event("failed", response=self.whole)

    @property
    def _item(self) -> Json:
        item: Json = self.whole["output"][-1]
        return item

    def _begin(self, item: Json) -> Json:
        self.whole["output"].append(item | {"status": "in_progress"})
        return self._event("output_item.added", output_index=len(self.whole["output"]) - 1, item=self._item)

    def _end(self, status: str) -> Json:
        self._item["status"] = status
        return self._event("output_item.done", output_index=len(self.whole["output"]) - 1, item=self._item)

    def _text_event(self, kind: Kind, step: str, **fields: Any) -> Json:
        logprobs: Json = {"logprobs": []} if kind == "content" else {}
        return self._item_event(f"{_PARTS[kind]}.{step}", content_index=0, **fields, **logprobs)

    def _item_event(self, step: str, **fields: Any) -> Json:
        return self._event(step, item_id=self._item["id"], output_index=len(self.whole["output"]) - 1, **fields)

    def _event(self, step: str, **fields: Any) -> Json:
        return {"type": f"response.{step}", "sequence_number": next(self._numbers), **fields}
