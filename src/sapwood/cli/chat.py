"""The `chat` command: a conversation with a trained model, a line at a time."""

import asyncio
import sys
from dataclasses import replace

from sapwood.chat.turn import Turn
from sapwood.cli.terminal import err, out, short_path
from sapwood.commands.exported_model import TrainedModel
from sapwood.core.errors import PromptTooLongError
from sapwood.core.records import Message, SamplingParams


def chat(saved: TrainedModel, system: str | None, params: SamplingParams, free: bool) -> None:
    """Runs the chat loop. Unless `free`, replies are constrained by the run's `choices` and stop strings."""
    sampler, trained = saved.sampler(), saved.prompting
    choices, params = (None, params) if free else (trained.choices, replace(params, stop=trained.stops or None))
    system = trained.system if system is None else system
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    template, messages = trained.template(sampler.model), opening
    err.print(f"Talking to {short_path(saved.checkpoint)}. /new starts over, and Ctrl-D quits.")
    if system is None and trained.system_template:
        err.print("Its system message was filled from each row, so there is none here. Give one with --system.")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line == "/new":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                prompt = template.prepare(Turn(asked, choices=choices))
                (reply,) = asyncio.run(sampler.sample(prompt.tokens, 1, prompt.constrain(params)))
            except PromptTooLongError as error:
                err.print(f"error: {error}. Type /new to start over.")
                continue
            text = prompt.reader.completion(reply.text)
            out.print(text, soft_wrap=True)
            messages = [*asked, {"role": "assistant", "content": text}]
