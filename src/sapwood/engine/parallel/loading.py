"""Loads one rank's model, and makes the plan that a `cluster` section asks for."""

import logging
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch

from sapwood.config.cluster import ClusterConfig
from sapwood.core.errors import InputError
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.device import choose_dtype, dtype_name
from sapwood.engine.model.outline import ModelOutline
from sapwood.engine.model.pretrained import load_config
from sapwood.engine.model.quantization import is_four_bit, stored_quantization
from sapwood.engine.model.stored_model import NotSliceableError
from sapwood.engine.parallel.plan import ParallelPlan

log = logging.getLogger(__name__)


def load_for_sharding(options: Mapping[str, Any], device: torch.device) -> Model:
    """`options` are `Model`'s."""
    own = {**options, "dtype": dtype_name(choose_dtype(options["dtype"], device)), "target_device": device}
    del own["device"]
    refuse_four_bits(own["name"], own["quantization"] or stored_quantization(load_config(own["name"])))
    try:
        model: Model = ModelOutline(**own, device=str(device))
    except NotSliceableError as error:
        model = Model(**own, device="cpu")
        log.warning("Each actor has loaded all of %s before sharding it, because %s.", model.name, error)
    if model.is_vision_language:  # ranks encode different images, so they couldn't all-gather the encoder in step
        model.no_vision_reason = "a sharded model trains only on text"
    return model


def refuse_four_bits(name: str, quantization: str | None) -> None:
    if is_four_bit(quantization):
        raise InputError(f"a cluster can't shard {name}, which is quantised")


def sharded_plan(cluster: ClusterConfig, device: torch.device) -> ParallelPlan:
    """Each plan is imported only here, since that takes seconds."""
    if cluster.backend == "megatron":
        warnings.filterwarnings("ignore", module=r"megatron\.")  # of optional kernels and settings, unused here
        from sapwood.engine.parallel.megatron.plan import MegatronPlan

        return MegatronPlan(device, cluster.tensor_parallel, cluster.pipeline_parallel, cluster.timeout_seconds)
    from sapwood.engine.parallel.fsdp import FullySharded
    from sapwood.engine.parallel.tensor_parallel import TensorParallel

    timeout = timedelta(seconds=cluster.timeout_seconds)
    return (FullySharded if cluster.fsdp else TensorParallel)(device, cluster.tensor_parallel, timeout)
