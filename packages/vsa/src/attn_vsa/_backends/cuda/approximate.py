"""`approximate_attention` with the image's attention kernels. The steps around them are Triton's."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from attn_core.plugin import custom_op, device_facts
from attn_vsa._backends.cuda import block_sparse
from attn_vsa._backends.triton import approximate as triton
from attn_vsa._ops.approximate.args import ApproximateArgs, Results
from attn_vsa._ops.approximate.exact import exact_on_copies
from attn_vsa._ops.approximate.steps import Grouped


def _exact_in_16_bits(grouped: Grouped, _: triton.Packed, lists: Tensor, counts: Tensor, out: Tensor) -> Tensor:
    return exact_on_copies(block_sparse.forward, grouped, lists, counts, out)


_SM90, _SM100 = (
    replace(triton.STEPS, attend=partial(triton.attend, exact), block_sparse=block_sparse.forward)
    for exact in (partial(triton.exact_in_int8, block_sparse.forward_int8), _exact_in_16_bits)
)


@custom_op("attn_vsa::cuda_approximate")
def forward(args: ApproximateArgs) -> Results:
    return triton.run(_SM90 if device_facts(args.q.device).tensor_cores == "wgmma" else _SM100, args)
