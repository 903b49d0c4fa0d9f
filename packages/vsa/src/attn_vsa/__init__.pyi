from ._attention import video_sparse_attention

__all__ = ["video_sparse_attention"]
