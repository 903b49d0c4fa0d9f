"""Conformance scenarios of the three steps. Each step gets the reference's inputs, and must give its results."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from attn_core.plugin import conformance, resolve
from attn_vsa._ops.attend.args import AttendArgs
from attn_vsa._ops.pool.args import PoolArgs
from attn_vsa._ops.select.args import SelectArgs
from attn_vsa._ops.tiling import Blocks, count_blocks


@dataclass(frozen=True)
class _Step:
    args: Any
    limit: float
    """Of the relative L2 error. The lists of a selection must be equal."""

    def launch(self, backend: str, dtype: torch.dtype | None = None) -> list[torch.Tensor]:
        if not isinstance(self.args, AttendArgs):
            return list(resolve(self.args, backend)(self.args))
        leaves: Any = {
            name: x.to(dtype).detach().requires_grad_()
            for name, x in zip(AttendArgs._fields, self.args[:4], strict=False)
            if isinstance(x, torch.Tensor)
        }
        out = resolve(args := self.args._replace(**leaves), backend)(args)[0]
        return [out, *torch.autograd.grad(out, list(leaves.values()), self.args.q.flip(1).to(out.dtype))]

    def check(self, backend: str) -> None:
        for place, (got, exact) in enumerate(
            zip(self.launch(backend), self.launch("reference", torch.float32), strict=True)
        ):
            error, size = (got.detach().float() - exact.detach()).norm(), exact.detach().float().norm()
            conformance.require(
                error <= self.limit * size * got.is_floating_point(),
                f"result {place} has relative error {error / size:.3g}",
            )


def _step(
    inputs: conformance.Inputs, *, step: int, prefix: tuple[int, ...] = (), kv_heads: int = 4, gated: bool = True
) -> _Step:
    size, dim, grid = inputs.dims.get("block_size", 64), inputs.dims.get("head_dim", 64), (9, 10, 13)
    tile, tokens = (4, 4, size // 16), sum(prefix) + math.prod(grid)
    blocks = Blocks(size, None, None, count_blocks(prefix, grid, tile)[0], prefix, grid, tile)
    q, k, v, gate = (inputs.normal(1, tokens, heads, dim) for heads in (4, kv_heads, kv_heads, 4))
    pool = PoolArgs(q, k, v if gated else None, blocks)
    q_means, k_means, v_means = resolve(pool, "reference")(pool) if step else (q, k, v)
    select = SelectArgs(q_means, k_means, v_means if gated else None, blocks.prefix_blocks, 5, dim**-0.5)
    if step < 2:
        return _Step(select if step else pool, 1e-4)
    indices, coarse = resolve(select, "reference")(select)
    stage: tuple[Any, Any, Any, Any] = (coarse, q_means, k_means, v_means) if gated else (None, None, None, None)
    return _Step(
        AttendArgs(
            q, k, v, gate if gated else None, blocks, indices, dim**-0.5, *stage, True, fine_backend="reference"
        ),
        2e-2,
    )


def _scenarios(step: int) -> dict[str, conformance.Scenario]:
    return {
        "no_gate": partial(_step, step=step, gated=False),
        "prefix_gqa": partial(_step, step=step, prefix=(70, 5), kv_heads=2),
    }


POOL, SELECT, ATTEND = map(_scenarios, range(3))
