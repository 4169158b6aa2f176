"""A recipe's warm start: a supervised run on scripted demonstrations."""

import asyncio
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from random import Random
from typing import Any

from sapwood.cli.run_display import with_progress
from sapwood.cli.terminal import err
from sapwood.commands.launch import train
from sapwood.config.schema import Config
from sapwood.core.records import Message
from sapwood.runs.run_folder import Run
from sapwood.system.files import write_atomically
from sapwood.text.envs.env import Task
from sapwood.text.groups import EnvGroupBuilder
from sapwood.text.rollout.scripted_policy import Player, ScriptedPolicy

WARM_BATCH, WARM_RATE = 8, 1e-3

Teacher = Callable[[Task, Random], Player]
Demonstration = Callable[[Task], Mapping[str, Any] | None]
"""A row of supervised data for a task, or None to show nothing for it."""


def warm_start(config: Config, teacher: Teacher, steps: int) -> Path:
    """Trains a separate supervised run, on training tasks only, beside the RL run's folder. Returns its folder."""
    return _imitate(config, steps, lambda count: asyncio.run(_played(config, teacher, count)))


def warm_start_on(config: Config, demonstration: Demonstration, steps: int) -> Path:
    """As `warm_start`, on demonstrations that are written out and not played."""

    def written(count: int) -> list[Mapping[str, Any]]:
        builder = EnvGroupBuilder.from_config(config)
        rows = [row for index in builder.training if (row := demonstration(builder.tasks[index]))]
        return Random(config.seed).sample(rows, min(count, len(rows)))

    return _imitate(config, steps, written)


def _imitate(config: Config, steps: int, rows: Callable[[int], list[Mapping[str, Any]]]) -> Path:
    assert config.output_dir is not None
    folder = config.output_dir.with_name(f"{config.output_dir.name}-warm-start")
    for run_folder in (config.output_dir, folder / "run"):
        Run(run_folder).require_empty()
    chats = rows(steps * WARM_BATCH)
    write_atomically(folder / "chats.jsonl", "".join(json.dumps(chat) + "\n" for chat in chats))
    keys = {
        "seed": config.seed,
        "output_dir": folder / "run",
        "model": config.model,
        "chat": config.chat,
        "env": {"name": "supervised", "path": folder / "chats.jsonl", "holdout": 0},
        # At a constant rate the model would copy its last few batches, and could lose moves that RL needs to try.
        "loop": {"iterations": steps, "batch_size": WARM_BATCH, "learning_rate": WARM_RATE, "lr_schedule": "linear"},
        "eval": {"every_steps": 0},
    }
    warm = Config.parse(keys)
    err.print(f"Warm start: {steps} supervised steps on {len(chats)} chats.")
    return with_progress(warm, lambda on_step: train(warm, on_step=on_step), f"To begin again, delete {folder}.").folder


async def _played(config: Config, teacher: Teacher, count: int) -> list[Mapping[str, Any]]:
    builder = EnvGroupBuilder(config.env.bind()(), batch_size=count, group_size=1, seed=config.seed)
    chats: list[list[Message]] = []
    await builder.env.start(config.scoring)
    try:
        for group in builder.training_groups(1):
            policy = ScriptedPolicy(teacher(group.task, Random(group.sampling_seeds[0])))
            await builder.env.episode(group.task, policy, Random(group.start_seed))
            chats += _final_chats(policy)
    finally:
        await builder.env.close()
    return [{"messages": chat} for chat in chats]


def _final_chats(policy: ScriptedPolicy) -> Iterator[list[Message]]:
    """Each role's chats, leaving out those that a later one continues."""
    for role in (policy, *policy.roles.values()):
        chats = [[*call.messages, {"role": "assistant", "content": call.sample.text}] for call in role.calls]
        yield from (chat for chat in chats if not any(other[: len(chat)] == chat != other for other in chats))
