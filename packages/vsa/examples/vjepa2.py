"""Runs the video encoder V-JEPA 2 on your clip with dense attention, and with `approximate_attention` in every layer.

    pip install transformers av
    python vjepa2.py clip.mp4 --max-error 0.05

It downloads facebook/vjepa2-vitl-fpc64-256 (MIT licence, 1.3 GB). On two CPU cores it takes some minutes.
"""

import itertools
import time
from pathlib import Path
from typing import Annotated, Any

import av
import torch
import typer
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate
from transformers import AttentionInterface, AutoModel

from attn_vsa import approximate_attention

MEAN, SPREAD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def read_clip(path: Path, frames: int, side: int) -> Tensor:
    """[1, frames, 3, side, side]: the middle square of every second frame. A short clip starts again."""
    try:
        with av.open(path) as container:
            decoded = itertools.islice(container.decode(video=0), 0, 2 * frames, 2)
            images = [torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in decoded]
    except (av.FFmpegError, IndexError) as error:
        raise typer.BadParameter(f"{path} is no video that FFmpeg can read ({error})") from None
    pixels = torch.stack(list(itertools.islice(itertools.cycle(images), frames))).permute(0, 3, 1, 2) / 255
    (height, width), shorter = pixels.shape[2:], min(pixels.shape[2:])
    square = pixels.narrow(2, (height - shorter) // 2, shorter).narrow(3, (width - shorter) // 2, shorter)
    return ((interpolate(square, (side, side), mode="bilinear", antialias=True) - MEAN) / SPREAD)[None]


@torch.no_grad()
def features(model: Any, clip: Tensor, attention: str) -> tuple[Tensor, float]:
    """The last layer's, and the seconds that they took. On a GPU, a first run compiles the kernels."""
    model.set_attn_implementation(attention)
    for _ in range(2 if clip.is_cuda else 1):
        start = time.perf_counter()
        result = model(pixel_values_videos=clip, skip_predictor=True).last_hidden_state.cpu()
    return result.float(), time.perf_counter() - start


def main(
    clip: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    max_error: Annotated[float | None, typer.Option(help="Of each head. By default 0.05.")] = None,
    density: Annotated[float | None, typer.Option(help="In place of --max-error.")] = None,
    frames: Annotated[int, typer.Option(min=2)] = 64,
    checkpoint: Annotated[str, typer.Option(help="A hub id or a folder.")] = "facebook/vjepa2-vitl-fpc64-256",
) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModel.from_pretrained(checkpoint, dtype=dtype).to(device).eval()
    config, densities = model.config, {}
    pixels = read_clip(clip, frames, config.crop_size).to(device, dtype)
    grid = (frames // config.tubelet_size, *[config.crop_size // config.patch_size] * 2)

    def attend(
        layer: Any, q: Tensor, k: Tensor, v: Tensor, _mask: None, scaling: float, **_: Any
    ) -> tuple[Tensor, None]:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out, state = approximate_attention(
            q, k, v, max_error=max_error, density=density, grid=grid, scale=scaling, return_state=True
        )
        densities[layer] = state.density.mean()
        return out, None

    AttentionInterface.register("approximate", attend)
    (ours, our_seconds), (exact, dense_seconds) = (features(model, pixels, name) for name in ("approximate", "sdpa"))
    print(f"grid     {grid}, {len(densities)} layers, on {device}")
    print(f"time     {our_seconds:.3f} s; with dense attention {dense_seconds:.3f} s")
    print(f"density  {torch.stack(list(densities.values())).mean():.1%}")
    print(f"error    {(ours - exact).norm() / exact.norm():.2%} of the final features (relative L2)")
    print(f"cosine   {cosine_similarity(ours.mean(1), exact.mean(1)).item():.5f} between their means over the clip")


if __name__ == "__main__":
    typer.run(main)
