"""This machine's limit: the best rate of a large fp32 matmul, by Sapwood's kernel or either of torch's libraries."""

import json
import timeit

import torch

from sapwood.engine.backends.cpu.kernels.matmul import matmul, pack
from sapwood.system.memory import keep_freed_memory

SIDE = 2048

if __name__ == "__main__":
    keep_freed_memory()
    x, weight = torch.randn(SIDE, SIDE), torch.randn(SIDE, SIDE).bfloat16().float()
    packed = pack(weight)
    ways = {"torch": lambda: x @ weight, "kernel": lambda: matmul(x, weight, packed)}
    if torch.backends.mkldnn.is_available():
        ways["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    rates = {name: 2 * SIDE**3 / min(timeit.repeat(way, number=1, repeat=15)) / 1e9 for name, way in ways.items()}
    print(json.dumps({"gflops": max(rates.values()), **rates}))
