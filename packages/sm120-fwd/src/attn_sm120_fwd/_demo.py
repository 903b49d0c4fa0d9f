"""Attention under a mask, with a picture of the mask and of its tiles' classes."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from attn_core import attention, explain, masks
from attn_core.plugin import bench, checks, cli, default_device
from attn_sm120_fwd._backends.mma import plan, tiling

EMPTY, PARTIAL, FULL = range(3)
_HEADS, _DIM = 4, 128


def classes_of_cells(cells: torch.Tensor, rows: int, keys: int) -> torch.Tensor:
    def any_in_tile(x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.max_pool2d(x[None].float(), (rows, keys), ceil_mode=True)[0].int()

    return any_in_tile(cells) + 1 - any_in_tile(~cells)


def classes_of_plan(made: plan.Plan) -> torch.Tensor:
    """Of the first sequence and head."""
    bits = made.words[0, 0].unflatten(1, (-1, 2))[..., None] >> torch.arange(32, device=made.words.device) & 1
    return bits.sum(2).flatten(1)[:, : -(-made.made_for[1] // made.made_for[3])].int()


def _masks(tokens: int, device: torch.device) -> dict[str, masks.Mask]:
    return {
        "documents": masks.documents((torch.tensor([0, 0.15, 0.6, 0.7, 1], device=device) * tokens).int()),
        "prefix": masks.prefix_lm(tokens // 3, tokens, device=device),
        "hstu": masks.hstu(tokens // 8, tokens // 2, tokens - tokens // 8 - tokens // 2, group=48, device=device),
        "step": masks.multi_token_step(tokens - 6, 0, device=device),
    }


def _draw(path: Path, cells: torch.Tensor, classes: torch.Tensor) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    titles = "Visible cells", "Tiles: empty (white), partial (light) and full (dark)"
    for axes, title, picture in zip(figure.subplots(1, 2), titles, (cells * FULL, classes), strict=True):
        axes.imshow(picture.cpu(), cmap="Blues", vmin=EMPTY, vmax=FULL, aspect="auto", interpolation="nearest")
        axes.set(title=title, xlabel="keys", ylabel="queries")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def demo(
    mask: Annotated[str, typer.Option(help="documents, prefix, hstu or step.")] = "documents",
    tokens: Annotated[int, typer.Option(min=8, max=8192)] = 2048,
    out: Annotated[Path, cli.path_option(help="Folder for masks.png.")] = Path("attn-results"),
) -> None:
    """Run attention on random tokens under a mask, and draw the tiles that the kernel skips."""
    device = default_device()
    if mask not in (known := _masks(tokens, device)):
        raise ValueError(f"mask is {mask!r}; it takes {checks.one_of(known)}")
    q, k, v = torch.randn(3, 1, tokens, _HEADS, _DIM, generator=torch.Generator().manual_seed(0)).to(
        device, torch.bfloat16
    )
    prepared, cells = plan.prepare_mask(known[mask], q, k), masks.dense(known[mask], tokens, tokens)[0, 0]
    shape = next(each for each in tiling.TILINGS if each.dim == _DIM)
    selected = explain(attention, q, k, v, mask=prepared).selected
    made = plan.plan_for(prepared.mask, q, k) if selected == "sm120.mma" else None
    classes = classes_of_plan(made) if made else classes_of_cells(cells, shape.rows, shape.keys)
    exact = attention(q.float(), k.float(), v.float(), mask=cells, backend="reference")
    error = (attention(q, k, v, mask=prepared) - exact).norm() / exact.norm()
    seconds = bench.median_seconds(
        {"": lambda: attention(q, k, v, mask=prepared)}, device, rounds=3, replays=made is not None
    )[""]
    _draw(out / "masks.png", cells, classes)

    empty, partial, full = (int((classes == kind).sum()) for kind in (EMPTY, PARTIAL, FULL))
    cli.report(
        f"Attention under the mask {mask!r}, over {tokens} random tokens",
        cells=f"{cells.float().mean():.0%} are visible",
        tiles=f"{empty} empty, {partial} partial, {full} full",
        backend=selected,
        time=bench.duration(seconds),
        error=f"{error:.2%} against the reference in fp32 (relative L2)",
        picture=out / "masks.png",
    )
