"""The rules that diagnose a run. Each reads the recent metrics, and names a setting to change."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean, pvariance
from typing import Any, cast, get_args

from sapwood.core.records import Failure
from sapwood.core.registry import ADVANTAGES
from sapwood.core.traits import Bounds, Traits
from sapwood.runs.reports import HeldOutScores, SavedConfig, SavedLoop, StepMetrics
from sapwood.runs.run_folder import Run

MIN_STEPS, MIN_GROUPS = 5, 32
"""A rule averages over at least this many recent steps and groups, so that one odd batch raises no alarm."""
MAX_GAP_IN_FP32 = 0.05
MAX_GAP_WITH_NO_MEAN = 1.0
"""For a run folder from a release that logged only the largest gap."""
MAX_MEAN_GAP, MAX_MEAN_GAP_OF_A_CHUNK = 0.15, 0.5
"""In half precision. SmolLM2 in bf16 has 0.04 for a token, and a chunk of actions sums over many tokens."""


@dataclass(frozen=True)
class Finding:
    rule: str
    title: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} {self.advice}"


@dataclass(frozen=True)
class History:
    config: SavedConfig
    lines: list[StepMetrics]
    evaluations: list[HeldOutScores]
    since: int = 0
    """The first step with the current tasks, sampling and scoring."""
    declared: Mapping[str, Any] = field(default_factory=dict)
    """The advantage's traits. A run of an early release has none recorded, so only a built-in's are known."""
    bounds: Bounds | None = None

    @classmethod
    def of(cls, run: Run) -> "History":
        known, logged = run.provenance(), (run.metrics(), run.comparable_evaluations())
        return cls(run.saved_config(), *logged, known.latest.trained_from, known.advantage, known.bounds)

    @property
    def loop(self) -> SavedLoop:
        return self.config["loop"]

    @property
    def is_control(self) -> bool:
        return "control" in self.config

    @property
    def advantage(self) -> Traits:
        return replace(ADVANTAGES.builtin_traits(self.loop["advantage"]["name"]), **self.declared)

    @property
    def window(self) -> int:
        return min(self.loop["iterations"], max(MIN_STEPS, math.ceil(MIN_GROUPS / self.loop["batch_size"])))

    @property
    def is_long_enough(self) -> bool:
        return len(self.lines) - max(0, self.since - 1) >= self.window

    @property
    def span(self) -> str:
        last = len(self.lines)
        first = max(1, self.since, last - self.window + 1)
        return f"steps {first} to {last}" if first < last else f"step {last}"

    def values(self, name: str, end: int | None = None) -> list[float]:
        """A metric's values in the window that ends at step `end`. The latest window never reaches before `since`."""
        start = max(self.since - 1, len(self.lines) - self.window) if end is None else end - self.window
        found = (line.get(name) for line in self.lines[max(0, start) : end])
        return [cast(float, value) for value in found if value is not None]

    def mean(self, name: str) -> float:
        return fmean(self.values(name) or [0.0])


Verdict = tuple[str, str] | None
"""The evidence and the advice."""


def solved(run: History) -> Verdict:
    """Then groups have equal rewards, which is no fault."""
    if not run.bounds or not (rewards := run.values("reward")) or run.advantage.imitates:
        return None
    if run.bounds[1] - fmean(rewards) > 0.02 * (run.bounds[1] - run.bounds[0]):
        return None
    evidence = f"In {run.span}, the mean reward was {fmean(rewards):.3g}, of at most {run.bounds[1]:.3g}."
    return evidence, "Little is left to learn from them. Stop here, or add harder tasks."


def no_signal(run: History) -> Verdict:
    if run.advantage.imitates or solved(run) or not (rewards := run.values("reward")):
        return None
    explore = "the policy's noise (policy.std)" if run.is_control else "sampling.temperature"
    if run.loop["group_size"] == 1 or run.advantage.compares_group is False:
        if not run.mean("reward_std") and len({*rewards, *run.values("reward", run.window)}) == 1:
            evidence = f"In {run.span}, every episode got the reward {rewards[0]:.3g}, as at the start."
            return evidence, f"Give partial credit, start from an easier task with model.init_from, or raise {explore}."
    elif (share := run.mean("groups_constant") / (run.mean("groups") or 1)) >= 0.95:
        return (
            f"In {run.span}, {share:.0%} of groups had equal rewards, {fmean(rewards):.3g} on average.",
            f"Unless the tasks are solved, give partial credit, or raise loop.group_size or {explore}.",
        )
    if run.mean("updates"):
        return None
    return f"No update was made in {run.span}.", "Check loop.mask_cut_off and loop.advantage, and the rewards."


def one_answer(run: History) -> Verdict:
    if run.advantage.imitates or run.mean("groups") < 2 or (share := run.mean("top_reply")) < 0.97:
        return None
    advice = "Lower loop.learning_rate or raise loop.beta_kl, and see that no constant answer earns a good reward."
    if max(run.values("top_reply", 1), default=0) >= 0.97:
        advice = "It did so from the start. Reword the prompt, or raise sampling.temperature."
    return f"In {run.span}, {share:.0%} of each batch gave the same reply, whatever the task.", advice


def entropy_collapse(run: History) -> Verdict:
    name = "action_noise" if run.values("action_noise") else "entropy"  # differential entropy has no lower bound
    start = max(run.values(name, run.window), default=0.0)
    if run.advantage.imitates or solved(run) or not run.values(name):
        return None
    if (now := run.mean(name)) >= min(0.05, start / 10):
        return None
    return (
        f"{name} fell from {start:.3g} to {now:z.2g} in {run.span}, so little is being explored.",
        "Unless the tasks are solved, raise loop.entropy_coef or lower loop.learning_rate.",
    )


