"""Writes the PTX that Triton makes for sm_100a of (a b) c. The second product takes its A from tensor memory."""

import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def chain(a, b, c, out, k_major: tl.constexpr):
    long, short = tl.arange(0, 128), tl.arange(0, 64)
    rows = (tl.program_id(0) * 128 + long[:, None]) * 64 + short[None, :]
    if k_major:
        first, second = tl.load(b + short[:, None] + long[None, :] * 64), tl.load(c + long[:, None] + short * 128)
    else:
        first, second = tl.load(b + short[:, None] * 128 + long[None, :]), tl.load(c + long[:, None] * 64 + short)
    tl.store(out + rows, tl.dot(tl.dot(tl.load(a + rows), first).to(first.dtype), second))


dtype, major, destination = sys.argv[1:]
signature = {**dict.fromkeys("abc", f"*{dtype}"), "out": "*fp32", "k_major": "constexpr"}
aligned = {(i,): [["tt.divisibility", 16]] for i in range(4)}
source = triton.compiler.ASTSource(chain, signature, {"k_major": major == "k"}, aligned)
Path(destination).write_text(triton.compile(source, GPUTarget("cuda", 100, 32), {"num_warps": 4}).asm["ptx"])
