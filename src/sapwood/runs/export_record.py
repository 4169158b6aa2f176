"""`sapwood.json`: all that an export holds besides its weights. Exports of the first releases have none."""

import json
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import TypeAdapter

from sapwood.config.loading import map_text
from sapwood.core.errors import InputError
from sapwood.runs.account import Account
from sapwood.runs.checkpoints import step_of
from sapwood.runs.held_out import inline_rewards, offline_scores
from sapwood.runs.intervals import Gain, paired_gain
from sapwood.runs.local_paths import PathShortener, is_task_text
from sapwood.runs.metrics import RewardsByTask
from sapwood.runs.prompting import Prompting
from sapwood.runs.run_folder import Run
from sapwood.runs.saved_model import SavedModel
from sapwood.runs.stored import read_record
from sapwood.system.format_version import with_version
from sapwood.system.secrets import HIDDEN, json_without_secrets, remember_secrets_in

log = logging.getLogger(__name__)

RECORD_FILE = "sapwood.json"
_MACHINE_SECTIONS = ("output_dir", "cluster", "engine", "log", "rollouts", "checkpoint")
"""They name hosts, folders and accounts, and say nothing of the model."""
_URL = re.compile(r"(?<![\w+.-])(?!hf://)([a-z][\w+.-]*://)[^\s\"']+", re.I)
_ADDRESS_KEY = re.compile(r"(host|address)$")


@dataclass(frozen=True)
class HeldOutScore:
    step: int
    episodes: int
    """Those that got a reward."""
    mean: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Training:
    """Where the weights came from, with no secret, address or local path in it."""

    step: int | None = None
    config: dict[str, Any] | None = None
    score: HeldOutScore | None = None
    """That of the exported checkpoint."""
    start: HeldOutScore | None = None
    """That of step 0, under the same conditions."""
    gain: Gain | None = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, saved: SavedModel) -> Self:
        run, step = saved.run, step_of(saved.checkpoint)
        if step is None or not run.exists():  # a Tinker checkpoint has no config
            return cls(step)
        config = dict(run.saved_config())
        paths = PathShortener(str(config.get("output_dir", "")))
        public = _public(config, paths)
        try:
            account = Account.of(run)
            rows = {row["global_step"]: row for row in account.scores if row["reward_mean"] is not None}
            by_task = {at: _rewards(run, account, at) for at in (0, step) if at in rows}
        except InputError as error:
            log.warning("The model card has no held-out result: %s", error)
            return cls(step, public)
        notes = [paths.in_message(note) for note in _notes(account, step, by_task.get(step))]
        scores = {
            at: HeldOutScore(at, row["episodes"], row["reward_mean"], row["reward_low"], row["reward_high"])
            for at, row in rows.items()
        }
        if not step or {0, step} - scores.keys():
            return cls(step, public, scores.get(step), notes=notes)
        gain = paired_gain(by_task[0].rewards, by_task[step].rewards, account.provenance.bounds)
        return cls(step, public, scores[step], scores[0], gain, notes)


@dataclass(frozen=True)
class ExportRecord:
    prompting: Prompting | None
    """None for an action policy."""
    base_model: str | None = None
    """A hub id, or the last part of a folder's path after `…/`."""
    base_quantization: Literal["nf4"] | None = None
    """How the base was loaded in training. An adapter needs that, and a merge already has the rounded weights."""
    training: Training = field(default_factory=Training)

    @classmethod
    def of(cls, saved: SavedModel) -> Self:
        if saved.policy is not None:
            return cls(None, training=Training.of(saved))
        return cls(saved.prompting, public_name(saved.config.name), saved.config.quantization, Training.of(saved))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        return read_record(folder / RECORD_FILE, cls)

    def write(self, folder: Path) -> None:
        fields = with_version(TypeAdapter(type(self)).dump_python(self, mode="json"))
        (folder / RECORD_FILE).write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", "utf-8")


def public_name(model: str) -> str:
    return f"…/{Path(model).name}" if Path(model).is_absolute() else model


def _public(config: dict[str, Any], paths: PathShortener) -> dict[str, Any]:
    def shown(key: str, text: str) -> str:
        if is_task_text(key):
            return text
        if key in ("model.name", "teacher.name"):
            return public_name(text)
        return HIDDEN if _ADDRESS_KEY.search(key) else _URL.sub(rf"\1{HIDDEN}", paths.in_setting(key, text))

    remember_secrets_in(config)  # a saved config keeps those that only their place gives away, as in a header
    kept = {key: value for key, value in config.items() if key not in _MACHINE_SECTIONS}
    if config["env"].get("command"):  # any of a program's arguments may be a key or a host
        kept["env"] = config["env"] | {"command": HIDDEN}
    return dict(json.loads(json_without_secrets(map_text(kept, shown))))


def _rewards(run: Run, account: Account, step: int) -> RewardsByTask:
    if step not in account.offline:
        return inline_rewards(run, step)
    conditions = account.provenance.latest.conditions
    found = (x for x in reversed(offline_scores(run)) if step in x.steps and not x.conditions.differences(conditions))
    return next(found).steps[step].scored


def _notes(account: Account, step: int, scored: RewardsByTask | None) -> list[str]:
    """What a reader must know in order not to misread this step's score."""
    notes = [f"{each.text}. The config and the prompts here are the later ones." for each in account.breaks[-1:]]
    row = next((row for row in account.scores if row["global_step"] == step), None)
    if not (scored and row):
        return notes
    if (unscored := scored.episodes - row["episodes"]) > 0:
        notes.append(f"{unscored} more of this step's episodes got no reward, and are not in its mean.")
    if 0 < step < account.step:
        notes.append(
            f"The run went on to step {account.step}. If this step was picked by its held-out score, that score is "
            "too high."
        )
    return [*notes, leak] if (leak := account.provenance.leak) else notes
