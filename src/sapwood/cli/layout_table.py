"""What `sapwood check` prints for a sharded model: each actor's memory."""

from itertools import groupby

from rich.table import Table

from sapwood.commands.layout_memory import LayoutFit
from sapwood.core.figures import gigabytes


def rank_table(fit: LayoutFit) -> Table:
    """Actors in a row that have the same figures share a line."""
    table = Table("Actors", "parameters", "state", "working", "activations", "in all", box=None, pad_edge=False)

    def figures(number: int) -> tuple[str, ...]:
        rank = fit.ranks[number]
        sizes = rank.state, rank.working, fit.activations(rank), fit.total(rank)
        return f"{rank.parameters / 1e6:,.0f}M", *map(gigabytes, sizes)

    for row, numbers in groupby(range(len(fit.ranks)), figures):
        first, *others = numbers
        table.add_row(f"{first}-{others[-1]}" if others else str(first), *row)
    return table


def layout_rows(fit: LayoutFit) -> dict[str, str]:
    job, cluster = fit.job, fit.cluster
    sizes = {"tensor": cluster.tensor_parallel, "pipeline": cluster.pipeline_parallel}
    sizes["FSDP" if cluster.fsdp else "data"] = cluster.replicas(len(fit.ranks))
    lengths = f"a prompt of about {job.prompt:,} tokens and a reply of {job.reply:,}"
    rows = {
        "Layout": f"{len(fit.ranks)} actors: " + " x ".join(f"{name} {size}" for name, size in sizes.items()),
        "Update": f"micro-batches of {fit.budget:,} tokens, for {lengths}",
    }
    if fit.free is not None:
        rows["Largest that fits" if fit.actors_fit else "To make it fit"] = _largest_budgets(fit)
    if job.samples_here:
        is_over = fit.free is not None and fit.rollout_worker > fit.free
        rows["Rollout worker"] = f"at least {gigabytes(fit.rollout_worker)}, since it samples with the whole model"
        rows["Rollout worker"] += ". Use a remote engine" * is_over
    rows["Weight sync"] = f"{gigabytes(job.trained_parameters * job.plan.itemsize)} a step, through Ray's object store"
    rows["Checkpoint"] = gigabytes(12 * job.trained_parameters)
    rows["Not counted"] = "a rollout worker or an engine on an actor's GPU, and the buffers of CUDA and NCCL"
    return rows


def _largest_budgets(fit: LayoutFit) -> str:
    recomputes = fit.job.model.gradient_checkpointing
    choices = {"": recomputes} | ({} if recomputes else {"model.gradient_checkpointing=true ": True})
    found = [f"{key}model.token_budget={size}" for key, own in choices.items() if (size := fit.largest_budget(own))]
    return ", or ".join(found) or (f"model.token_budget={fit.budget}" if fit.actors_fit else "use more actors")
