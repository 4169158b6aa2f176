"""A reply as Anthropic's `Message`, and as the events of its stream."""

import json
import secrets
from collections.abc import Iterator

from sapwood.api.body import Json
from sapwood.api.messages_request import INVALID_INPUT
from sapwood.api.reply_writer import Kind, ReplyWriter, arguments_of
from sapwood.chat.turn import ToolCall
from sapwood.core.records import Sample
from sapwood.net.server import ApiError

_SIGNATURE = "unsigned"
"""Nothing checks it, but some clients don't send back a thinking block whose signature is empty."""
_BLOCKS = {"reasoning": "thinking", "content": "text"}


class MessageWriter(ReplyWriter):
    def start(self) -> Iterator[Json]:
        self.whole = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.responder.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(self.prompt.tokens), "output_tokens": 0},
        }
        yield {"type": "message_start", "message": self.whole}

    def open(self, kind: Kind) -> Iterator[Json]:
        name = _BLOCKS[kind]
        yield self._begin({"type": name, name: ""} | ({"signature": ""} if kind == "reasoning" else {}))

    def extend(self, kind: Kind, text: str) -> Iterator[Json]:
        name = _BLOCKS[kind]
        self.whole["content"][-1][name] += text
        yield self._event("delta", delta={"type": f"{name}_delta", name: text})

    def close(self, kind: Kind, is_cut_off: bool) -> Iterator[Json]:
        if kind == "reasoning":
            self.whole["content"][-1]["signature"] = _SIGNATURE
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")

    def call(self, call: ToolCall) -> Iterator[Json]:
        yield self._begin({"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": call.name, "input": {}})
        arguments = arguments_of(call)
        self.whole["content"][-1]["input"] = given = {INVALID_INPUT: call.arguments} if arguments is None else arguments
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": json.dumps(given)})
        yield self._event("stop")

    def finish(self, sample: Sample) -> Iterator[Json]:
        ending = self._ending(sample)
        details = {"thinking_tokens": self.reasoning_tokens(sample)}
        self.whole["usage"] |= {"output_tokens": len(sample.tokens), "output_tokens_details": details}
        self.whole |= ending
        yield {"type": "message_delta", "delta": ending, "usage": self.whole["usage"]}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body

    def _ending(self, sample: Sample) -> Json:
        if sample.stop_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self.whole["content"][-1]["type"] == "tool_use":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        cut = self.responder.template.decode(sample.tokens)[len(sample.text) :]
        stop = next((stop for stop in self.request.stop if cut.startswith(stop)), None)
        return {"stop_reason": "stop_sequence" if stop else "end_turn", "stop_sequence": stop}

    def _begin(self, block: Json) -> Json:
        self.whole["content"].append(block)
        return self._event("start", content_block=block)

    def _event(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self.whole["content"]) - 1, **fields}
