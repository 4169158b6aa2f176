"""Times llama.cpp's decoding of the same weights: python benchmarks/step_llama_cpp.py ROWS STEPS f32|f16

It needs `llama-batched-bench` on the PATH. That feeds random tokens, and samples none.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import workloads

PROGRAM = "llama-batched-bench"


def convert(path: Path, precision: str) -> None:
    """Only for timing: the file has no tokenizer, and keeps `transformers`' order of RoPE's dimensions."""
    import gguf
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(workloads.MODEL, dtype="float32")
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        kind = gguf.GGMLQuantizationType[precision.upper() if tensor.ndim == 2 else "F32"]
        writer.add_tensor(
            names.get_name(name, [".weight"]), gguf.quantize(tensor.detach().numpy(), kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    rows, steps, precision, seconds = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], []
    with tempfile.TemporaryDirectory() as folder:
        convert(path := Path(folder, "model.gguf"), precision)
        options = {"-m": path, "-t": os.cpu_count(), "-c": 256 * rows, "--output-format": "jsonl"}
        options |= {"-npp": workloads.DECODING_PROMPT, "-ntg": workloads.DECODED, "-npl": rows}
        command = [PROGRAM, "-pps", "-kvu", *(str(x) for pair in options.items() for x in pair)]
        for _ in range(3 * steps):  # its logger sometimes exits before it has printed the result
            if len(seconds) == steps:
                break
            printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
            seconds += [json.loads(line)["t_tg"] for line in printed.splitlines() if line.startswith("{")]
            workloads.end_turn()
    workloads.report(seconds, [rows * workloads.DECODED] * steps)
