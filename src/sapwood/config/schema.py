"""`Config`: the sections together, and the rules that span them."""

from typing import Any, NamedTuple, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from sapwood.config import sections
from sapwood.config.base import FilePath, Section
from sapwood.config.choice import EnvChoice, PolicyChoice, env_traits, named_traits
from sapwood.config.cluster import ClusterConfig, EngineConfig
from sapwood.config.control import SUPERVISED_LOOP, ControlConfig, with_control_defaults
from sapwood.config.data import DataConfig
from sapwood.config.model import ModelConfig, with_adapter_keys
from sapwood.config.warm_start import Phase, TeacherConfig, WarmStartConfig
from sapwood.system.secrets import remember_secrets_in


class Domain(NamedTuple):
    """What a config's checks need to know about a kind of run: text or control."""

    trains: str
    unused_keys: tuple[str, ...]
    """The keys that apply only to the other kind of run."""
    unused_component: str


_MODEL_KEYS = tuple(f"model.{key}" for key in ModelConfig.model_fields if key not in ("init_from", "device"))
_TEXT_SECTIONS = ("data", "chat", "sampling", "scoring", "engine", "warm_start", "teacher")
_TEXT_KEYS = (*_MODEL_KEYS, *_TEXT_SECTIONS, "eval.inspect", "loop.mask_cut_off", "loop.tis_cap")
TEXT = Domain("a language model", ("policy", "control", "eval.gifs"), "env")
CONTROL = Domain("an action policy", _TEXT_KEYS, "reward")


