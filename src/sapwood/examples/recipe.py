"""What the recipes share: their flags, and a run through the usual loop."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from functools import partial
from typing import Any, TypedDict, Unpack

from sapwood.cli.process import as_command
from sapwood.cli.run_display import show_training
from sapwood.commands.launch import train
from sapwood.config.loading import load_config, unused_run_folder
from sapwood.config.schema import Config
from sapwood.core.errors import InputError
from sapwood.examples.warm_start import Demonstration, Teacher, warm_start, warm_start_on
from sapwood.runs.run_folder import Run

FLAGS: dict[str, tuple[str, type, str]] = {
    "iterations": ("loop.iterations", int, "steps"),
    "batch_size": ("loop.batch_size", int, "tasks per step"),
    "group_size": ("loop.group_size", int, "episodes of each task"),
    "beta_kl": ("loop.beta_kl", float, "the weight of the KL penalty"),
    "lr": ("loop.learning_rate", float, "the learning rate"),
    "seed": ("seed", int, "seeds LoRA initialisation, task order and sampling"),
    "model": ("model.name", str, "a hub id or a folder"),
    "output_dir": ("output_dir", str, "the folder to write to"),
}


class _Defaults(TypedDict, total=False):
    iterations: int
    batch_size: int
    group_size: int
    beta_kl: float
    lr: float
    seed: int
    model: str


def flags(about: str | None, warm_steps: int | None = None, **defaults: Unpack[_Defaults]) -> ArgumentParser:
    """A parser of the shared flags, with the recipe's `defaults`. `warm_steps` adds the warm start's flag."""
    parser = ArgumentParser(description=about)
    for name, (_, kind, meaning) in FLAGS.items():
        default = f" (default {defaults.get(name)})" if name in defaults else ""
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=kind, default=defaults.get(name), help=meaning + default
        )
    if warm_steps is not None:
        meaning = f"supervised steps on scripted demonstrations, before RL (default {warm_steps})"
        parser.add_argument("--warm-steps", type=int, default=warm_steps, help=meaning)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="any other key of the config")
    return parser


def configure(name: str, options: Namespace, own: Mapping[str, Any]) -> Config:
    """Builds the config. It evaluates only before and after training, unless `own` or an override says otherwise."""
    given = {key: value for flag, (key, _, _) in FLAGS.items() if (value := getattr(options, flag)) is not None}
    usual = {"output_dir": str(unused_run_folder(name)), "eval": {"every_steps": 1_000_000}}
    return load_config(usual, [own, given, *options.overrides])


def checked(options: Namespace) -> Namespace:
    """Validates the flags and the output folder for a recipe that has no config."""
    if options.overrides:
        raise InputError(f"this recipe has no config for {options.overrides[0]} to change")
    configure("", options, {"env": "arithmetic"})
    if options.output_dir:
        Run(options.output_dir).require_empty()
    return options


def run(
    name: str,
    options: Namespace,
    own: Mapping[str, Any],
    teacher: Teacher | None = None,
    demonstration: Demonstration | None = None,
) -> None:
    with as_command():
        config = configure(name, options, own)
        warm = partial(warm_start, config, teacher) if teacher else None
        warm = partial(warm_start_on, config, demonstration) if demonstration else warm
        if warm and options.warm_steps < 0:
            raise InputError(f"--warm-steps must be 0 or more, not {options.warm_steps}")
        if warm and options.warm_steps:
            start = warm(options.warm_steps)
            config = config.model_copy(update={"model": config.model.model_copy(update={"init_from": start})})
        show_training(config, lambda on_step: train(config, on_step=on_step))
