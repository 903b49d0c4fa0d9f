"""Runs VSA beside dense attention, and reports."""

import math
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch.nn.functional import scaled_dot_product_attention

from attn_core import explain
from attn_core.plugin import bench, cli, default_device
from attn_vsa._attention import checked_topk, video_sparse_attention
from attn_vsa._demo import clip, comparison, picture, user_input
from attn_vsa._ops.tiling import Tiling, Triple

_TILE = (4, 4, 4)
# Grid, heads and head_dim. The GPU's are those of Wan 1.3B at 480p.
_CLIPS: dict[str, tuple[Triple, int, int]] = {"cuda": ((21, 30, 52), 12, 128), "cpu": ((21, 18, 30), 2, 64)}


def _inputs(
    file: Path | None, grid_text: str | None, device: torch.device
) -> tuple[list[torch.Tensor], Triple, Triple]:
    """q, k and v on the device, their grid, and the token whose choice is drawn."""
    default_grid, heads, head_dim = _CLIPS[device.type]
    if file is not None and grid_text is None:
        raise ValueError(f"input is {file}, but no grid is given; add --grid T,Y,X, the token grid of q, k and v")
    grid = default_grid if grid_text is None else user_input.parse_grid(grid_text)
    if file is None:
        qkv, token = clip.moving_clip(grid, heads, head_dim, device), clip.first_disc_token(grid)
    else:
        qkv, token = user_input.read_qkv(file, grid), (0, grid[1] // 2, grid[2] // 2)
    dtype = (
        torch.float32 if device.type == "cpu" else torch.float16 if qkv[0].dtype == torch.float16 else torch.bfloat16
    )
    return [x.to(device, dtype) for x in qkv], grid, token


def demo(
    file: Annotated[
        Path | None, cli.path_option("--input", help="A safetensors file with q, k and v in raster order.")
    ] = None,
    grid_text: Annotated[str | None, typer.Option("--grid", metavar="T,Y,X", help="The token grid.")] = None,
    sparsity: Annotated[float, typer.Option(help="The share of tiles to drop.")] = 0.8,
    backend: Annotated[str | None, typer.Option(help="Pin this backend.")] = None,
    out: Annotated[Path, cli.path_option(help="Folder for the pictures.")] = Path("attn-results"),
) -> None:
    """Run Video Sparse Attention on a generated clip or your own tensors, beside dense attention."""
    device = default_device()
    (q, k, v), grid, token = _inputs(file, grid_text, device)
    tiles = math.prod(Tiling.of(grid, _TILE, device).counts)
    count = checked_topk(sparsity, None, tiles)

    def sparse() -> torch.Tensor:
        return video_sparse_attention(q, k, v, grid=grid, sparsity=sparsity, tile=_TILE, backend=backend)

    def dense() -> torch.Tensor:
        queries, keys, values = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(queries, keys, values, enable_gqa=q.shape[2] != k.shape[2]).transpose(1, 2)

    result, exact = sparse().float(), dense().float()
    error = (result - exact).norm() / exact.norm().clamp(min=1e-30)
    seconds = bench.median_seconds({"sparse": sparse, "dense": dense}, device, rounds=9 if device.type == "cuda" else 1)
    out.mkdir(parents=True, exist_ok=True)
    picture.save(out / "vsa.png", v, grid, _TILE, picture.chosen_tiles(q, k, grid, _TILE, count, token), token)

    cli.report(
        f"Video Sparse Attention on {file or 'a generated clip'}",
        input=f"grid {grid}, {q.shape[1]} tokens, {q.shape[2]} heads of {q.shape[3]}, {q.dtype}",
        tiles=f"each query keeps {count} of {tiles} (sparsity {sparsity:g})",
        backend=cli.running_on(explain(sparse).selected, device),
        time=f"{bench.duration(seconds['sparse'])}; dense attention takes {bench.duration(seconds['dense'])}",
        error=f"{error:.2%} against dense attention (relative L2)",
        picture=out / "vsa.png",
    )
    if file is not None:
        compared = comparison.compare(q, k, v, grid, exact)
        compared.save(out / "errors.png")
        cli.say(f"Each method's mean error over the heads, drawn in {out / 'errors.png'}", "bold")
        cli.say(compared.table())
