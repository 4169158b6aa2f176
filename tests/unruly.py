"""An environment that runs the statements that a test gives it, in one episode or at some other point of a run."""

import argparse
import asyncio
import ctypes
import multiprocessing
import os
import re
import sys
import threading
import time
from pathlib import Path

import sapwood
from sapwood.core.score import Score

NAMES = Score, argparse, ctypes, multiprocessing, os, re, sys, threading, time
"""For those statements."""


def unruly(code, **options):
    return {"name": f"{Path(__file__)}:Unruly", "code": code, **options}


async def soon(function, *arguments):
    return function(*arguments)


async def deaf():
    while True:
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            continue


async def use(policy, tool, **options):
    """The model is made to call `tool`."""
    policy.params = sapwood.SamplingParams(max_tokens=200)
    named = sapwood.tool("t", parameters={"type": "object", "properties": {}, "additionalProperties": False})(tool)
    chat = [{"role": "user", "content": "Go"}]
    return await policy.use_tools(chat, [named], required=True, parallel=False, max_turns=1, **options)


class Unruly(sapwood.Env):
    """`where` is `tasks`, `start`, `close`, `all` episodes, or the number of the one episode that runs `code`."""

    holdout = 0

    def __init__(self, code: str, where: int | str = 5, in_lockstep: bool = True):
        self.code, self.where, self.in_lockstep, self.begun = code, where, in_lockstep, 0
        self.lock = asyncio.Lock()

    def tasks(self):
        if self.where == "tasks":
            exec(self.code)
        return [sapwood.Task(f"Question {i}?") for i in range(4)]

    async def start(self, scoring):
        await self.misbehave("start")

    async def close(self):
        await self.misbehave("close")

    async def episode(self, task, policy, rng):
        self.begun = number = self.begun + 1
        reply = await policy.chat(task.messages, choices=["y", "n"])
        result = await self.misbehave(number, policy) or await self.misbehave("all", policy)
        return result or float(reply.text == "n")

    async def misbehave(self, place, policy=None):
        if place != self.where:
            return None
        lines, names = self.code.replace("\n", "\n "), {}
        exec(f"async def act(self, policy, ask):\n {lines}", globals(), names)
        return await names["act"](self, policy, lambda: policy.chat([{"role": "user", "content": "?"}], max_tokens=1))
