from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attn_core import AttentionArgs
from attn_core.plugin import Implementation, Plugin, Support


def forward(args: AttentionArgs) -> tuple[Tensor, None]:
    q, k, v = (x.transpose(1, 2).contiguous() for x in (args.q, args.k, args.v))
    return scaled_dot_product_attention(q, k, v, scale=args.scale, enable_gqa=True).transpose(1, 2), None


SDPA = Implementation(
    name="example.sdpa",
    op="attention",
    forward="attn_example:forward",
    supports=Support(dims={"head_dim": (64, 128)}, features=("gqa",), backward=True),
    priority=5,
)
PLUGIN = Plugin(api_version=2, implementations=(SDPA,))
