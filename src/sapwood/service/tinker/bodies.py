"""Tinker's JSON requests. They are checked for type only: a bad value must fail its future, and not its submission."""

from typing import Annotated, Any

from fastapi import Body
from pydantic import AliasChoices, BaseModel, Field


class SessionRequest(BaseModel):
    session_id: str


class Optimizer(BaseModel):
    type: str = "adamw"


class LoraConfig(BaseModel):
    rank: int
    seed: int | None = None
    train_unembed: bool = True
    train_mlp: bool = True
    train_attn: bool = True


class NewModel(SessionRequest):
    model_seq_id: int
    optimizer_config: Optimizer | None = None
    user_metadata: dict[str, Any] | None = None

    @property
    def model_id(self) -> str:
        """Tinker's client assumes ids of this form."""
        return f"{self.session_id}:train:{self.model_seq_id}"


class CreateModel(NewModel):
    base_model: str
    lora_config: LoraConfig | None = None


class LoadWeights(NewModel):
    path: str
    optimizer: bool
    base_model: str | None = None


class ModelRequest(BaseModel):
    model_id: str


class Operation(ModelRequest):
    seq_id: int


class OptimStep(Operation):
    params: dict[str, Any] = Field(validation_alias=AliasChoices("adam_params", "optimizer_params", "optim_params"))


class Ttl(BaseModel):
    ttl_seconds: int | None = None


class Save(Operation, Ttl):
    path: str | None = None
    """The checkpoint's name, despite the field's."""
    overwrite: bool = False
    user_metadata: dict[str, str] | None = None


class SaveForSampler(Save):
    overwrite: bool = True
    sampling_session_seq_id: int | None = None
    kind: str = "snapshot"


class CreateSampler(SessionRequest):
    sampling_session_seq_id: int
    base_model: str | None = None
    model_path: str | None = None


class Chunk(BaseModel):
    type: str = "encoded_text"
    tokens: list[int] = []


class ModelInput(BaseModel):
    chunks: list[Chunk]


class Params(BaseModel):
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | list[str] | list[int] | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0


class SampleRequest(BaseModel):
    sampling_session_id: str
    seq_id: int
    num_samples: int = 1
    prompt: ModelInput
    sampling_params: Params
    prompt_logprobs: bool | None = None
    topk_prompt_logprobs: int = 0
    topk_sample_logprobs: int = 0
    prompt_alt_tokens_k: int = 0
    prompt_logprobs_last_n: int | None = None
    target_prompt_logprobs: Any = None


OnlyField = Annotated[str, Body(embed=True)]