def runaway_kl(run: History) -> Verdict:
    kl, actions = run.mean("kl"), run.mean("length" if run.is_control else "reply_tokens")
    if run.advantage.imitates or kl <= max(5.0, 0.5 * actions, 4 * (run.loop["kl_target"] or 0)):
        return None
    return (
        f"In {run.span}, the KL from the starting model was {kl:.3g} in an episode of {actions:.0f} actions.",
        "Raise loop.beta_kl, or lower loop.learning_rate.",
    )


def cut_off(run: History) -> Verdict:
    if (share := run.mean("cut_off")) <= 0.5:
        return None
    return (
        f"In {run.span}, {share:.0%} of replies hit the length limit, and were scored unfinished.",
        f"Raise sampling.max_new_tokens from {run.config['sampling']['max_new_tokens']}, or any lower max_tokens "
        "of the environment's, or set sampling.stop.",
    )


def logprob_gap(run: History) -> Verdict:
    has_engine = "engine" in run.config
    is_exact = run.mean("float_bits") != 16 and not has_engine
    if not is_exact and (means := run.values("logprob_gap_mean")):  # rounding alone makes a few of many gaps large
        gap, amount = max(means), "an average of"
        limit = MAX_MEAN_GAP_OF_A_CHUNK if run.is_control else MAX_MEAN_GAP
    else:
        gap, amount = max(run.values("logprob_gap"), default=0.0), "up to"
        limit = MAX_GAP_IN_FP32 if is_exact else MAX_GAP_WITH_NO_MEAN
    if gap <= limit:
        return None
    advice = "Set model.dtype to float32, and if it persists, model.share_prefixes to false."
    if has_engine:
        advice = "The server at engine.url must have the weights of model.name."
    elif run.is_control:
        advice = "The class of policy.name must score an action as it was sampled: no dropout or clipping in between."
    return f"In {run.span}, they differed by {amount} {gap:.2g} in a log-prob, which is more than rounding.", advice


_FOR_FAILURE = {
    "unscored": "The reward was None or not finite. Make env.reward give a bad reply a low number.",
    "timeout": "Raise scoring.timeout_seconds, or a task app's env.timeout_seconds.",
    "too_long": "Shorten the prompts, or raise model.max_seq_length.",
    "error": "Fix env.reward or the environment. Each failed episode has its traceback under rollouts/.",
    "floored": "The app at env.url fails on these replies. Make it give them a low reward.",
}


def failing_rewards(run: History) -> Verdict:
    counts = {kind: run.mean(f"episodes_{kind}") for kind in get_args(Failure)}
    failed, played = sum(counts.values()), sum(counts.values()) + run.mean("episodes") - counts["floored"]
    if failed <= 0.2 * played:
        return None
    kind = max(counts, key=counts.__getitem__)
    return f"In {run.span}, {failed / played:.0%} of episodes failed, most as {kind}.", _FOR_FAILURE[kind]


def held_out_falls(run: History) -> Verdict:
    """The fall must last for two evaluations or end the run, clear both intervals, and undo a third of any gain."""
    scored = (x for x in run.evaluations if x["reward_low"] is not None)
    rows = [(x["global_step"], x["reward_mean"] or 0, x["reward_low"] or 0, x["reward_high"] or 0) for x in scored]
    later = rows[-1:] if rows and rows[-1][0] == run.loop["iterations"] else rows[-2:]
    if len(rows) <= len(later):
        return None
    then, best, low, _ = max(rows[: -len(later)], key=lambda row: row[1])
    if not all(mean < low and high < best and best - mean >= (best - rows[0][1]) / 3 for _, mean, _, high in later):
        return None
    step, now, *_ = rows[-1]
    before, after = run.values("reward", max(then, run.window)), run.values("reward", step)
    if not (before and after):
        return None
    noise = math.sqrt(pvariance(before) / len(before) + pvariance(after) / len(after))
    peak = max(fmean(run.values("reward", max(row[0], run.window)) or before) for row in rows if row[0] >= then)
    if fmean(after) - fmean(before) <= max(noise, peak - fmean(after)):  # or it has since lost half its gain
        return None
    return (
        f"From step {then} to {step}, the training reward rose from {fmean(before):.3g} to {fmean(after):.3g}, "
        f"and the held-out score fell from {best:.3g} to {now:.3g}.",
        "Add training tasks, or lower loop.iterations. checkpoint.keep_best keeps the best weights.",
    )


RULES: dict[Callable[[History], Verdict], str] = {
    failing_rewards: "Rewards are failing",
    logprob_gap: "Sampler and trainer disagree",
    cut_off: "Most samples are cut off",
    one_answer: "The model gives one answer",
    solved: "The training tasks are solved",
    no_signal: "There is no learning signal",
    entropy_collapse: "Entropy has collapsed",
    runaway_kl: "KL has run away",
    held_out_falls: "Training reward rises while the held-out score falls",
}
"""Causes come before what they tend to cause."""


def diagnose(run: History) -> list[Finding]:
    """What is wrong now. A fault that has passed is not reported."""
    rules = RULES if run.is_long_enough else {logprob_gap: RULES[logprob_gap]}
    return [Finding(rule.__name__, title, *verdict) for rule, title in rules.items() if (verdict := rule(run))]
