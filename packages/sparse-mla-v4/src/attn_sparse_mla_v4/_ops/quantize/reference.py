"""Both quantisers in plain PyTorch."""

import torch

from attn_core.plugin import caches, custom_op
from attn_sparse_mla_v4._codecs import CODECS
from attn_sparse_mla_v4._ops import quantized, transform
from attn_sparse_mla_v4._ops.quantize.args import QuantizeArgs, QueriesArgs


@custom_op("attn_sparse_mla_v4::reference_quantize", any_address=True)
def quantize(args: QuantizeArgs) -> None:
    x, gain, positions, cos_sin, values, scales, unquantized, eps = args
    rows = transform.transformed(x, gain, eps, None, None, False).to(x.dtype).float()
    if positions is not None and cos_sin is not None:
        rows = caches.rotated(rows.reshape(len(x), -1, caches.VALUE_DIM), positions, cos_sin, inverse=True).view(
            x.shape
        )
    if unquantized is not None:
        unquantized.copy_(rows)
    codes, exponents = caches.to_fp8(rows, quantized.BLOCK, caches.OUTPUT_FLOOR)
    values.copy_(codes)
    padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[-1] % 4))
    scales.copy_(padded.flatten().view(torch.int32).view(scales.shape))


@custom_op("attn_sparse_mla_v4::reference_index_queries", any_address=True)
def index_queries(args: QueriesArgs) -> None:
    q, weights, positions, cos_sin, codes, scales, scaled_weights, scale, hadamard = args
    rows = (
        transform.transformed(q, None, 0, positions, cos_sin, hadamard).bfloat16()
        if positions is not None or hadamard
        else q
    )
    data, factors = CODECS["index-fp8" if scales is None else "index-mxfp4"].encode(rows.flatten(0, 1))
    codes.view(torch.uint8).copy_(data.view(codes.shape))
    scaled_weights.copy_(weights.float() * scale)
    if scales is None:
        scaled_weights.mul_(factors.view(torch.float32).view(weights.shape))
    else:
        scales.copy_(factors.view(torch.int32).view(weights.shape))
