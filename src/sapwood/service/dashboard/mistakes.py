"""What a run gets wrong on its held-out tasks: the results by class or instruction, and the unsolved tasks."""

from dataclasses import asdict
from functools import lru_cache

from sapwood.runs.account import Account
from sapwood.runs.class_tables import share
from sapwood.runs.classes import ClassResult, Confusion
from sapwood.runs.instructions import figures, measure_of
from sapwood.runs.run_folder import Run
from sapwood.runs.unsolved import Unsolved
from sapwood.service.dashboard.episodes import Json
from sapwood.service.dashboard.overview import Version, account_at


def mistakes(run: Run, max_unsolved: int | None = None) -> Json:
    return _mistakes(Version.of(run), max_unsolved)


@lru_cache(maxsize=4)
def _mistakes(version: Version, max_unsolved: int | None) -> Json:
    account = account_at(version)
    shown: Json = {"classes": _classes(account), "instructions": _instructions(account), "unsolved": None}
    if unsolved := Unsolved.of(Run(version.folder), account):
        tasks = [{"task": task, **asdict(text)} for task, text in unsolved.tasks.items()]
        about = {"headline": unsolved.headline, "step": unsolved.text_step, "total": len(tasks)}
        shown["unsolved"] = about | {"tasks": tasks[:max_unsolved]}
    return shown


def _classes(account: Account) -> Json | None:
    """The worst class comes first. Each list of figures or matrices has the first evaluation's, then the latest's."""
    if not (confusions := account.confusions):
        return None
    after, before = confusions
    ends = [(row["global_step"], x) for row, x in ((account.first, before), (account.latest, after)) if row and x]
    by_name = [{result.name: result for result in confusion.results} for _, confusion in ends]
    names = list(by_name[-1] | by_name[0])
    rows = [_row(result, [each.get(result.name) for each in by_name]) for result in after.results if result.tasks]
    matrices = [{"step": step, "cells": _cells(confusion, names)} for step, confusion in ends]
    return {"names": names, "rows": rows, "matrices": matrices, "left_out": after.left_out}


def _instructions(account: Account) -> Json | None:
    after, before = account.instructions
    if not after:
        return None
    steps = [row["global_step"] for row in (account.first if before else None, account.latest) if row]
    pairs = zip(after, figures(after, before), strict=True)
    rows = [{"instruction": x.instruction, "episodes": x.episodes, "figures": ends} for x, ends in pairs]
    return {"measure": measure_of(after), "steps": steps, "rows": rows}


def _row(result: ClassResult, ends: list[ClassResult | None]) -> Json:
    return {
        "name": result.name,
        "tasks": result.tasks,
        "recall": [share(end.recall if end else None) for end in ends],
        "precision": [share(end.precision if end else None) for end in ends],
        "mistaken_for": result.mistaken_for and list(result.mistaken_for),
    }


def _cells(confusion: Confusion, names: list[str]) -> list[list[int]]:
    place = {name: index for index, name in enumerate(names)}
    return [[place[answer], place[reply], count] for (answer, reply), count in confusion.counts.items()]
