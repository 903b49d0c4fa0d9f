from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attn_core.plugin import Implementation, Plugin, Support


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: None, causal: bool, left: int, right: int, scale: float, with_lse: bool
) -> tuple[Tensor, None]:
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True).transpose(1, 2), None


SDPA = Implementation(
    name="example.sdpa",
    op="attention",
    forward="attn_example:forward",
    supports=Support(dims={"head_dim": (64, 128)}, features=("gqa",), backward=True),
    priority=5,
)
PLUGIN = Plugin(api_version=1, implementations=(SDPA,))
