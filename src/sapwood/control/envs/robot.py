"""`serve_env`: the robot's side of `remote`. It imports only NumPy and gymnasium, so it runs in any environment."""

import hmac
import logging
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from sapwood.control.envs.driver import Driver
from sapwood.control.envs.robot_protocol import KEY_VARIABLE, PROTOCOL, Wire, encode
from sapwood.core.errors import InputError
from sapwood.net.addresses import listen

log = logging.getLogger(__name__)

HELLO_SECONDS = 2.0
IDLE_SECONDS = 3600.0
"""After this long with no request, the robot drops the connection, so that another trainer can connect."""
MAX_REQUEST_BYTES = 1 << 20


def serve_env(
    env: Any,
    *,
    key: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8115,
    control_hz: float | None = None,
    low: float | Sequence[float] | None = None,
    high: float | Sequence[float] | None = None,
    watchdog_seconds: float = 1.0,
    stop: Callable[[], None] | None = None,
    pixels: int | None = None,
    instruction_key: str | None = None,
    nested_frames: bool = False,
) -> None:
    """Serves a gymnasium environment to one trainer at a time, until it is interrupted. It all runs in this thread.

    `stop` must bring the robot to rest. By default it is the environment's own `stop`, if it has one.
    """
    if not (key := key or os.environ.get(KEY_VARIABLE, "").strip()):
        raise InputError(f"a robot needs a key. Set {KEY_VARIABLE} to the same secret here and for the trainer.")
    if not 0 < watchdog_seconds < math.inf or not (control_hz is None or 0 < control_hz < math.inf):
        raise InputError("watchdog_seconds and control_hz must be above 0")
    if stop is None and env.has_wrapper_attr("stop"):
        stop = env.get_wrapper_attr("stop")
    if stop is None:
        log.warning("This environment has no stop(), so the watchdog only refuses further steps. A robot needs one.")
    driver = Driver(env, pixels, low, high, instruction_key=instruction_key, nested_frames=nested_frames)
    robot = _Robot(driver, stop, control_hz, watchdog_seconds)
    with listen(host, port) as listener, _exiting_on_signals():
        print(f"Serving {robot.driver.spaces} at {host}:{listener.getsockname()[1]}", flush=True)
        while True:
            connection, _ = listener.accept()
            with connection, suppress(OSError):
                _serve_connection(connection, robot, key)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Unhandled, SIGTERM and SIGHUP (a terminal or SSH closing) skip every `finally`, and so the robot's `stop`."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    known = (number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP"))
    numbers = [number for number in known if in_main_thread and signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


class _Robot:
    def __init__(
        self, driver: Driver, stop: Callable[[], None] | None, control_hz: float | None, watchdog_seconds: float
    ) -> None:
        self.driver, self.control_hz, self.watchdog_seconds = driver, control_hz, watchdog_seconds
        self.is_moving = False
        self.refusal: str | None = "no episode has begun"
        """Why steps are refused until the next reset, or None if they are accepted."""
        self._stop = stop
        self._last_step = -math.inf

    def answer(self, request: dict[str, Any], wire: Wire) -> dict[str, Any]:
        match request:
            case {"op": "reset", "seed": int(seed)} if seed >= 0:
                self.is_moving = True
                observation = self.driver.reset(seed)
                self.halt()
                self.refusal = None
                return {"observation": encode(observation)}
            case {"op": "step", "actions": list(actions)}:
                return self._step(actions, wire)
            case {"op": "stop"}:
                self.halt()
                return {}
            case {"op": "render", "size": int(size)} if size > 0:
                frame = self.driver.render(size)
                return {"shape": frame.shape, **encode({"image": frame})}
        raise InputError("a request is reset with a seed, step with actions, render with a size, or stop")

    def _step(self, actions: list[Any], wire: Wire) -> dict[str, Any]:
        def wait_for_turn() -> None:
            if self.control_hz:
                time.sleep(max(0.0, self._last_step + 1 / self.control_hz - time.monotonic()))
                self._last_step = time.monotonic()
            if wire.is_closed():
                raise ConnectionError

        if self.refusal:
            raise InputError(f"{self.refusal}, so the robot needs a reset")
        chunk = np.array(actions, float)
        if chunk.shape[1:] != (self.driver.spaces.action_size,) or not np.isfinite(chunk).all():
            raise InputError(f"actions must be lists of {self.driver.spaces.action_size} finite numbers")
        self.is_moving = True
        outcome = self.driver.step(chunk, wait_for_turn)
        if outcome.terminated or outcome.truncated:
            self.halt("the episode has ended")
        return outcome._asdict() | {"observation": encode(outcome.observation)}

    def halt(self, refusal: str | None = None, *, is_alarm: bool = False) -> None:
        was_moving, self.refusal = self.is_moving, refusal or self.refusal
        if was_moving and self._stop:
            try:
                self._stop()
            except Exception as error:
                self.is_moving = False
                raise SystemExit(f"stop() failed, so the robot may still be moving: {error!r}") from error
        self.is_moving = False  # set last, so that a stop interrupted by a signal is retried
        if was_moving and is_alarm:
            log.warning("Watchdog: stopped, because %s.", refusal)


def _serve_connection(connection: socket.socket, robot: _Robot, key: str) -> None:
    """Serves one trainer's connection. However that ends, the robot is stopped afterwards."""
    wire, timeout = Wire(connection), robot.watchdog_seconds
    try:
        hello = wire.receive(HELLO_SECONDS, 4096)
        if not hmac.compare_digest(str(hello.get("key")).encode(errors="replace"), key.encode(errors="replace")):
            raise InputError(f"the key is wrong. Both sides need the same {KEY_VARIABLE}.")
        if hello.get("protocol") != PROTOCOL:
            raise InputError(f"this robot speaks protocol {PROTOCOL}")
        wire.send({"spaces": robot.driver.spaces.to_json(), "control_hz": robot.control_hz}, timeout)
        while True:
            try:
                request = wire.receive(timeout if robot.is_moving else IDLE_SECONDS, MAX_REQUEST_BYTES)
            except TimeoutError:
                if not robot.is_moving:
                    raise
                robot.halt(f"the trainer was quiet for over watchdog_seconds ({timeout:g})", is_alarm=True)
                continue
            wire.send(robot.answer(request, wire), timeout)
    except Exception as error:
        is_gone = isinstance(error, ConnectionError | TimeoutError)
        robot.halt("the trainer has gone" if is_gone else "a request failed", is_alarm=True)
        if not is_gone:
            log.warning("%s", error, exc_info=not isinstance(error, ValueError | InputError))
        wire.send({"error": str(error) if isinstance(error, InputError) else repr(error)}, timeout)
    finally:
        robot.halt("no episode has begun")
