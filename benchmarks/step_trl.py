"""Times TRL's GRPOTrainer on one workload: python benchmarks/step_trl.py WORKLOAD STEPS MICRO_BATCH"""

import sys
import tempfile
import time

import torch
import workloads
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args, **kwargs) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *args, **kwargs) -> None:
        self.seconds.append(time.perf_counter() - self.began)


def main(workload: str, steps: int, micro_batch: int) -> None:
    episodes = workloads.PROMPTS_PER_STEP * workloads.GROUP_SIZE
    tokens_sampled = []

    def noise(completion_ids, **columns):
        tokens_sampled.append(sum(map(len, completion_ids)))
        return [workloads.noise("", {}) for _ in completion_ids]

    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new length, as `generate` goes
    stopwatch, on_cpu = Stopwatch(), workloads.DEVICE == "cpu"
    with tempfile.TemporaryDirectory() as folder:
        GRPOTrainer(
            model=workloads.MODEL,
            reward_funcs=noise,
            train_dataset=Dataset.from_dict({"prompt": workloads.prompts(workload, steps)}),
            peft_config=LoraConfig(r=workloads.LORA_RANK, lora_alpha=workloads.LORA_ALPHA, target_modules="all-linear"),
            callbacks=[stopwatch],
            args=GRPOConfig(
                output_dir=folder,
                model_init_kwargs={"dtype": torch.float32 if on_cpu else torch.bfloat16},
                use_cpu=on_cpu,
                bf16=not on_cpu,
                gradient_checkpointing=False,
                per_device_train_batch_size=micro_batch,
                gradient_accumulation_steps=episodes // micro_batch,
                num_generations=workloads.GROUP_SIZE,
                max_completion_length=workloads.MAX_NEW_TOKENS[workload],
                temperature=1.0,
                beta=workloads.BETA_KL,
                learning_rate=workloads.LEARNING_RATE,
                max_steps=steps,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            ),
        ).train()
    workloads.report(stopwatch.seconds, tokens_sampled)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
