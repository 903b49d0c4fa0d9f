from ._approximate import approximate_attention
from ._attention import video_sparse_attention
from ._ops.approximate.args import Approximation

__all__ = ["Approximation", "approximate_attention", "video_sparse_attention"]
