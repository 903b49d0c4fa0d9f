"""Video Sparse Attention, and the block-sparse kernels under it."""

from attn_vsa._attention import video_sparse_attention

__all__ = ["video_sparse_attention"]
