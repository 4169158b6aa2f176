"""The commands that use a trained model: `export`, `chat` and `predict`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import sapwood
from sapwood.core.errors import InputError

if TYPE_CHECKING:
    from sapwood.commands.exported_model import TrainedModel

Trained = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, a checkpoint, an export, or a tinker:// path.")
]
DataDir = Annotated[Path | None, typer.Option(help="For a tinker:// path: the service's --data-dir, if it has one.")]
Step = Annotated[int | None, typer.Option(help="Which checkpoint. By default the newest.")]


def export(
    run: Trained,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole transformers model, not an adapter.")] = False,
    gguf: Annotated[bool, typer.Option("--gguf", help="Write a GGUF and a Modelfile; with --merge, both.")] = False,
    keep_dtype: Annotated[bool, typer.Option("--keep-dtype", help="Write it in the base model's dtype.")] = False,
    step: Step = None,
    data_dir: DataDir = None,
) -> None:
    """Write a PEFT adapter, a transformers folder, a GGUF or an action policy, with its prompts and a model card."""
    from sapwood.commands.export import export

    saved = _open(run, step, data_dir)
    loader = export(saved, out, merge=merge, keep_dtype=keep_dtype, gguf=gguf)
    print(f"Exported {saved.checkpoint.name}. Load it with {loader}")
    if (trained := saved.prompting).system:
        print(f"It was trained with the system message {json.dumps(trained.system)}.")
    if trained.system_template:
        print(f"Its system message was filled from each row: {json.dumps(trained.system_template)}. Send your own.")
    if options := trained.chat.template_options:
        print(f'It was trained with "chat_template_kwargs": {json.dumps(options)}.')
    if trained.thinking_budget is not None:
        print(f'It was trained with "thinking_budget": {trained.thinking_budget}.')
    if trained.choices:
        print(f'It was trained with "choices": {json.dumps(trained.choices)}. Outside Sapwood it replies freely.')
    if (card := out / "README.md").exists():
        print(f"{card} says how to use it.")


def chat(
    run: Trained,
    step: Step = None,
    system: Annotated[str | None, typer.Option(help="By default the run's env.system, if it is fixed text.")] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    max_tokens: Annotated[
        int | None, typer.Option(help="The longest reply. By default an export's own, or else 256.")
    ] = None,
    free: Annotated[bool, typer.Option("--free", help="Ignore the run's choices and stop strings.")] = False,
    data_dir: DataDir = None,
) -> None:
    """Talk to the trained model."""
    from sapwood.cli.chat import chat
    from sapwood.commands.exported_model import ExportedModel

    saved, default = _open(run, step, data_dir), sapwood.SamplingParams.max_tokens
    if isinstance(saved, ExportedModel) and (own := saved.prompting.max_tokens):
        default = max(own, default) if free else own
    params = sapwood.SamplingParams(max_tokens=default if max_tokens is None else max_tokens, temperature=temperature)
    chat(saved, system, params, free)


def predict(
    run: Trained,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The rows, in any form that env.path takes.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new .csv, .tsv, .jsonl or .parquet file.")],
    column: Annotated[str, typer.Option(metavar="NAME", help="The name of the new column.")] = "prediction",
    prompt: Annotated[str | None, typer.Option(metavar="TEMPLATE", help="In place of the run's env.prompt.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEMPLATE", help="In place of the run's env.system.")] = None,
    choice: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="In place of the run's env.choices. Repeat it for each.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply. By default the run's.")] = None,
    encoding: Annotated[str, typer.Option(help="That of FILE, if it is text.")] = "utf-8",
    split: Annotated[str, typer.Option(help="Which split, sheet or table of FILE.")] = "train",
    image_folder: Annotated[Path | None, typer.Option(help="Where the images are, if not beside FILE.")] = None,
    step: Step = None,
    data_dir: DataDir = None,
) -> None:
    """Label each row of a file with the trained model's reply. If it is stopped, run it again to go on."""
    from sapwood.cli.prediction import show_prediction
    from sapwood.cli.terminal import err
    from sapwood.commands.predict.input_file import Reading
    from sapwood.commands.predict.job import Overrides, Predict

    model, overrides = _open(run, step, data_dir), Overrides(prompt, system, tuple(choice or ()), max_tokens)
    with err.status("checking the rows"):
        job = Predict(model, file, out, overrides, Reading(encoding, split, image_folder), column)
    show_prediction(job, out)


def _open(run: str, step: int | None, data_dir: Path | None) -> "TrainedModel":
    from sapwood.commands.exported_model import ExportedModel, is_export
    from sapwood.runs.saved_model import SavedModel
    from sapwood.sdk.connection import default_data_dir
    from sapwood.service.tinker.checkpoint_store import SCHEME, CheckpointStore, TinkerPath

    if run.startswith(SCHEME):
        if step is not None:
            raise InputError(f"--step is for a run folder: a {SCHEME} path is one checkpoint")
        return CheckpointStore(data_dir or default_data_dir()).open(TinkerPath.parse(run))
    if data_dir:
        raise InputError(f"--data-dir is only for a {SCHEME} path")
    if not is_export(Path(run)):
        return SavedModel.find(run, step)
    if step is not None:
        raise InputError("--step is for a run folder: an export is one checkpoint")
    return ExportedModel.open(Path(run))
