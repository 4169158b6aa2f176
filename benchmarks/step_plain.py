"""Times a GRPO step in plain transformers and PEFT: python benchmarks/step_plain.py WORKLOAD STEPS MICRO_BATCH"""

import sys
import time

import torch
import workloads
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import DEVICE, GROUP_SIZE, MODEL, PROMPTS_PER_STEP


def load():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32 if DEVICE == "cpu" else torch.bfloat16)
    return model.to(DEVICE).eval(), AutoTokenizer.from_pretrained(MODEL, padding_side="left")


def generate(model, tokenizer, prompts: list[list[int]], max_tokens: int):
    """Whole sequences, their attention mask, and the mask of their replies alone."""
    given = tokenizer.pad({"input_ids": [x for x in prompts for _ in range(GROUP_SIZE)]}, return_tensors="pt").to(
        DEVICE
    )
    ids = model.generate(**given, do_sample=True, temperature=1.0, top_k=0, top_p=1.0, max_new_tokens=max_tokens)
    is_end = (ids[:, given.input_ids.shape[1] :] == tokenizer.eos_token_id).long()
    replies = (is_end.cumsum(1) - is_end == 0).long()
    return ids, torch.cat([given.attention_mask, replies], 1), replies


def logprobs(model, ids, mask, count: int):
    logits = model(input_ids=ids, attention_mask=mask, logits_to_keep=count + 1, use_cache=False).logits[:, :-1]
    return logits.float().log_softmax(-1).gather(2, ids[:, -count:, None])[..., 0]


def main(workload: str, steps: int, micro_batch: int) -> None:
    model, tokenizer = load()
    lora = LoraConfig(r=workloads.LORA_RANK, lora_alpha=workloads.LORA_ALPHA, target_modules="all-linear")
    model = get_peft_model(model, lora, autocast_adapter_dtype=False)
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, workloads.LEARNING_RATE, fused=True)
    chats, seconds, sampled = workloads.prompts(workload, steps), [], []
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    for step in range(steps):
        began, own = time.perf_counter(), prompts[step * PROMPTS_PER_STEP :][:PROMPTS_PER_STEP]
        batch = generate(model, tokenizer, own, workloads.MAX_NEW_TOKENS[workload])
        rewards = torch.rand(PROMPTS_PER_STEP, GROUP_SIZE, device=DEVICE)
        advantages = ((rewards - rewards.mean(1, True)) / rewards.std(1, keepdim=True)).view(-1, 1)
        for ids, mask, replies, weights in zip(*(x.split(micro_batch) for x in (*batch, advantages)), strict=True):
            with torch.no_grad(), model.disable_adapter():
                reference = logprobs(model, ids, mask, replies.shape[1])
            policy = logprobs(model, ids, mask, replies.shape[1])
            kl = (reference - policy).exp() - (reference - policy) - 1
            losses = workloads.BETA_KL * kl - (policy - policy.detach()).exp() * weights
            ((losses * replies).sum() / batch[2].sum()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        sampled.append(int(batch[2].sum()))  # which waits for the device
        seconds.append(time.perf_counter() - began)
    workloads.report(seconds, sampled)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
