"""Holds a stream back, with a single warp, until a producer has raised its flags."""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr, kernel


@triton.jit
def nanoseconds() -> Int:
    return tl.extra.cuda.globaltimer()


@kernel(("first", "last"))
def await_flags(flags: Ptr, status: Ptr, first: Int, last: Int, timeout_ns: Float) -> None:
    flag, since = first, nanoseconds()
    late = tl.load(status)
    while (flag < last) & (late == 0):
        if tl.atomic_add(flags + flag, 0, sem="acquire") != 0:
            flag, since = flag + 1, nanoseconds()
        else:
            # One thread's clock decides for all, through the atomic's result.
            expired = (nanoseconds() - since).to(tl.float32) > timeout_ns
            late = tl.atomic_max(status, tl.where(expired, flag + 1, 0))
