"""The `remote` environment: robots, or simulators in other Python environments, each at its own address."""

from __future__ import annotations

import math
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat

from sapwood.config.permissions import permit_host, permit_variable
from sapwood.control.envs.batched_env import BatchedEnv, Observations, Steps
from sapwood.control.envs.robot_protocol import KEY_VARIABLE, PROTOCOL, Wire, decode
from sapwood.control.envs.spaces import Spaces
from sapwood.control.envs.vector_env import RowsInfo, RowsStep, VectorEnv
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.traits import Traits
from sapwood.net.keys import load_env_file, setting

if TYPE_CHECKING:
    from torch import Tensor


MAX_REPLY_BYTES = 1 << 26


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    raise InputError("a robot's address is written like localhost:8115")


def _checked(addresses: tuple[str, ...]) -> tuple[str, ...]:
    permit_variable(KEY_VARIABLE)
    for address in addresses:
        permit_host(_host_and_port(address)[0])
    if len(set(addresses)) < len(addresses):
        raise InputError("an address serves one environment, so it can be given only once")
    return addresses


Addresses = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    AfterValidator(_checked),
]


@Traits(single_process_option="address")
class RemoteEnv(VectorEnv):
    is_repeatable = False
    has_own_timeout = True

    def __init__(self, *, address: Addresses, timeout_seconds: PositiveFloat = 60.0) -> None:
        super().__init__()
        load_env_file()
        self._addresses, self._timeout = address, timeout_seconds
        self._moved: list[int] = []

    def open(self, count: int, renders: bool) -> None:
        if not (key := setting(KEY_VARIABLE)):
            raise InputError(f"set {KEY_VARIABLE} to the key that the robot was started with")
        for address in self._addresses[:count]:
            self.links.append(_RobotLink(address, key, self._timeout))
        self.connect()

    def reset(self, seeds: Mapping[int, int]) -> Observations:
        """Stops every robot first: a reset may be slow, and the others must not keep moving meanwhile."""
        self.call("stop", dict.fromkeys(self.links, ()))
        return super().reset(seeds)

    def step(self, actions: Tensor, lengths: list[int]) -> Steps:
        """Stops robots whose episodes the trainer has ended, at a success or a step limit, since they can't tell."""
        self.call("stop", {self.links[row]: () for row in self._moved if not lengths[row]})
        self._moved = [row for row, length in enumerate(lengths) if length]
        return super().step(actions, lengths)

    expert_actions = BatchedEnv.expert_actions

    def pause(self) -> None:
        for link in self.links:
            with suppress(SapwoodError):  # its own watchdog has stopped a robot that can't be reached
                link.send("stop")
                link.recv()


class _RobotLink:
    def __init__(self, address: str, key: str, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        try:
            self._wire = Wire(socket.create_connection(_host_and_port(address), timeout))
        except OSError as error:
            raise InputError(f"can't reach the robot at {address}: {error.strerror or error}") from None
        try:
            with self._closing_on_error():
                self._wire.send({"protocol": PROTOCOL, "key": key}, timeout)
                self._spaces = Spaces.from_json(self._reply()["spaces"])
        except SapwoodError as error:
            raise InputError(str(error)) from None
        frame_bytes = sum(math.prod(self._spaces.observations[camera]) for camera in self._spaces.cameras)
        if frame_bytes * 4 / 3 > MAX_REPLY_BYTES:  # as Base64
            self.close()
            raise InputError(
                f"the robot at {address} gives {self._spaces}. A reply has at most {MAX_REPLY_BYTES >> 20} MiB, so "
                "it needs smaller or fewer frames."
            )

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """Closes the connection on any error, which stops the robot."""
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SapwoodError) as error:
            self.close()
            if isinstance(error, TimeoutError):
                fault = f"has not replied in {self._timeout:g} s (env.timeout_seconds). Another trainer may have it."
            elif isinstance(error, SapwoodError):
                fault = f"refused: {error}"
            else:
                fault = f"{'has gone' if isinstance(error, OSError) else 'sent a malformed reply'}: {error!r}"
            raise SapwoodError(f"the robot at {self._address} {fault}") from None

    def _reply(self) -> dict[str, Any]:
        reply = self._wire.receive(self._timeout, MAX_REPLY_BYTES)
        if "error" in reply:
            raise SapwoodError(str(reply["error"]))
        return reply

    def send(self, method: str, *arguments: Any) -> None:
        self._method, fields = method, {}
        match method, arguments:
            case "describe", _:
                return
            case "reset", [seeds]:
                fields = {"seed": seeds[0]}
            case "step", [actions, lengths]:
                fields = {"actions": actions[0, : lengths[0]].tolist()}
            case "render", [_, size]:
                fields = {"size": size}
        with self._closing_on_error():
            self._wire.send({"op": method, **fields}, self._timeout)

    def recv(self) -> Any:
        if self._method == "describe":
            return RowsInfo(self._spaces, 1, is_repeatable=False)
        with self._closing_on_error():
            return self._read(self._reply())

    def _read(self, reply: dict[str, Any]) -> Any:
        if self._method == "stop":
            return None
        if self._method == "render":
            return decode(reply, Spaces({"image": tuple(reply["shape"])}, (0,), (0,)))["image"]
        observations = {name: part[None] for name, part in decode(reply["observation"], self._spaces).items()}
        if self._method == "reset":
            return observations
        if (steps := int(reply["steps"])) < 1:
            raise ValueError("steps must be at least 1")
        flags = reply["terminated"], reply["truncated"], reply.get("success"), reply.get("success_now")
        table = np.array([[float(reply["reward"]), steps, *map(bool, flags)]])
        return RowsStep(observations, table, reply.get("success") is not None)

    def close(self) -> None:
        self._wire.close()
