"""Rows are loaded and stored in panels of 64 channels, but multiplied in halves of 256, since each product is awaited.

Joining and parting only rename registers.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from attn_core._triton import Float

Panels: TypeAlias = tl.tuple


@triton.jit
def _beside(left: Float, right: Float) -> Float:
    return tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), [left.shape[0], 2 * left.shape[1]])


@triton.jit
def _apart(x: Float) -> Panels:
    return tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 0, 2, 1))


@triton.jit
def joined(panels: Panels) -> Panels:
    """The two halves, and the ninth panel if there is one."""
    parts: Panels = ()
    for i in tl.static_range(0, 8, 4):
        parts += (_beside(_beside(panels[i], panels[i + 1]), _beside(panels[i + 2], panels[i + 3])),)
    if len(panels) > 8:
        parts += (panels[8],)
    return parts


@triton.jit
def parted(halves: Panels) -> Panels:
    panels: Panels = ()
    for i in tl.static_range(len(halves)):
        left, right = _apart(halves[i])
        panels += _apart(left) + _apart(right)
    return panels
