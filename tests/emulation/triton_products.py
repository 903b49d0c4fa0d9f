"""Writes the PTX that Triton makes for sm_100a of one product for each cluster. Both operands are stored K-major."""

import sys
from pathlib import Path
from typing import NamedTuple


class Form(NamedTuple):
    dtype: str
    m: int
    n: int
    k: int
    ctas: int = 1
    is_scaled: bool = False


FORMS = {
    **{f"e4m3-{m}x{n}": Form("fp8e4nv", m, n, 128) for m, n in ((64, 16), (64, 64), (64, 128), (128, 64), (128, 128))},
    **{f"mxfp4-128x{n}": Form("u8", 128, n, 256, is_scaled=True) for n in (64, 128)},
    "mxfp8-128x64": Form("fp8e4nv", 128, 64, 128, is_scaled=True),
    "bf16-pair-128x256": Form("bf16", 128, 256, 64, ctas=2),
}

if __name__ == "__main__":
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon._runtime import GluonASTSource
    from triton.experimental.gluon.language.nvidia import blackwell, hopper

    @triton.jit
    def scaled(a, b, a_scales, b_scales, out, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr):
        rows, columns = tl.program_id(0) * m + tl.arange(0, m)[:, None], tl.arange(0, n)
        kind: tl.constexpr = "e2m1" if a.dtype.element_ty == tl.uint8 else "e4m3"
        width: tl.constexpr = k // 2 if kind == "e2m1" else k
        codes, blocks = tl.arange(0, width), tl.arange(0, k // 32)
        x, y = tl.load(a + rows * width + codes), tl.load(b + columns * width + codes[:, None])
        of_x = tl.load(a_scales + rows * (k // 32) + blocks)
        of_y = tl.load(b_scales + columns[:, None] * (k // 32) + blocks)
        tl.store(out + rows * n + columns, tl.dot_scaled(x, of_x, kind, y, of_y, kind))

    @gluon.jit
    def places(rows: gl.constexpr, columns: gl.constexpr, row_stride, column_stride, layout: gl.constexpr):
        down, across = gl.arange(0, rows, gl.SliceLayout(1, layout)), gl.arange(0, columns, gl.SliceLayout(0, layout))
        return down[:, None] * row_stride + across[None, :] * column_stride

    @gluon.jit
    def plain(a, b, a_scales, b_scales, out, m: gl.constexpr, n: gl.constexpr, k: gl.constexpr):
        """The sums are loaded in the shape 16x256b. A pair's B is MN-major in shared memory."""
        is_pair: gl.constexpr = gl.num_ctas() == 2
        by_row: gl.constexpr = [[1, 0]] if is_pair else []
        by_column: gl.constexpr = [[0, 1]] if is_pair else []
        x = gl.load(
            a + gl.program_id(0) * m * k + places(m, k, k, 1, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], by_row))
        )
        y = gl.load(b + places(k, n, 1, k, gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1], by_column)))
        bits: gl.constexpr = x.dtype.primitive_bitwidth
        x = gl.allocate_shared_memory(x.dtype, [m, k], gl.NVMMASharedLayout(128, bits, cga_layout=by_row), x)
        of_y: gl.constexpr = gl.NVMMASharedLayout(128, bits, transposed=not is_pair, cga_layout=by_column)
        y = gl.allocate_shared_memory(y.dtype, [k, n], of_y, y)
        held: gl.constexpr = blackwell.TensorMemoryLayout((m // gl.num_ctas(), n), 1, (gl.num_ctas(), 1), is_pair)
        sums, done = blackwell.allocate_tensor_memory(gl.float32, [m, n], held), blackwell.mbarrier.allocate_mbarrier()
        blackwell.mbarrier.init(done, count=1)
        blackwell.fence_async_shared(cluster=is_pair)
        if is_pair:
            hopper.cluster.arrive()
            hopper.cluster.wait()
        blackwell.tcgen05_mma(x, y, sums, use_acc=False, mbarriers=[done])
        blackwell.mbarrier.wait(done, 0)
        loaded: gl.constexpr = blackwell.get_tmem_reg_layout(gl.float32, (m, n), held, 4, "16x256b", by_row)
        gl.store(out + gl.program_id(0) * m * n + places(m, n, n, 1, loaded), sums.load(loaded))

    for name, (dtype, *sizes, ctas, is_scaled) in FORMS.items():
        pointers = {"a": dtype, "b": dtype, "a_scales": "u8", "b_scales": "u8", "out": "fp32"}
        signature = {**{each: f"*{kind}" for each, kind in pointers.items()}, **dict.fromkeys("mnk", "constexpr")}
        source, kernel = (triton.compiler.ASTSource, scaled) if is_scaled else (GluonASTSource, plain)
        aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(pointers))}
        compiled = triton.compile(
            source(kernel, signature, dict(zip("mnk", sizes, strict=True)), aligned),
            GPUTarget("cuda", 100, 32),
            {"num_warps": 4, "num_ctas": ctas},
        )
        (Path(sys.argv[1]) / f"{name}.ptx").write_text(compiled.asm["ptx"])
