"""The four kernels behind PyTorch's `scaled_dot_product_attention`, through their own ops, which give the lse."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad

from attn_backend_select._backends._flash_family import Piece, attend
from attn_backend_select._backends._layout import Results, in_pieces
from attn_backend_select._rules import details_of, widths_of
from attn_core import AttentionArgs
from attn_core.plugin import Call, softmax

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool, float, float, bool], Results]
"""Takes q, k and v with the heads first, a bias, top-left causal, the scale, dropout and whether the lse is needed."""

_aten = torch.ops.aten
_BIAS_ALIGNMENT, _CUDNN_TILE = 16, 128


def flash(args: AttentionArgs) -> Results:
    def kernel(piece: Piece) -> Results:
        q, k, v, _, packing, window, causal, with_lse = piece
        # Unlike SDPA's, this op's causal is bottom-right.
        out, lse, *_ = _aten._flash_attention_forward(
            q,
            k,
            v,
            *(packing or (None, None, q.shape[1], k.shape[1])),
            args.dropout,
            causal,
            False,
            scale=args.scale,
            window_size_left=window[0],
            window_size_right=window[1],
        )
        return out, lse if with_lse else None

    return attend(kernel, args)


def _with_bias(args: AttentionArgs) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """q, k, v, the bias, and which rows see anything. The others see every key, or some kernels would give NaN."""
    seen = args.visibility()
    if seen.is_visible is None:
        return seen.q, seen.k, seen.v, None, None
    (batch, queries, heads, _), keys = seen.q.shape, seen.k.shape[1]
    shape = (batch if seen.by_batch else 1, heads if seen.by_head else 1, queries, keys)
    indices = (torch.arange(size, device=seen.q.device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(shape))
    visible = seen.is_visible(*indices).expand(shape)
    sees_any = visible.any(3, keepdim=True)
    bias = seen.q.new_zeros(*shape[:3], keys + -keys % _BIAS_ALIGNMENT)[..., :keys]
    return seen.q, seen.k, seen.v, bias.masked_fill_(visible != sees_any, -torch.inf), sees_any


def _masking(kernel: Kernel) -> Callable[..., Results]:
    def forward(args: AttentionArgs) -> Results:
        q, k, v, (left, right), shape, with_lse = args.q, args.k, args.v, args.band, args.q.shape[:3], args.with_lse
        is_plain = args.mask is None and args.sequences is None and left < 0
        bias, sees_any, is_causal = None, None, bool(is_plain and right == 0 and q.shape[1] == k.shape[1])
        if not is_causal and not (is_plain and (right < 0 or q.shape[1] == 1)):
            q, k, v, bias, sees_any = _with_bias(args)
        needs_lse = with_lse or q.requires_grad or k.requires_grad or v.requires_grad

        def piece(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Results:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            out, lse = kernel(q, k, v, bias, is_causal, args.scale, args.dropout, needs_lse)
            return out.transpose(1, 2), lse

        out, lse = in_pieces(piece, q, k, v, bias)
        out = out if sees_any is None else out.where(sees_any.transpose(1, 2), 0)
        if lse is None or not with_lse:
            return out.reshape(*shape, -1).contiguous(), None
        lse = lse.detach() if sees_any is None else lse.detach().where(sees_any[..., 0], -torch.inf)
        return out.reshape(*shape, -1).contiguous(), lse.mT.reshape(shape).contiguous()

    return forward


@_masking
def cudnn(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool, scale: float, dropout: float, needs_lse: bool
) -> Results:
    if (needs_lse or dropout) and not is_causal and k.shape[2] % _CUDNN_TILE == _CUDNN_TILE // 2:
        # Its backward does not mask a last tile that is half full. The missing keys then weigh exp(-lse), which
        # overflows if all scores are low. So they are supplied, and hidden.
        bias = q.new_zeros(1, 1, 1, k.shape[2]) if bias is None else bias
        bias = pad(bias, (0, _CUDNN_TILE // 2), value=-torch.inf).expand(-1, -1, q.shape[2], -1)
        k, v = (pad(x, (0, 0, 0, _CUDNN_TILE // 2)) for x in (k, v))
    out, lse, *_ = _aten._scaled_dot_product_cudnn_attention(q, k, v, bias, needs_lse, dropout, is_causal, scale=scale)
    return out, lse.reshape(q.shape[:3]) if needs_lse else None


@_masking
def efficient(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool, scale: float, dropout: float, needs_lse: bool
) -> Results:
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    bias = None if bias is None else bias.expand(*q.shape[:3], -1)
    out, lse, *_ = _aten._scaled_dot_product_efficient_attention(
        q, k, v, bias, needs_lse, dropout, is_causal, scale=scale
    )
    return out, lse[..., : q.shape[2]] if needs_lse else None


@_masking
def math(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool, scale: float, dropout: float, needs_lse: bool
) -> Results:
    with softmax.full_precision(q):
        out, _ = _aten._scaled_dot_product_attention_math(
            q, k, v, bias, dropout, is_causal, scale=scale, enable_gqa=True
        )
    return out, None


def _asking(kind: SDPBackend, can_use: Callable[[Any], bool]) -> Callable[[Call], Iterator[str]]:
    def refusals(call: Call) -> Iterator[str]:
        """PyTorch's limits move between releases, so it is asked about small tensors of the call's kind."""
        details, (width, value_width) = details_of(call), widths_of(call)
        queries, keys = (1 if count == 1 else 64 for count in (details.queries, details.keys))
        gpus = range(torch.cuda.device_count())
        index = next(i for i in gpus if torch.cuda.get_device_capability(i) == call.device.capability)
        with torch.inference_mode(False), torch.set_grad_enabled(call.needs_grad), torch.cuda.device(index):
            q, k, v = (
                torch.empty(1, 1, count, size, dtype=call.dtype, device=index, requires_grad=call.needs_grad)
                for count, size in ((queries, width), (keys, width), (keys, value_width))
            )
            with sdpa_kernel(kind):
                is_accepted = can_use(cuda.SDPAParams(q, k, v, None, details.dropout, False, False))
        if not is_accepted:
            yield f"PyTorch's {can_use.__name__} refuses it"

    return refusals


flash_refusals = _asking(SDPBackend.FLASH_ATTENTION, cuda.can_use_flash_attention)
cudnn_refusals = _asking(SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention)
efficient_refusals = _asking(SDPBackend.EFFICIENT_ATTENTION, cuda.can_use_efficient_attention)
