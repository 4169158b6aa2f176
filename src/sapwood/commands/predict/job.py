"""`Predict`: checks a file, labels it in batches, and writes it out with its predictions."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from sapwood.commands.exported_model import ExportedModel, TrainedModel
from sapwood.commands.predict import writers
from sapwood.commands.predict.input_file import InputFile, Reading, as_written, with_flags
from sapwood.commands.predict.journal import Journal, Prediction
from sapwood.commands.predict.labeller import Labeller
from sapwood.core.errors import InputError
from sapwood.runs.prompting import Prompting, RowTemplates
from sapwood.runs.saved_model import SavedModel
from sapwood.system.async_tasks import cancel_and_wait
from sapwood.system.files import flush_to_disk, require_writable, writing
from sapwood.system.signals import run_until_signalled
from sapwood.text.data.row import Row, column_key
from sapwood.text.data.sources import format_of

BATCH_ROWS = 512
"""Twice what the sampler runs at once, so that a long reply seldom leaves it idle. Its cache is freed after each."""


@dataclass(frozen=True)
class Overrides:
    """What to ask in place of what the model was trained with. `prompt` and `system` are templates."""

    prompt: str | None = None
    system: str | None = None
    choices: tuple[str, ...] = ()
    max_tokens: int | None = None


@dataclass
class Summary:
    rows: int
    unanswered: int = 0
    cut_off: int = 0
    first_error: str | None = None


class Predict:
    """Making one reads the whole file, so that whatever would stop the job is refused before the model loads."""

    def __init__(
        self, model: TrainedModel, source: str, out: Path, overrides: Overrides, reading: Reading, column: str
    ) -> None:
        self._out, self._prompting = out, _prompting(model, overrides)
        # That limit saves memory in training. Here it would only leave long rows without a label.
        self._model = replace(model, config=model.config.model_copy(update={"max_seq_length": None}))
        if not column.strip():
            raise InputError("--column needs a name")
        self._names = column, "probability" if column == "prediction" else f"{column}_probability", f"{column}_error"
        self.error_column = self._names[2]
        writers.require_format(out)
        self._refuse_existing()
        assert self._prompting.rows
        self._file = InputFile(source, self._prompting.rows, reading)
        self._settings = repr((self._prompting, reading.image_folder and reading.image_folder.resolve()))
        self.total, self._columns = self._survey()
        require_writable(out.parent)

    def _refuse_existing(self) -> None:
        if self._out.exists() or self._out.is_symlink():
            raise InputError(f"{self._out} already exists. Remove it, or choose another --out.")

    def _survey(self) -> tuple[int, list[str]]:
        """The number of rows, and all their columns."""
        source, total, columns = self._file.source, 0, dict[str, Any]()
        is_usable, fault = False, f"{source} has no rows"
        for place, row in self._file.rows():
            total += 1
            columns |= as_written(row)
            writers.require_fit(self._out, f"{source}, {place}", row)
            try:
                is_usable = is_usable or bool(self._file.turn(place, row))
            except InputError as error:
                fault = f"no row of {source} makes a prompt. At {place}: {with_flags(error)}" if total == 1 else fault
        if not is_usable:
            raise InputError(fault)
        added = {column_key(name) for name in self._added(has_errors=True)}
        if taken := next((name for name in columns if column_key(name) in added), None):
            raise InputError(f"{source} already has the column {taken}. Name the new ones with --column NAME.")
        return total, list(columns)

    def _added(self, has_errors: bool) -> dict[str, type]:
        text, probability, error = self._names
        columns = (text, str, True), (probability, float, self._prompting.choices), (error, str, has_errors)
        return {name: kind for name, kind, is_there in columns if is_there}

    def run(self, on_progress: Callable[[int], None]) -> Summary:
        """`on_progress` gets the number of rows done: first those of an earlier attempt, and then after each row."""
        with Journal.open(self._out, self._model.checkpoint, self._settings) as journal:
            rows = self._file.rows()
            for _ in journal.paired(rows):
                pass
            on_progress(journal.count)
            if journal.count < self.total:
                labeller = Labeller(self._model.sampler(), self._prompting)
                run_until_signalled(self._label(labeller, rows, journal, on_progress))
            summary = self._write(journal)
            journal.discard()
        return summary

    async def _label(
        self, labeller: Labeller, rows: Iterator[tuple[str, Row]], journal: Journal, on_progress: Callable[[int], None]
    ) -> None:
        async def predict(place: str, row: Row) -> Prediction:
            try:
                return await labeller.predict(self._file.turn(place, row))
            except InputError as error:
                return Prediction(None, error=with_flags(error).encode(errors="backslashreplace").decode())

        while batch := list(islice(rows, BATCH_ROWS)):
            tasks = [asyncio.create_task(predict(*pair)) for pair in batch]
            try:
                for (_, row), task in zip(batch, tasks, strict=True):
                    journal.add(row, await task)
                    on_progress(journal.count)
            finally:
                await cancel_and_wait(tasks)
            journal.flush_to_disk()
            labeller.clear_cache()

    def _write(self, journal: Journal) -> Summary:
        summary, rows, columns = Summary(journal.count), self._file.rows(), dict.fromkeys(self._columns)
        for place, row, prediction in journal.paired(rows):
            columns |= dict.fromkeys(as_written(row))
            if prediction.error:
                summary.unanswered += prediction.text is None
                summary.cut_off += prediction.text is not None
                summary.first_error = summary.first_error or f"{place}: {prediction.error}"
        if next(rows, None):
            raise InputError(f"{self._file.source} has grown while it was labelled. Run the command again.")
        added = self._added(has_errors=bool(summary.first_error))

        def records() -> Iterator[dict[str, Any]]:
            for _, row, made in journal.paired(self._file.rows()):
                values = dict(zip(self._names, (made.text, made.probability, made.error), strict=True))
                yield {**as_written(row), **{name: values[name] for name in added}}

        out, source = self._out, Path(self._file.source)
        parquet = source if source.is_file() and format_of(source) == "parquet" else None
        partial = out.with_name(f".{out.name}.partial")
        try:
            with writing(out):
                writers.write(writers.Table(records, [*columns, *added], added, parquet), partial, out.suffix.lower())
                flush_to_disk(partial)
                self._refuse_existing()
                partial.rename(out)
        finally:
            partial.unlink(missing_ok=True)
        return summary


def _prompting(model: TrainedModel, overrides: Overrides) -> Prompting:
    if isinstance(model, SavedModel) and model.policy is not None:
        raise InputError(f"{model.run.folder} holds an action policy, which can't label rows")
    trained, prompt = model.prompting, overrides.prompt
    if (rows := trained.rows) is None:
        if prompt is None:
            raise InputError(
                f"{_why_no_template(model)} To ask it one question for each row, give a template such as "
                "--prompt '{text}', and any --system and --choice that it was trained with."
            )
        rows = RowTemplates(trained.system and trained.system.replace("{", "{{").replace("}", "}}"))
    if prompt is not None:
        rows = replace(rows, prompt=prompt, is_supervised=False)
    if overrides.system is not None:
        rows = replace(rows, system=overrides.system or None, is_supervised=False)
    if overrides.choices and (len(set(overrides.choices)) < 2 or "" in overrides.choices):
        raise InputError("give --choice once for each of two or more replies, none of them empty")
    choices, cap = overrides.choices or trained.choices, overrides.max_tokens or trained.max_tokens
    return replace(trained, rows=rows, choices=choices, max_tokens=cap)


def _why_no_template(model: TrainedModel) -> str:
    if isinstance(model, ExportedModel) and model.record is None:
        return (
            f"{model.checkpoint} doesn't hold its prompt, as exports of earlier releases don't. Export its run again."
        )
    return (
        "this model's prompts were made by code, as an agent's or a task app's are, which predict doesn't run: it "
        "knows those of the dataset and supervised environments."
    )
