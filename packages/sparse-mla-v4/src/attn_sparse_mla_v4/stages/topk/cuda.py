"""The kernel of csrc/pipeline/topk.cu."""

from torch import Tensor

from attn_core.plugin import load_image
from attn_sparse_mla_v4.stages.registration import stage_op


@stage_op("cuda_topk", writes=("out",))
def forward(logits: Tensor, row_starts: Tensor | None, row_ends: Tensor | None, out: Tensor) -> None:
    load_image("attn_sparse_mla_v4", logits.device).topk(logits, row_starts, row_ends, out)
