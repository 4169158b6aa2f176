"""The faults. Each strikes while a host is in the middle of its share of a step."""

import re
import sys
import time
from dataclasses import dataclass

from claims import require

PATIENCE_SECONDS = 900
"""Half of `cluster.timeout_seconds`, so a run that recovers only by that timeout fails."""


@dataclass(frozen=True)
class Fault:
    host: str
    seconds: int | None
    """How long the partition lasts. None if the host is lost for good."""

    @classmethod
    def parse(cls, text):
        if not (match := re.fullmatch(r"(actor|rollout):(?:lost|(\d+))", text)):
            sys.exit(f"Write a fault like rollout:30 or actor:lost, not {text}")
        return cls(match[1], match[2] and int(match[2]))


def wait_for(event, has_happened, driver):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not has_happened():
        if driver.poll() is not None and not has_happened():
            sys.exit(f"FAILED: sapwood train ended with status {driver.returncode} before {event}")
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: waited {PATIENCE_SECONDS} s for {event}")
        time.sleep(0.1)


class Pause:
    """Holds the user's code on one host when it reaches a point that task.py names."""

    def __init__(self, host, point):
        self._event = f"{host.name} reached {point}"
        self._request, self._answer = (host.disk / "tmp" / f"{word}-{point}" for word in ("pause", "paused"))
        self._answer.unlink(missing_ok=True)
        self._request.touch()

    def wait(self, driver):
        wait_for(self._event, self._answer.exists, driver)

    def release(self):
        self._request.unlink()


class Injection:
    """A fault that is due at `step`. It is made before the run starts, so that the run can't get ahead of it."""

    def __init__(self, fault, step, hosts):
        self._fault, self._step, self._host = fault, step, hosts[fault.host]
        self._pause = Pause(hosts["rollout" if fault.host == "rollout" else "head"], f"reward-{step}")

    def strike(self, driver, run):
        host, step, pause = self._host, self._step, self._pause
        pause.wait(driver)
        if self._fault.host == "actor":  # a loss doesn't know its step, but this step's reward comes just before it
            sampling, pause = pause, Pause(host, "loss")
            sampling.release()
            pause.wait(driver)
        place = f"{'update' if self._fault.host == 'actor' else 'batch'} of step {step}"
        if self._fault.seconds is None:
            host.power_off()
            require(len(run.metrics()) < step, f"the {host.name} host was lost in the {place}")
            return
        host.disconnect()
        sent = host.packets_sent()
        pause.release()
        time.sleep(self._fault.seconds)
        dropped, is_held_up = host.packets_sent() - sent, len(run.metrics()) < step
        host.reconnect()
        claim = f"the {host.name} host was cut off for {self._fault.seconds} s in the {place}"
        outcome = "the step waited" if is_held_up else "the run went on without it"
        require(dropped > 0, f"{claim}: {dropped} of its packets were dropped, and {outcome}")
        if not is_held_up:
            require("has died" in driver.log.read_text(), "the run noticed the loss")
