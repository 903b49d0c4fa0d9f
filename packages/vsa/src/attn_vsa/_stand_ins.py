"""The library that this package can stand in for."""

from attn_core.plugin.stand_ins import Module, StandIn

_SUFFIXES = (
    "",
    ".block_sparse_attn",
    ".block_sparse_attn_256",
    ".block_sparse_attn_bwd_sm100a",
    ".block_sparse_attn_sm100a",
    ".block_sparse_attn_varlen",
    ".ops",
    ".triton_kernels",
    ".triton_kernels.fused_compress_topk",
    ".triton_kernels.index",
    ".vsa_utils",
)

FASTVIDEO_KERNEL = StandIn(
    name="fastvideo_kernel",
    distribution=("fastvideo-kernel", "0.3.5"),
    modules=tuple(Module(f"fastvideo_kernel{each}", f"attn_vsa.compat.fastvideo_kernel{each}") for each in _SUFFIXES),
)