class Config(Section):
    seed: int = 0
    """Seeds LoRA initialisation, task order and sampling. The held-out split doesn't depend on it."""
    output_dir: FilePath | None = None
    """The run folder, which must be new or empty. By default `runs/NAME-TIME`, after the config."""
    model: ModelConfig = Field(default_factory=ModelConfig)
    policy: PolicyChoice = Field(default_factory=lambda: PolicyChoice.parse({}))
    """A simulator's [action policy](control.md#policies). Of `model`, only `init_from` and `device` then apply."""
    env: EnvChoice
    """The tasks and their reward: see [Tasks and rewards](tasks.md) and [Task apps](task-apps.md); or a
    [simulator](control.md), which changes some defaults and has no `sampling` or `scoring`."""
    loop: sections.LoopConfig = Field(default_factory=sections.LoopConfig)
    warm_start: WarmStartConfig | None = None
    """[Supervised steps before RL](warm-start.md), on the same tasks."""
    teacher: TeacherConfig | None = None
    """A model to [distil](distillation.md)."""
    control: ControlConfig = ControlConfig()
    data: DataConfig = DataConfig()
    chat: sections.ChatConfig = sections.ChatConfig()
    sampling: sections.SamplingConfig = sections.SamplingConfig()
    scoring: sections.ScoringConfig = sections.ScoringConfig()
    eval: sections.EvalConfig = sections.EvalConfig()
    checkpoint: sections.CheckpointConfig = sections.CheckpointConfig()
    rollouts: sections.RolloutsConfig = sections.RolloutsConfig()
    log: sections.LogConfig = sections.LogConfig()
    cluster: ClusterConfig | None = None
    engine: EngineConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_environment(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        remember_secrets_in(data)
        traits = env_traits(data)
        if isinstance(data.get("model"), dict) and not traits.is_control:
            data = data | {"model": with_adapter_keys(data["model"])}
        if traits.is_supervised and isinstance(data.get("loop") or {}, dict):
            return data | {"loop": SUPERVISED_LOOP | (data.get("loop") or {})}
        if traits.is_control:
            return with_control_defaults(data, named_traits(PolicyChoice, data.get("policy")).is_large)
        return data

    @property
    def domain(self) -> Domain:
        return CONTROL if self.env.traits.is_control else TEXT

    @property
    def is_sharded(self) -> bool:
        return bool(self.cluster and self.cluster.is_sharded)

    @property
    def warm_steps(self) -> int:
        return self.warm_start.steps if self.warm_start else 0

    @property
    def total_steps(self) -> int:
        return self.warm_steps + self.loop.iterations

    def phase_at(self, step: int) -> Phase:
        """The phase that trains `step`, which counts from 1."""
        if self.warm_start and step <= self.warm_start.steps:
            return Phase(self.warm_start.as_loop(self.loop), source=self.warm_start.source)
        return Phase(self.loop, self.warm_steps)

    @property
    def teacher_coef(self) -> float:
        return self.teacher.kl_coef if self.teacher else 0.0

    @property
    def teacher_model(self) -> ModelConfig | None:
        """The student's settings, with the teacher's in their place."""
        if not (teacher := self.teacher):
            return None
        own = teacher.model_dump(include={"name", "init_from", "quantization", "device"}, exclude_none=True)
        cleared = {"init_from": None} if teacher.name else {}
        if teacher.name not in (None, self.model.name):
            cleared |= {"quantization": None, "image_size": None}
        return self.model.model_copy(update=cleared | own)

    @property
    def shares_base_with_teacher(self) -> bool:
        teacher, keys = self.teacher_model, {"name", "quantization", "device"}
        return teacher is not None and teacher.model_dump(include=keys) == self.model.model_dump(include=keys)

    @property
    def keeps_reference(self) -> bool:
        """Whether the trainer's process has a use for the weights that it started from."""
        return bool(self.loop.beta_kl or (self.shares_base_with_teacher and not self.cluster))

    @property
    def _unused(self) -> list[tuple[str, str]]:
        """Each unused key as (section, name). The name is empty for a whole section."""
        return [path.partition(".")[::2] for path in self.domain.unused_keys]

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = dump(self)
        for section, key in self._unused:
            (fields.get(section, {}) if key else fields).pop(key or section, None)
        return {name: value for name, value in fields.items() if value is not None or name not in self.sections()}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        loop, env, trains = self.loop, self.env.traits, self.domain.trains
        for section, key in self._unused:
            given = getattr(self, section)
            if key and getattr(given, key) == getattr(type(given)(), key):
                continue
            if key or given != type(self).model_fields[section].get_default(call_default_factory=True):
                path = f"{section}.{key}" if key else section
                raise ValueError(f"{path} would be ignored, because the environment {self.env.name} trains {trains}")
        is_supervised = (loop.advantage.name, loop.loss.name, loop.group_size) == tuple(SUPERVISED_LOOP.values())
        if (env.is_supervised or self.control.is_cloning) and not is_supervised:
            user = "the supervised environment" if env.is_supervised else "cloning from demonstrations"
            raise ValueError(f"{user} sets loop.advantage, loop.loss and loop.group_size itself")
        if loop.balance_classes and (env.is_control or env.key_variable):
            cause = "a simulator's tasks have none" if env.is_control else "a task app keeps its answers to itself"
            raise ValueError(f"loop.balance_classes takes a task's answer for its class, and {cause}. Turn it off.")
        if env.scores_itself and self.scoring != sections.ScoringConfig():
            raise ValueError(f"scoring would be ignored, because {self.env.name} has no reward function")
        unused_sampling = self.sampling.model_dump(exclude_defaults=True, exclude={"max_new_tokens"})
        if env.is_supervised and unused_sampling:
            raise ValueError(f"sampling.{min(unused_sampling)} would be ignored, because supervised samples nothing")
        if self.sampling.thinking_budget is not None and self.chat.template_options.get("enable_thinking") is False:
            raise ValueError("sampling.thinking_budget would be ignored, because enable_thinking is false")
        if self.checkpoint.keep_best and not self.eval.every_steps:
            raise ValueError("checkpoint.keep_best needs held-out scores, and eval.every_steps is 0")
        if loop.num_substeps > loop.batch_size and self.domain is TEXT:
            raise ValueError(
                f"loop.num_substeps ({loop.num_substeps}) can't exceed batch_size ({loop.batch_size}): "
                "each substep needs a whole group"
            )
        return self

    @model_validator(mode="after")
    def _check_warm_start_and_teacher(self) -> Self:
        loop, imitates_teacher = self.loop, bool(self.warm_start and self.warm_start.source == "teacher")
        if not self.total_steps:
            raise ValueError("loop.iterations should be greater than 0, unless there is a warm_start")
        if self.env.traits.is_supervised and (self.warm_start or self.teacher):
            raise ValueError("the supervised environment samples nothing, so it takes no warm_start or teacher")
        if imitates_teacher and not self.teacher:
            raise ValueError("warm_start.source is teacher, so set teacher.name or teacher.hint")
        if loop.advantage.traits.ignores_reward and not self.teacher_coef:
            raise ValueError(f"the advantage {loop.advantage.name} needs a teacher with a kl_coef above 0")
        if not self.teacher:
            return self
        if not (imitates_teacher or (self.teacher_coef and loop.iterations)):
            idle = "loop.iterations" if self.teacher_coef else "teacher.kl_coef"
            raise ValueError(f"teacher would be ignored, because {idle} is 0 and warm_start.source is not teacher")
        if self.sampling.top_k or self.sampling.top_p < 1:
            raise ValueError(
                "sampling.top_k and top_p would hide the tokens on which teacher and student disagree most. With a "
                "teacher, leave both off."
            )
        if self.teacher_coef and loop.max_refills:
            raise ValueError("loop.max_refills would drop groups with equal rewards, which a teacher can still teach")
        if self.engine and self.engine.collocated:
            raise ValueError("a teacher scores while the engine samples, so engine.collocated must be false")
        return self

    @model_validator(mode="after")
    def _check_control(self) -> Self:
        if self.domain is TEXT:
            return self
        loop, control = self.loop, self.control
        if control.horizon and (not loop.has_critic or loop.group_size > 1 or control.num_envs):
            raise ValueError(
                "control.horizon cuts episodes short, in loop.batch_size environments. So it needs an advantage with a "
                "critic, a loop.group_size of 1 and no control.num_envs. Set it to null to run whole episodes."
            )
        if control.horizon and (loop.kl_target or loop.aggregation == "constant_length"):
            raise ValueError("loop.kl_target and constant_length need whole episodes. Set control.horizon to null.")
        if loop.loss.traits.per_sequence:
            raise ValueError(f"{loop.loss.name} needs each episode in one substep, and here decisions are shuffled")
        if control.world_model and (control.is_cloning or loop.max_refills or loop.kl_target):
            raise ValueError("control.world_model can't be used with demonstrations, loop.max_refills or kl_target")
        if control.demonstration_columns and not control.demonstrations:
            raise ValueError("control.demonstration_columns would be ignored, because control.demonstrations is unset")
        if control.expert_noise and not control.expert_episodes:
            raise ValueError("control.expert_noise would be ignored, because control.expert_episodes is 0")
        if not control.scale_rewards and not loop.has_critic:
            raise ValueError(f"control.scale_rewards would be ignored, because {loop.advantage.name} has no critic")
        if self.policy.traits.fixed_entropy and loop.entropy_coef:
            raise ValueError(f"loop.entropy_coef would be ignored, because the noise of {self.policy.name} is fixed")
        if control.critic_learning_rate and not loop.has_critic:
            raise ValueError(f"control.critic_learning_rate would be ignored: {loop.advantage.name} has no critic")
        cluster, may_shard = self.cluster, self.policy.traits.is_large
        if cluster and self.is_sharded and not (may_shard and cluster.fsdp and cluster.tensor_parallel == 1):
            raise ValueError(
                "cluster.fsdp and cluster.tensor_parallel are for language models, as is Megatron. Of action "
                "policies, only a large one, such as pi05 or openvla, takes cluster.fsdp."
            )
        if control.is_cloning and loop.beta_kl:
            raise ValueError("cloning from demonstrations takes no loop.beta_kl")
        if loop.advantage.traits.imitates and not control.is_cloning:
            raise ValueError(f"{loop.advantage.name} needs control.demonstrations or control.expert_episodes")
        return self

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        cluster, engine = self.cluster, self.engine
        if self.loop.max_staleness and not cluster:
            raise ValueError("loop.max_staleness needs separate rollout workers. Add cluster.address=local.")
        if self.eval.inspect and (cluster or engine):
            raise ValueError("eval.inspect needs the model in this process. Give it to `sapwood eval` afterwards.")
        if cluster and (absent := self.domain.unused_component) in cluster.placements:
            raise ValueError(f"the environment {self.env.name} has no {absent} component: its rollout workers do that")
        if cluster and cluster.backend == "megatron" and (self.model.lora_rank or not self.model.share_prefixes):
            raise ValueError("cluster.backend megatron needs model.lora_rank=0 and model.share_prefixes=true")
        if cluster and ":" in self.model.device:
            raise ValueError("on a cluster, cluster.component_placement chooses the GPUs, and not model.device")
        if engine and (self.sampling.top_k or self.sampling.top_p < 1):
            raise ValueError(
                f"{engine.name} doesn't say which tokens sampling.top_k and top_p kept, so the trainer couldn't score "
                "its samples. Leave both off."
            )
        if engine and engine.collocated and self.loop.max_staleness:
            raise ValueError("a collocated engine takes turns with the trainer, so loop.max_staleness must be 0")
        if engine and len(set(engine.url)) < len(engine.url) and (engine.collocated or not self.model.lora_rank):
            raise ValueError("engine.url can repeat a server only for an adapter, and where it isn't collocated")
        return self
