"""`MegatronPlan`: tensor, pipeline and data parallelism, with Megatron's layers, process groups and 1F1B schedule.

The trained tensors keep `transformers`' names and layout, so the optimizer and checkpoints are those of any plan.
Megatron's parameters are made from them for the length of a batch, in the model's dtype.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from sapwood.core.errors import InputError, SapwoodError
from sapwood.engine.backends.megatron_stage import install_stage
from sapwood.engine.model.base_model import Model
from sapwood.engine.model.probe import agree
from sapwood.engine.model.weights import Weights
from sapwood.engine.parallel.collectives import VocabularyParallel
from sapwood.engine.parallel.megatron.layout import EMBEDDING, HEAD, Fused, Stage
from sapwood.engine.parallel.megatron.on_cpu import stand_in_for_cuda
from sapwood.engine.parallel.plan import Score
from sapwood.engine.parallel.process_group import ProcessGroup, Value
from sapwood.engine.parallel.sharded import ShardedPlan
from sapwood.engine.scoring.datum import Datum, check_data
from sapwood.engine.scoring.score import BatchScorer
from sapwood.engine.tree.micro_batches import MicroBatch
from sapwood.engine.tree.pipeline_states import PipelineStates
from sapwood.system.progress import note_progress


class MegatronPlan(ShardedPlan):
    def __init__(self, device: torch.device, tensor_parallel: int, pipeline_parallel: int, seconds: float) -> None:
        if device.type == "cpu":
            stand_in_for_cuda()
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            tensor_parallel,
            pipeline_parallel,
            distributed_timeout_minutes=math.ceil(seconds / 60),
            create_gloo_process_groups=False,
        )
        data, tensor = parallel_state.get_data_parallel_group(), parallel_state.get_tensor_model_parallel_group()
        super().__init__(device, ProcessGroup(data), ProcessGroup(tensor))
        self._pipeline = ProcessGroup(parallel_state.get_pipeline_model_parallel_group())

    def apply(self, model: Model, adapter: Weights | None) -> Weights:
        config, tensor, pipeline = model.module.config, self.tensor_group.share, self._pipeline.share
        assert not adapter, "the config refuses one"
        if model.backend.name == "padded":
            raise InputError(f"Megatron needs prefix sharing, which {model.name} can't use: {model.backend.reason}")
        self.model, self._stage = model, Stage.of(config, model.shapes, tensor, pipeline)
        self.split, self.shards = self._stage.split, self._stage.shards
        expected = _plain_logprobs(model)
        self._gpt = install_stage(model, tensor, pipeline)
        if tensor.count > 1:
            model.head.op = VocabularyParallel(model.head.op, self.tensor_group)
        trial = {name: shard.of(model.base.tensors[name]).to(self.device) for name, shard in self.shards.items()}
        model.device = self.device
        model.decoder.rotary_emb.to(self.device)
        if not all(self.world.gather(agree(self._probe_logprobs(Weights("trial", 0, trial)), expected, 0.05))):
            raise SapwoodError(f"in a trial, Megatron gave other log-probs for {model.name} than transformers does")
        del trial
        tensors = {}
        for name, shard in self.shards.items():
            tensors[name] = model.read(name, shard).to(self.device, torch.float32)
            note_progress()
        return self.full_weights(tensors)

    @torch.no_grad()
    def _probe_logprobs(self, weights: Weights) -> Tensor:
        data = [Datum(model_input=ids[:-1], target_tokens=ids[1:]) for ids in self.model.probe.ids.tolist()]
        scorer = BatchScorer(self.model, check_data(data, self.model), new_states=self.new_states)
        self.run(scorer, scorer.schedule.forward, weights, scorer.score)
        own = torch.stack([scorer.outputs["logprobs"][scorer.spans[i]] for i in range(len(data))])
        return self._pipeline.gather(own.cpu())[-1]

    def new_states(self, batches: Sequence[MicroBatch]) -> PipelineStates:
        return PipelineStates()

    def run(self, scorer: BatchScorer, batches: Sequence[MicroBatch], weights: Weights, score: Score) -> None:
        if not batches:
            return
        with self.using(weights):
            get_forward_backward_func()(
                forward_step_func=partial(self._forward_step, scorer, score, torch.is_grad_enabled()),
                data_iterator=iter(batches),
                model=self._gpt,
                num_microbatches=len(batches),
                seq_length=self.model.token_budget,
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
            )

    def _forward_step(
        self, scorer: BatchScorer, score: Score, trains: bool, batches: Iterator[MicroBatch], gpt: Any
    ) -> tuple[Tensor, Any]:
        """The last stage gives a scalar whose gradient is the loss's, and the others their hidden states."""
        batch, received = next(batches), gpt.decoder.input_tensor
        note_progress()
        with torch.set_grad_enabled(trains and not batch.is_repeated):
            if gpt.post_process:
                scored, output = score(batch), torch.zeros((), device=self.device)
                for values, grad in zip(*scorer.gradients(scored), strict=True) if torch.is_grad_enabled() else ():
                    output = output + values @ grad
            else:
                output = scorer.hidden(batch)[:, None]
        if trains and received is not None:  # the stage before waits for a gradient, even from a pass with no graph
            output = output + received[:0].sum()
        return output, lambda loss: (loss, 0, {})

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        made: dict[Fused, Tensor] = {}
        for fused in set(self._stage.parameters.values()):
            made[fused] = parameter = fused.join(weights.tensors).to(self.model.dtype)
            if fused.groups == 1 and parameter.dtype == torch.float32:  # the two can then share their memory
                for name, part in zip(fused.names, fused.split(parameter, weights.tensors), strict=True):
                    weights.tensors[name].data = part
            if torch.is_grad_enabled():
                parameter.requires_grad_().register_post_accumulate_grad_hook(partial(_pass_on, fused, weights.tensors))
        self._hold({key: made[fused] for key, fused in self._stage.parameters.items()})
        try:
            yield
        finally:
            self._hold(dict.fromkeys(self._stage.parameters, torch.empty(0, device=self.device)))
            self._gpt.set_input_tensor(None)

    def _hold(self, parameters: Mapping[str, Any]) -> None:
        for key, parameter in parameters.items():
            path, _, attribute = key.rpartition(".")
            self._gpt.get_submodule(path)._parameters[attribute] = parameter
        if self._gpt.post_process:
            self.model.head._parameters["weight"] = parameters["output_layer.weight"]

    def gather_results(self, own: Value) -> list[Value]:
        return super().gather_results(self._pipeline.gather(own)[-1])

    def sum_over_replicas(self, gradients: Mapping[str, Tensor]) -> None:
        """Tied embeddings are on the first stage and the last. A value head is on all, and trains on the last."""
        if EMBEDDING in gradients and HEAD not in self.model.shapes and self._pipeline.share.count > 1:
            ProcessGroup(parallel_state.get_embedding_group()).all_reduce(gradients[EMBEDDING])
        self._pipeline.all_reduce_together([x for name, x in gradients.items() if name not in self.shards])
        super().sum_over_replicas(gradients)


def _plain_logprobs(model: Model) -> Tensor:
    """The probe's, with no kernel of the back end: a model that had to be loaded whole is not yet on their device."""
    logits = torch.nn.functional.linear(model.probe.hidden[:, :-1], model.head.weight).float().cpu()
    return logits.log_softmax(2).gather(2, torch.from_numpy(model.probe.ids[:, 1:, None]))[..., 0].to(model.dtype)


def _pass_on(fused: Fused, trained: Mapping[str, Tensor], parameter: Any) -> None:
    """Adds a micro-batch's gradient to the trained tensors' in fp32, as soon as it is known, and frees it."""
    for name, part in zip(fused.names, fused.split(parameter.grad, trained), strict=True):
        if (total := trained[name].grad) is None:
            trained[name].grad = part.to(torch.float32).contiguous()
        else:
            total.add_(part)
    parameter.grad = None
