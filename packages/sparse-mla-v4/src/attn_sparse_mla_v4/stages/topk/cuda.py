"""The kernel of csrc/stages/topk.cu."""

from torch import Tensor

from attn_sparse_mla_v4.stages.registration import call_image, stage_op


@stage_op("cuda_topk", writes=("out",))
def forward(logits: Tensor, row_starts: Tensor | None, row_ends: Tensor | None, out: Tensor) -> None:
    call_image("topk", logits, row_starts, row_ends, out)
