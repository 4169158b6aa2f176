"""The memory that each actor needs where a model is sharded, counted by the rules that shard it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.commands.job_memory import TRAINED_BYTES, Job
from sapwood.config.cluster import ClusterConfig
from sapwood.core.records import Share
from sapwood.engine.backends.memory import BUDGETS, SHARDED_SCRATCH_BYTES
from sapwood.engine.model.base_model import DEFAULT_BUDGET, Model
from sapwood.engine.model.shards import Shard
from sapwood.engine.parallel.layout import TensorSplit, fsdp_part
from sapwood.engine.parallel.megatron.layout import Stage


@dataclass(frozen=True)
class Rank:
    """Sizes are in bytes."""

    parameters: int
    """How many of the model's it holds."""
    state: int
    """What it holds throughout: weights, gradients, Adam's moments and any reference."""
    working: int
    """What a pass adds whatever its length: weights that it casts or gathers, their gradients, and logits."""
    in_flight: int
    """How many micro-batches it has begun and not yet taken backward."""


@dataclass(frozen=True)
class LayoutFit:
    job: Job
    cluster: ClusterConfig
    ranks: list[Rank]
    free: int | None
    """None where there is no GPU to compare with."""
    is_length_known: bool

    @property
    def budget(self) -> int:
        return DEFAULT_BUDGET if self.job.model.token_budget == "auto" else self.job.model.token_budget

    def activations(self, rank: Rank) -> int:
        """Tensor parallelism splits all of a layer's but what its two norms save: their input in fp32, and two more."""
        job, plan = self.job, self.job.plan
        tensor, stages = self.cluster.tensor_parallel, self.cluster.pipeline_parallel
        whole = min(plan.activation_bytes, plan.layers * plan.hidden_size * 2 * (4 + 2 * plan.itemsize))
        own = replace(
            plan,
            layers=plan.layers // stages,
            token_bytes=plan.token_bytes // (tensor * stages),
            activation_bytes=(whole + (plan.activation_bytes - whole) // tensor) // stages,
        )
        longest, recomputes = job.prompt + job.reply, job.model.gradient_checkpointing
        return rank.in_flight * own.update_bytes(self.budget, longest, recomputes, 0)

    def total(self, rank: Rank) -> int:
        return rank.state + rank.working + self.activations(rank)

    @property
    def rollout_worker(self) -> int:
        """With no engine, it has the whole base model, the trained weights and a KV cache."""
        job = self.job
        return (job.weights + job.trained_parameters * job.plan.itemsize + job.least_cache) * job.samples_here

    @property
    def actors_fit(self) -> bool:
        return self.free is None or max(map(self.total, set(self.ranks))) <= self.free

    @property
    def needed(self) -> int:
        """On the fullest GPU."""
        return max(self.rollout_worker, *map(self.total, set(self.ranks)))

    @property
    def fits(self) -> bool:
        return self.free is None or self.needed <= self.free

    @property
    def can_load(self) -> bool:
        """The GPU that was measured need not be like the actors'."""
        return True

    def largest_budget(self, recomputes: bool) -> int | None:
        jobs = {x: self.job.with_model(token_budget=x, gradient_checkpointing=recomputes) for x in BUDGETS}
        return max((budget for budget, job in jobs.items() if replace(self, job=job).actors_fit), default=None)


def ranks_of(model: Model, job: Job, cluster: ClusterConfig, actors: int) -> list[Rank]:
    """`model` is on the meta device. Ranks count through tensor parallelism first, then replicas, then stages."""
    tensor, stages, replicas = cluster.tensor_parallel, cluster.pipeline_parallel, cluster.replicas(actors)
    itemsize, trains_all = job.plan.itemsize, not job.model.lora_rank
    head = next(name for name, x in model.module.named_parameters() if x is model.head.weight)
    adapter = 0 if trains_all else job.trained_parameters * (TRAINED_BYTES + 2 * itemsize)
    held_bytes = TRAINED_BYTES + itemsize * job.keeps_reference if trains_all else itemsize

    @cache
    def rank(tensor_index: int, replica: int, stage: int) -> Rank:
        share = Share(tensor_index, tensor)
        if cluster.backend == "megatron":
            local = Stage.of(model.module.config, model.shapes, share, Share(stage, stages)).shards
        else:
            split = TensorSplit.of(model, model.shapes, share).shards
            local = {name: split.get(name) or Shard.all_of(shape) for name, shape in model.shapes.items()}
        held = sum((fsdp_part(x, Share(replica, replicas)) if cluster.fsdp else x).numel for x in local.values())
        if cluster.fsdp:  # what it gathers, and if that trains, its gradient and the fp32 copy that is reduced
            working = _gathered(model, local) * (itemsize + (itemsize + 4) * trains_all)
        else:  # Megatron hands each gradient on at once
            working = held * itemsize * (1 if cluster.backend == "megatron" else 2) * trains_all
        if stage == stages - 1:
            working += SHARDED_SCRATCH_BYTES + local[head].numel * (4 + itemsize) * trains_all
        return Rank(held, held * held_bytes + adapter, working, stages - stage)

    places = ((x % tensor, x // tensor % replicas, x // (tensor * replicas)) for x in range(actors))
    return [rank(index, replica * cluster.fsdp, stage) for index, replica, stage in places]


def _gathered(model: Model, local: Mapping[str, Shard]) -> int:
    """How many parameters FSDP holds whole at once: all that are in no layer, one layer, and the next."""
    layers = [
        sum(local[key].numel for key, _ in layer.named_parameters(name) if key in local)
        for name, layer in model.module.named_modules()
        if isinstance(layer, GradientCheckpointingLayer)
    ]
    return sum(x.numel for x in local.values()) - sum(layers) + 2 * max(layers, default=0)
