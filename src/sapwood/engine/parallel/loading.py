"""Loads one rank's model, and makes the plan that a `cluster` section asks for."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from sapwood.config.cluster import ClusterConfig
from sapwood.core.errors import InputError
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.device import choose_dtype, dtype_name
from sapwood.engine.model.outline import ModelOutline
from sapwood.engine.model.quantization import is_four_bit
from sapwood.engine.model.stored_model import NotSliceableError
from sapwood.engine.parallel.plan import ParallelPlan

log = logging.getLogger(__name__)


def load_for_sharding(options: Mapping[str, Any], device: torch.device) -> Model:
    """`options` are `Model`'s."""
    options = {**options, "dtype": dtype_name(choose_dtype(options["dtype"], device)), "target_device": device}
    try:
        if options["quantization"]:
            raise InputError(f"a cluster can't shard {options['name']}, which is quantised")
        model: Model = ModelOutline(**options | {"device": str(device)})
    except NotSliceableError as error:
        model = Model(**options | {"device": "cpu"})
        if is_four_bit(model.quantization):
            raise InputError(f"a cluster can't shard {model.name}, which is quantised") from None
        log.warning("Each actor has loaded all of %s before sharding it, because %s.", model.name, error)
    if model.is_vision_language:  # ranks encode different images, so they couldn't all-gather the encoder in step
        model.no_vision_reason = "a sharded model trains only on text"
    return model


def sharded_plan(cluster: ClusterConfig, device: torch.device) -> ParallelPlan:
    """Each plan is imported only here, since that takes seconds."""
    if cluster.backend == "megatron":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it lists the optional kernels that it lacks, none of which is used
            from sapwood.engine.parallel.megatron.plan import MegatronPlan
        return MegatronPlan(device, cluster.tensor_parallel, cluster.pipeline_parallel, cluster.timeout_seconds)
    from sapwood.engine.parallel.fsdp import FullySharded
    from sapwood.engine.parallel.tensor_parallel import TensorParallel

    return (FullySharded if cluster.fsdp else TensorParallel)(device, cluster.tensor_parallel)
