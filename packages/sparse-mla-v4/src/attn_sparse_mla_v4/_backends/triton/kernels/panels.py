"""Rows are loaded and stored in panels of 64 channels, but multiplied in halves of 256, since each MMA is awaited.

Joining and parting only rename registers.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from attn_core.plugin.triton import Float

Panels: TypeAlias = tl.tuple


@triton.jit
def _beside(left: Float, right: Float) -> Float:
    return tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), [left.shape[0], 2 * left.shape[1]])


@triton.jit
def _apart(x: Float) -> Panels:
    return tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 0, 2, 1))


@triton.jit
def joined(panels: Panels) -> Float:
    return _beside(_beside(panels[0], panels[1]), _beside(panels[2], panels[3]))


@triton.jit
def parted(halves: Panels) -> Panels:
    panels: Panels = ()
    for i in tl.static_range(len(halves)):
        left, right = _apart(halves[i])
        panels += _apart(left) + _apart(right)
    return panels
