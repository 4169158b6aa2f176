"""Compiles every Triton kernel for a card that needn't be here: python tests/compile_kernels.py 89 bfloat16

The kernels' own launchers are called on the meta device, so each is compiled with the arguments that it really gets.
It fails if one spills registers or needs more shared memory than that card has.
"""

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from sapwood.engine.backends.cuda.decode_attention import DecodeStates, DecodeStep, decode_attend
from sapwood.engine.backends.cuda.layer_kernels import CudaLayerOps
from sapwood.engine.backends.cuda.logprob_kernels import fused_pick
from sapwood.engine.backends.cuda.recurrent.convolution import CudaConvolution
from sapwood.engine.backends.cuda.recurrent.gated_delta import CudaDeltaRule
from sapwood.engine.backends.cuda.sampling_kernels import CudaVocabularyOps
from sapwood.engine.backends.generic.attention import AttentionSpec

CAPABILITY = int(sys.argv[1])
DTYPE = getattr(torch, sys.argv[2])
SHARED_BYTES = (99 if CAPABILITY >= 80 else 64) * 1024
faults, seen = [], set()


def compile_only(kernel, *arguments, grid, warmup, **keywords):
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in keywords}
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    fixed = {x.name: given[x.name] for x in kernel.params if x.is_constexpr or given[x.name] is None}
    signature = {name: "constexpr" if name in fixed else mangle_type(given[name]) for name in kernel.arg_names}
    if (key := repr((kernel.__name__, signature, fixed))) in seen:
        return
    seen.add(key)
    aligned = {
        (x.num,): [["tt.divisibility", 16]]
        for x in kernel.params
        if x.name not in fixed and not x.do_not_specialize
        if torch.is_tensor(given[x.name]) or given[x.name] % 16 == 0
    }
    target = GPUTarget("cuda", CAPABILITY, 32)
    compiled = triton.compile(ASTSource(kernel, signature, fixed, aligned), target, options)
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    print(line := f"{kernel.__name__} {registers=} {spilled=} shared={compiled.metadata.shared} {fixed}")
    may_spill = torch.float32 == DTYPE and "logs" in given  # without tensor cores, the delta rule's tiles don't fit
    if (spilled and not may_spill) or compiled.metadata.shared > SHARED_BYTES:
        faults.append(line)


def launch_all(hidden, heads, kv_heads, dim, window, softcap):
    def empty(*shape, dtype=DTYPE):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)

    step, pool, ops = DecodeStep.view(empty(4096, dtype=torch.long), 8), empty(99, kv_heads, dim), CudaLayerOps()
    DecodeStates(SimpleNamespace(pools={(0, "key"): pool, (0, "value"): pool}), step.slots).extend(0, pool, pool)
    spec = AttentionSpec(0.1, window, softcap, empty(heads) if window else None)
    decode_attend(empty(8, heads, dim), pool, pool, spec, step, empty(8, 4096, dtype=torch.int32))
    norms = [SimpleNamespace(weight=empty(size).detach(), variance_epsilon=1e-6) for size in (hidden, dim)]
    for output in (
        ops.norm(norms[0], empty(8, hidden)),
        ops.rotate(norms[1], empty(8, heads, dim), empty(8, 1, dim), empty(8, 1, dim)),
        ops.gate(empty(8, 64), empty(8, 64)),
        fused_pick(empty(8, 151_936, dtype=torch.float32), step.slots, step.slots, True),
    ):
        output.sum().backward()


def launch_recurrent_and_sampling():
    def empty(*shape, dtype=DTYPE):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)

    pool, rows = empty(9, 32, 128, 128, dtype=torch.float32), empty(8, dtype=torch.long)
    inputs = [*empty(3, 8, 99, 32, 128), empty(8, 99, 32, dtype=torch.float32), empty(8, 99, 32)]
    CudaDeltaRule()(inputs, None, None)[0].sum().backward()
    CudaDeltaRule().step([x[:, 0] for x in inputs], pool, rows)
    CudaConvolution(None, empty(8192, 4).detach(), None, "silu").convolve(empty(8, 99, 8192)).sum().backward()
    CudaVocabularyOps().inverse_cdf(empty(8, 248_320, dtype=torch.float32), empty(8, 1, dtype=torch.float32))


if __name__ == "__main__":
    JITFunction.run = compile_only
    launch_all(4096, 32, 8, 128, None, None)  # Qwen3-8B
    launch_all(576, 9, 3, 64, None, None)  # SmolLM2-135M
    launch_all(3584, 16, 8, 256, 4096, 50.0)  # Gemma 2 9B, with sinks added
    launch_recurrent_and_sampling()  # Qwen3.5-4B
    sys.exit("\n".join(faults) or None)
