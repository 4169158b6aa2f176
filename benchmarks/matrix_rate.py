"""This machine's limit: the best rate of a large fp32 matmul, by either of torch's libraries."""

import json
import timeit

import torch

from sapwood.engine.backends.cpu.matmul import cpu_matmul
from sapwood.system.memory import keep_freed_memory

SIDE = 2048

if __name__ == "__main__":
    keep_freed_memory()
    x = torch.randn(SIDE, SIDE)
    ways = lambda: x @ x, lambda: cpu_matmul(x, x), lambda: cpu_matmul(x, x.T)
    seconds = min(min(timeit.repeat(way, number=1, repeat=10)) for way in ways)
    print(json.dumps({"gflops": 2 * SIDE**3 / seconds / 1e9}))
