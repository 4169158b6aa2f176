"""What `sapwood check` prints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.table import Table

from sapwood.cli.terminal import out, print_findings
from sapwood.commands.check import CheckResult
from sapwood.config.schema import TEXT, Config
from sapwood.core.figures import gigabytes, number
from sapwood.runs.excerpts import excerpt, shown_prompt, shown_reply
from sapwood.runs.metrics import group_rewards

if TYPE_CHECKING:
    from sapwood.commands.job_memory import Fit
    from sapwood.commands.layout_memory import LayoutFit
    from sapwood.commands.policy_fit import PolicyFit

GROUPS_SHOWN, EPISODES_SHOWN = 3, 4


def print_checkup(checkup: CheckResult, config: Config) -> None:
    if any(episode.calls for group in checkup.groups for episode in group):
        out.print(_episodes(checkup), "", sep="")
    _print_rows(_scores(checkup, config) | _costs(checkup, config))
    print_findings(checkup.findings)
    if not checkup.findings:
        out.print("\nNo fault shows in this batch.")


def print_fit(fit: Fit | LayoutFit | PolicyFit, config: Config) -> None:
    from sapwood.cli.layout_table import layout_rows, rank_table  # not at the top: these import torch
    from sapwood.commands.layout_memory import LayoutFit
    from sapwood.commands.policy_fit import PolicyFit

    verdict = "It fits" if fit.fits else "It doesn't fit"
    if isinstance(fit, LayoutFit):
        out.print(rank_table(fit), "", sep="")
        needed, rows = fit.needed, layout_rows(fit)
    elif isinstance(fit, PolicyFit):
        needed, rows = fit.needed, _policy_rows(fit, config)
    else:
        needed, rows = fit.job.needed, _model_rows(fit, config)
    if fit.free is not None:
        estimate = f"by estimate it needs {gigabytes(needed)}, and there are {gigabytes(fit.free)}"
        rows = {"GPU memory": f"{verdict}: {estimate}"} | rows
    if not (isinstance(fit, PolicyFit) or fit.is_length_known):
        turns = "later turns, and prompts that the environment writes. model.max_seq_length bounds them"
        rows["Not counted"] = "; ".join(filter(None, (rows.get("Not counted"), turns)))
    _print_rows(rows)
    out.print()


def _policy_rows(fit: PolicyFit, config: Config) -> dict[str, str]:
    millions = fit.footprint.trained_parameters / 1e6
    trained = f"{gigabytes(fit.trained)} to train {millions:,.0f}M parameters in fp32 with Adam"
    rows = {
        "Weights": f"{gigabytes(fit.footprint.frozen_bytes)} frozen, and {trained}",
        "Update": f"{gigabytes(fit.update)}, for micro-batches of {fit.micro_batch_size} decisions",
        "Sampling": f"{gigabytes(fit.sampling)}, for {fit.environments} environments",
        "Host memory": f"{gigabytes(1000 * fit.host_per_decision)} of observations, for each 1,000 decisions of a step",
        "Not counted": "simulators, which take GPU memory if they render there",
    }
    if config.cluster:
        rows["Not counted"] += ", and the policy's second copy in a rollout worker that shares the actor's GPU"
    if not fit.fits:
        fallback = "train fewer weights, take a larger GPU, or shard it with cluster.fsdp"
        rows["To make it fit"] = " ".join(fit.remedies(config)) or fallback
    return rows


def _model_rows(fit: Fit, config: Config) -> dict[str, str]:
    job, loop = fit.job, config.loop
    lengths = f"a prompt of about {job.prompt:,} tokens and a reply of {job.reply:,}"
    trained = "an adapter" if job.model.lora_rank else "all weights"
    precision = "bf16" if job.plan.itemsize == 2 else "fp32"
    precision = f"4 bits and {precision}" if job.model.quantization else precision
    training = f"{gigabytes(job.trained)} to train {trained} in fp32 with Adam"
    rows = {
        "Weights": f"{gigabytes(job.weights)} in {precision}, and {training}",
        "Update": f"at least {gigabytes(job.least_update)}, for {lengths}",
    }
    if job.samples_here:
        rows["Sampling"] = f"at least {gigabytes(job.least_cache)} of KV cache"
    if job.is_cache_too_small:
        rows["Sampling"] = "model.kv_cache_gb is too small for one such sequence"
    if not fit.fits:
        remedies = " ".join(fit.remedies())
        rows["To make it fit"] = remedies or "take a smaller model or a larger GPU, or shard it with cluster.fsdp"
    else:
        if job.samples_here:
            samples, at_once = loop.batch_size * loop.group_size, job.samples_at_once(fit.free, loop.group_size)
            rows["Sampling"] = f"{min(samples, at_once)} of a batch's {samples} samples at once, at that length"
        longest = min(fit.context, job.prompt + job.longest_reply(fit.free))
        rows["Longest"] = f"a sequence of up to {longest:,} tokens would fit"
    return rows


def _print_rows(rows: dict[str, str]) -> None:
    table = Table(box=None, pad_edge=False, show_header=False)
    for name, text in rows.items():
        table.add_row(name, text)
    out.print(table)


def _episodes(checkup: CheckResult) -> Table:
    """A table of a few distinct replies from each group, including its best and its worst."""
    table = Table("Prompt", "reply", "reward", box=None, pad_edge=False)
    for group in [group for group in checkup.groups if group[0].calls][:GROUPS_SHOWN]:
        replies = {episode.calls[-1].sample.text: episode.score for episode in group if episode.calls}
        ranked = sorted(replies.items(), key=lambda pair: (pair[1].reward is None, -(pair[1].reward or 0)))
        for place, (text, score) in enumerate(ranked[:-1][: EPISODES_SHOWN - 1] + ranked[-1:]):
            reward = excerpt(str(score.failure), 20) if score.reward is None else f"{score.reward:.3g}"
            table.add_row("" if place else shown_prompt(group[0].calls[0].messages), shown_reply(text), reward)
    return table


def _scores(checkup: CheckResult, config: Config) -> dict[str, str]:
    rows, metrics = {}, checkup.metrics
    groups = group_rewards([group for group in checkup.groups if group[0].role is None and group[0].is_reported])
    if rewards := [reward for group in groups for reward in group]:
        rows["Reward"] = (
            f"{number(metrics['reward'])}, with a spread of {number(metrics['reward_std'])}, "
            f"from {min(rewards):.3g} to {max(rewards):.3g} in {len(rewards)} episodes"
        )
    if groups and config.loop.group_size > 1:
        varied = len(groups) - metrics["groups_constant"] - metrics["groups_single"]
        rows["Signal"] = f"{varied} of {len(groups)} groups ({varied / len(groups):.0%}) have rewards that differ"
        rows["Signal"] += ", before the warm start" * bool(config.warm_start)
    if row := checkup.held_out:
        score = number(row["reward_mean"], row["reward_low"], row["reward_high"])
        rows["Held out"] = f"{score} before training, in {row['episodes']} episodes"
    if checkup.constant_reward is not None:
        rows["Constant answer"] = f"{number(checkup.constant_reward)} on the same tasks, for the best of those tried"
    elif checkup.held_out and config.domain is TEXT:
        rows["Constant answer"] = "not measured: it needs single-turn episodes, and the model in this process"
    return rows


def _costs(checkup: CheckResult, config: Config) -> dict[str, str]:
    steps = f"{config.loop.iterations} steps of {_duration(checkup.step_seconds)}"
    if config.warm_start:
        warm = f"{config.warm_steps} warm-start steps of {_duration(checkup.warm_step_seconds)}"
        steps = f"{warm}, then {steps}" if config.loop.iterations else warm
    time = f"about {_duration(checkup.run_seconds)}: {steps}"
    if checkup.held_out and config.eval.every_steps:
        time += f", and {_duration(checkup.evaluation_seconds)} for each evaluation"
    if config.eval.inspect:
        time += ". Inspect's tasks are not counted"
    memory = f"about {checkup.peak_gb:.1f} GB at the peak of this step"
    if checkup.device_gb is not None:
        memory += f", and {checkup.device_gb:.1f} GB on the GPU"
    rows = {"Time": time, "Memory": memory + (". The cluster's workers are not counted" if config.cluster else "")}
    if checkup.bf16_would_pay:
        rows["Faster"] = (
            "this processor has native bf16: model.dtype=bfloat16 takes less time and memory, and rounds more"
        )
    return rows


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 90 else (1, "s")
    return f"{seconds / size:.{0 if seconds / size >= 10 else 1}f} {unit}"
