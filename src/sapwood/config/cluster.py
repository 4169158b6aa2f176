"""The `cluster` and `engine` sections. Each is off unless it is given."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from sapwood.config.base import FilePath, Section, Text, or_auto
from sapwood.config.permissions import Url, permit_code
from sapwood.core.errors import InputError, suggest

COMPONENTS = ("actor", "rollout", "env", "reward")


class PlacementConfig(Section):
    """Written as a bare `placement` value, or as a mapping with further keys."""

    placement: Text = "per_node"
    node_group: str | None = None
    resource: Literal["gpu", "cpu"] | None = None

    @classmethod
    def spelt_out(cls, data: Any) -> Any:
        return {"placement": data} if isinstance(data, str | int) else data

    @model_validator(mode="before")
    @classmethod
    def _take_text(cls, data: Any) -> Any:
        return cls.spelt_out(data)


class ClusterConfig(Section):
    address: str = "local"
    """`local`, `auto` or `HOST:PORT`. Any key of this section turns on a [cluster](cluster.md), and `cluster=null`
    turns it off."""
    component_placement: dict[str, PlacementConfig] = Field(default_factory=dict)
    """[Where](cluster.md#placement) the `actor`, `rollout`, `env` and `reward` processes go. By default `per_node`."""
    node_groups: dict[str, dict[str, Text]] = Field(default_factory=dict)
    """Names for sets of Ray labels."""
    backend: Literal["torch", "megatron"] = "torch"
    """`megatron` trains all weights of a Llama or Qwen model [with megatron-core](large-models.md#megatron)."""
    fsdp: bool = False
    """[Shards the model](large-models.md) over the actors."""
    tensor_parallel: PositiveInt = 1
    """Shards each layer over this many actors."""
    pipeline_parallel: PositiveInt = 1
    """Divides the layers into this many stages. It needs the `megatron` back end."""
    files: Annotated[tuple[FilePath, ...], Field(max_length=1000)] = ()
    """Further files and folders for the workers."""
    variables: tuple[str, ...] = ()
    """Names of environment variables to pass to the workers."""
    timeout_seconds: PositiveFloat = 1800.0
    """How long a worker may go without progress, such as a decoding step, a micro-batch or an episode's end. It must
    also load its model within this."""
    max_restarts: NonNegativeInt = 3
    """How many lost workers a run replaces."""

    @property
    def is_sharded(self) -> bool:
        return self.fsdp or self.tensor_parallel > 1 or self.backend == "megatron"

    def replicas(self, actors: int) -> int:
        """How many parts these actors divide a batch into."""
        count, rest = divmod(actors, self.tensor_parallel * self.pipeline_parallel)
        if rest:
            stages = f" times pipeline_parallel={self.pipeline_parallel}" * (self.pipeline_parallel > 1)
            raise InputError(f"{actors} actors don't divide by tensor_parallel={self.tensor_parallel}{stages}")
        return count

    @property
    def placements(self) -> dict[str, PlacementConfig]:
        """Each component's placement. Env and reward workers exist only if they are given one."""
        given = {name.strip(): own for names, own in self.component_placement.items() for name in names.split(",")}
        return {"actor": PlacementConfig(), "rollout": PlacementConfig()} | given

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        permit_code("workers on a cluster")
        names = [name.strip() for names in self.component_placement for name in names.split(",")]
        for name in names:
            if name not in COMPONENTS:
                raise ValueError(f"component_placement has no component {name!r}. {suggest(name, COMPONENTS)}")
            if names.count(name) > 1:
                raise ValueError(f"component_placement places {name} twice")
        for group in (own.node_group for own in self.component_placement.values()):
            if group is not None and group not in self.node_groups:
                raise ValueError(f"node_groups has no {group!r}. {suggest(group, self.node_groups)}")
        if self.backend == "megatron" and self.fsdp:
            raise ValueError("fsdp is for the torch back end. Megatron takes tensor_parallel and pipeline_parallel.")
        if self.backend != "megatron" and self.pipeline_parallel > 1:
            raise ValueError("pipeline_parallel needs cluster.backend=megatron")
        return self


class EngineConfig(Section):
    name: Literal["vllm", "sglang"]
    """`vllm` or `sglang`: a [remote engine](engines.md) does the sampling."""
    url: Annotated[tuple[Url, ...], Field(min_length=1, max_length=4096)]
    """The engine's URL, or a list with one for each rollout process."""
    api_key: Text | None = None
    """The engine's API key."""
    collocated: bool = False
    """The engine shares the trainer's GPU, and they take turns."""
    weights_dir: FilePath | None = None
    """Where the engine reads each version of the weights. By default the run folder."""
    timeout_seconds: PositiveFloat = 600.0
    """How long the engine may go without answering any request. One asks for at most 2,048 tokens."""
    max_probe_gap: Annotated[PositiveFloat | Literal["auto"] | None, or_auto("above 0, null")] = "auto"
    """How far the engine's log-probs of a test text may be from the trainer's, [after each
    sync](engines.md#each-sync-is-verified). `null` turns the test off."""

    @field_validator("url", mode="before")
    @classmethod
    def _take_one_url(cls, urls: Any) -> Any:
        permit_code("the weights of a remote engine")
        return [urls] if isinstance(urls, str) else urls
