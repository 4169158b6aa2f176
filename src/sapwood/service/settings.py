"""The service's settings, which come from the flags of `sapwood serve`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sapwood.config.permissions import Permissions


@dataclass(frozen=True, kw_only=True)
class Settings:
    data_dir: Path
    key: str
    permissions: Permissions | None
    """None for an embedded service, which trusts the script that started it."""
    workers: int
    max_queued_jobs: int
    max_upload_mb: float
    max_job_hours: float
    max_job_memory_gb: float
    max_connections: int
    max_samples: int
    max_prompt_tokens: int
    kv_cache_gb: float | Literal["auto"]
    image_size: int | None = None
    max_trainers: int
    snapshots_gb: float
    session_seconds: float
