"""Times vLLM's sampling of one workload's batches, with an adapter: python benchmarks/step_vllm.py WORKLOAD STEPS"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import workloads

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")


def save_adapter(folder: str) -> None:
    from sapwood import Model
    from sapwood.engine.model.device import MetaReadsZero
    from sapwood.engine.model.weights import Weights, write_weights

    with MetaReadsZero():
        model = Model(workloads.MODEL, device="meta", dtype="bfloat16")
    like = model.trainable_weights(workloads.LORA_RANK, workloads.LORA_ALPHA, model.lora_layers(True, True, False), 0)
    tensors = {name: x.new_full(x.shape, 1e-3, device="cpu") for name, x in like.tensors.items()}
    write_weights(Weights("bench", 0, tensors, like.lora), Path(folder), workloads.MODEL)


def main(workload: str, steps: int) -> None:
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    llm = LLM(workloads.MODEL, max_model_len=4096, enable_lora=True, max_lora_rank=workloads.LORA_RANK)
    params = SamplingParams(
        n=workloads.GROUP_SIZE, max_tokens=workloads.MAX_NEW_TOKENS[workload], logprobs=0, detokenize=False
    )
    chats, seconds, size = workloads.prompts(workload, steps), [], workloads.PROMPTS_PER_STEP
    with tempfile.TemporaryDirectory() as folder:
        save_adapter(folder)
        adapter = LoRARequest("bench", 1, folder)
        llm.chat([{"role": "user", "content": "yes"}], SamplingParams(max_tokens=2), lora_request=adapter)  # loads it
        for start in range(0, len(chats), size):
            began = time.perf_counter()
            llm.chat(chats[start : start + size], params, use_tqdm=False, lora_request=adapter)
            seconds.append(time.perf_counter() - began)
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
