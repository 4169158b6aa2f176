"""The messages of the `remote` protocol: a line of JSON each, over TCP. docs/guides/robots.md describes them."""

import base64
import json
import socket
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.control.envs.driver import Arrays
from sapwood.control.envs.spaces import Spaces, decode_instructions, encode_instruction, is_camera

PROTOCOL = 1
KEY_VARIABLE = "SAPWOOD_ROBOT_KEY"


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._received = bytearray()

    def send(self, message: Mapping[str, Any], seconds: float) -> None:
        self._connection.settimeout(seconds)
        self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, seconds: float, max_bytes: int) -> dict[str, Any]:
        """The timeout covers the whole line, so a slow trickle times out too. Partial data is kept for a retry."""
        deadline, searched = time.monotonic() + seconds, 0
        while (end := self._received.find(b"\n", searched)) < 0:
            if (searched := len(self._received)) > max_bytes:
                raise ValueError(f"a message is over {max_bytes} bytes")
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            self._connection.settimeout(left)
            self._received += self._recv_bytes()
        line, self._received = self._received[:end], self._received[end + 1 :]
        try:
            message = json.loads(line)
        except RecursionError:
            message = None
        if not isinstance(message, dict):
            raise ValueError("a message must be a JSON object")
        return message

    def _recv_bytes(self) -> bytes:
        if part := self._connection.recv(1 << 16):
            return part
        raise ConnectionError("the other side closed the connection")

    def is_closed(self) -> bool:
        """Whether the peer has closed the connection. It doesn't block."""
        self._connection.settimeout(0)
        try:
            self._received += self._recv_bytes()
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return False

    def close(self) -> None:
        self._connection.close()


def encode(observation: Arrays) -> dict[str, Any]:
    def field(name: str, part: NDArray[Any]) -> Any:
        if name == "instruction":
            return decode_instructions(part[None])[0]
        return base64.b64encode(part.tobytes()).decode() if is_camera(name) else part.tolist()

    return {name: field(name, part) for name, part in observation.items()}


def decode(observation: Mapping[str, Any], spaces: Spaces) -> Arrays:
    def array(name: str, field: Any) -> NDArray[Any]:
        if name == "instruction":
            return encode_instruction(field)
        return np.frombuffer(base64.b64decode(field), np.uint8) if is_camera(name) else np.array(field, np.float32)

    return {name: array(name, observation[name]).reshape(shape) for name, shape in spaces.observations.items()}
