"""The rules that diagnose a run. Each reads the recent metrics, and names a setting to change."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, pvariance
from typing import get_args

from sapwood.core.figures import listed
from sapwood.core.records import Failure
from sapwood.runs.classes import ClassResult
from sapwood.runs.excerpts import shortened
from sapwood.runs.history import History as History

MAX_GAP_IN_FP32 = 0.05
MAX_GAP_WITH_NO_MEAN = 1.0
"""For a run folder from a release that logged only the largest gap."""
MAX_MEAN_GAP, MAX_MEAN_GAP_OF_A_CHUNK = 0.15, 0.5
"""In half precision. SmolLM2 in bf16 has 0.04 for a token, and a chunk of actions sums over many tokens."""
MIN_STUCK_TASKS = 5
"""A class with fewer held-out tasks may be missed by chance."""


@dataclass(frozen=True)
class Finding:
    rule: str
    title: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} {self.advice}"


Verdict = tuple[str, str] | None
"""The evidence and the advice."""


def _is_at_the_top(run: History) -> bool:
    if not run.bounds or not (rewards := run.values("reward")):
        return False
    return run.bounds[1] - fmean(rewards) <= 0.02 * (run.bounds[1] - run.bounds[0])


def solved(run: History) -> Verdict:
    """Then groups have equal rewards, which is no fault. A teacher may still have something to teach."""
    if not run.bounds or run.advantage.imitates or run.distils or not _is_at_the_top(run):
        return None
    evidence = f"In {run.span}, the mean reward was {run.mean('reward'):.3g}, of at most {run.bounds[1]:.3g}."
    return evidence, "Little is left to learn from them. Stop here, or add harder tasks."


def _warm_start_advice(run: History) -> str:
    """A sentence to follow other advice. A simulator takes no warm start."""
    if run.is_control:
        return ""
    if not run.warm_steps:
        return (
            " If the model seldom succeeds, add a warm start: warm_start.steps=200 trains on the answers first. Where "
            "tasks have none, also set warm_start.source=samples, or warm_start.source=teacher with teacher.name."
        )
    if not any(line["updates"] for line in run.imitation_lines):
        return (
            " The warm start found nothing to imitate: try warm_start.source=teacher, or a lower warm_start.min_reward."
        )
    return (
        " If the warm start left the model sure of its replies, RL has little to compare: keep its result with "
        "loop.iterations=0, or lower warm_start.steps. If it left the model failing, raise warm_start.steps."
    )


def no_signal(run: History) -> Verdict:
    if run.advantage.imitates or solved(run) or not run.values("reward"):
        return None
    if not run.distils and (found := _equal_rewards(run)):
        return found[0], found[1] + _warm_start_advice(run)
    if run.mean("updates"):
        return None
    return f"No update was made in {run.span}.", "Check loop.mask_cut_off and loop.advantage, and the rewards."


def _equal_rewards(run: History) -> Verdict:
    rewards = run.values("reward")
    keys = [f" (policy.{key})" for key in ("std", "noise_level", "temperature") if key in run.config.get("policy", {})]
    explore = f"the policy's noise{''.join(keys[:1])}" if run.is_control else "sampling.temperature"
    if run.loop["group_size"] == 1 or run.advantage.compares_group is False:
        if not run.mean("reward_std") and len({*rewards, *run.values_near("reward")}) == 1:
            evidence = f"In {run.span}, every episode got the reward {rewards[0]:.3g}, as at the start."
            return evidence, f"Give partial credit, start from an easier task with model.init_from, or raise {explore}."
    elif (share := run.mean("groups_constant") / (run.mean("groups") or 1)) >= 0.95:
        return (
            f"In {run.span}, {share:.0%} of groups had equal rewards, {fmean(rewards):.3g} on average.",
            f"Unless the tasks are solved, give partial credit, or raise loop.group_size or {explore}.",
        )
    return None


def one_answer(run: History) -> Verdict:
    if run.advantage.imitates or run.mean("groups") < 2 or (share := run.mean("top_reply")) < 0.97:
        return None
    advice = "Lower loop.learning_rate or raise loop.beta_kl, and see that no constant answer earns a good reward."
    if max(run.values("top_reply", run.warm_steps + 1), default=0) >= 0.97:
        advice = "It did so from the start. Reword the prompt, or raise sampling.temperature."
        if run.warm_steps:
            advice = "It did so when the warm start ended. Raise warm_start.steps, or change warm_start.learning_rate."
    return f"In {run.span}, {share:.0%} of each batch gave the same reply, whatever the task.", advice


def _stuck_at(run: History, step: int) -> dict[str, ClassResult]:
    """The classes that were the reply at most a tenth as often as they were the answer."""
    results = confusion.results if (confusion := run.scored_at(step).confusion) else []
    return {x.name: x for x in results if x.tasks and 10 * x.predicted <= x.episodes}


def stuck_class(run: History) -> Verdict:
    """It must last for two evaluations of the trained model, or end the run."""
    steps = [x["global_step"] for x in run.evaluations if x["global_step"] >= max(1, run.warm_steps)][-2:]
    if not steps or (len(steps) < 2 and steps[-1] != run.total_steps):
        return None
    earlier = _stuck_at(run, steps[-1 if steps[-1] == run.total_steps else 0])
    stuck = [result for name, result in _stuck_at(run, steps[-1]).items() if name in earlier]
    stuck.sort(key=lambda result: -result.tasks)
    tasks, held_out = sum(x.tasks for x in stuck), len(run.scored_at(steps[-1]).rewards)
    if tasks < MIN_STUCK_TASKS or (stuck[0].tasks < MIN_STUCK_TASKS and tasks < 0.2 * held_out):
        return None
    names, verb = listed([f'"{shortened(x.name, 60)}"' for x in stuck]), "are" if len(stuck) > 1 else "is"
    evidence = (
        f"At step {steps[-1]}, {names} {verb} the answer to {tasks} of {held_out} held-out tasks, and "
        f"{'almost ' * any(x.predicted for x in stuck)}never the reply."
    )
    fixes = [] if run.loop.get("balance_classes") else ["set loop.balance_classes=true"]
    fixes.append("raise warm_start.steps" if run.warm_steps else "add a warm start, with warm_start.steps=200")
    if run.warm_steps and (run.config.get("warm_start") or {}).get("source") != "answers":
        fixes[-1] = "warm-start from the answers, with warm_start.source=answers"
    return evidence, f"{', or '.join(fixes).capitalize()}."


def entropy_collapse(run: History) -> Verdict:
    name = "action_noise" if run.values("action_noise") else "entropy"  # differential entropy has no lower bound
    start = max(run.values_near(name), default=0.0)
    if run.advantage.imitates or run.distils or _is_at_the_top(run) or not run.values(name):
        return None
    if (now := run.mean(name)) >= min(0.05, start / 10):
        return None
    return (
        f"{name} fell from {start:.3g} to {now:z.2g} in {run.span}, so little is being explored.",
        "Unless the tasks are solved, raise loop.entropy_coef or lower loop.learning_rate.",
    )


def runaway_kl(run: History) -> Verdict:
    kl, actions = run.mean("kl"), run.mean("length" if run.is_control else "reply_tokens")
    if run.advantage.imitates or run.distils or kl <= max(5.0, 0.5 * actions, 4 * (run.loop["kl_target"] or 0)):
        return None
    origin = "warm start's model" if run.warm_steps else "starting model"
    return (
        f"In {run.span}, the KL from the {origin} was {kl:.3g} in an episode of {actions:.0f} actions.",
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
        if run.config.get("model", {}).get("lora_rank"):
            advice += " If it has, bf16 may be rounding part of the adapter away, which fp32 on both sides prevents."
    elif not is_exact and "dtype" in run.config.get("policy", {}):
        advice = "Set policy.dtype to float32."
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
    scored = (x for x in run.evaluations if x["reward_low"] is not None and x["global_step"] >= run.warm_steps)
    rows = [(x["global_step"], x["reward_mean"] or 0, x["reward_low"] or 0, x["reward_high"] or 0) for x in scored]
    later = rows[-1:] if rows and rows[-1][0] == run.total_steps else rows[-2:]
    if len(rows) <= len(later):
        return None
    then, best, low, _ = max(rows[: -len(later)], key=lambda row: row[1])
    if not all(mean < low and high < best and best - mean >= (best - rows[0][1]) / 3 for _, mean, _, high in later):
        return None
    step, now, *_ = rows[-1]
    before, after = run.values_near("reward", then), run.values("reward", step)
    if not (before and after):
        return None
    noise = math.sqrt(pvariance(before) / len(before) + pvariance(after) / len(after))
    peak = max(fmean(run.values_near("reward", row[0]) or before) for row in rows if row[0] >= then)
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
    stuck_class: "A class is stuck",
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
