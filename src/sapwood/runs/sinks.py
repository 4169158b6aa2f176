"""Copies a run's metrics to TensorBoard and Weights & Biases. The run folder remains the source of truth."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from sapwood.config.saving import saved_form
from sapwood.config.schema import Config
from sapwood.core.errors import SapwoodError
from sapwood.core.records import derive_seed
from sapwood.runs.run_folder import Run
from sapwood.system.extras import import_extra
from sapwood.system.files import write_atomically

Sink = Callable[[int, dict[str, float]], None]


@contextmanager
def copying_to_sinks(config: Config, run: Run, start: int) -> Iterator[None]:
    with ExitStack() as stack:
        if config.log.tensorboard:
            run.sinks.append(stack.enter_context(_tensorboard(run, start)))
        if config.log.wandb_project:
            run.sinks.append(stack.enter_context(_wandb(config, run)))
        stack.callback(run.sinks.clear)
        yield


@contextmanager
def _tensorboard(run: Run, start: int) -> Iterator[Sink]:
    writers = import_extra("torch.utils.tensorboard", "tensorboard")
    # Purging hides the steps that a crash left past its last checkpoint.
    with writers.SummaryWriter(run.folder / "tensorboard", purge_step=start + 1 if start else 0) as writer:

        def sink(step: int, values: dict[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield sink


@contextmanager
def _wandb(config: Config, run: Run) -> Iterator[Sink]:
    wandb = import_extra("wandb", "wandb")
    folder = run.folder.resolve()
    id_file = folder / "wandb" / f"id-{derive_seed(str(folder)):x}"  # by path, so that a copied run is a new one
    if not id_file.exists():
        write_atomically(id_file, uuid.uuid4().hex[:16])
    try:
        session = wandb.init(
            project=config.log.wandb_project,
            name=folder.name,
            id=id_file.read_text(),
            resume="allow",
            dir=folder,
            config=saved_form(config),
            # W&B's console capture and its record of the command line could both hold a secret.
            settings=wandb.Settings(console="off", x_disable_meta=True, x_disable_machine_info=True, silent=True),
        )
    except wandb.Error as error:
        raise SapwoodError(f"Weights & Biases didn't start: {error}") from error
    # W&B's built-in step may only increase, and a resumed run repeats some steps.
    session.define_metric("*", step_metric="step")
    try:
        yield lambda step, values: session.log({**values, "step": step})
    finally:
        session.finish()
