"""Runs your diffusers pipeline twice with one seed, with dense and with approximate attention, and compares the videos.

    pip install diffusers accelerate transformers av
    python compare_videos.py Wan-AI/Wan2.1-T2V-1.3B-Diffusers "A cat walks on the grass" --max-error 0.05

We could run it only on a tiny pipeline with random weights.
"""

import time
from pathlib import Path
from typing import Annotated, Any

import av
import numpy as np
import torch
import typer
from diffusers import DiffusionPipeline

from attn_core.plugin import cli
from attn_vsa.integrations.diffusers import disable_approximate_attention, enable_approximate_attention


def generate(pipeline: Any, seed: int, **call: Any) -> tuple[Any, float]:
    """[frames, height, width, 3] from 0 to 1, and the seconds that it took."""
    start = time.perf_counter()
    frames = pipeline(**call, generator=torch.Generator().manual_seed(seed), output_type="np").frames[0]
    return frames, time.perf_counter() - start


def save(path: Path, frames: Any) -> None:
    with av.open(path, "w") as file:
        stream = file.add_stream("h264", rate=16, height=frames.shape[1], width=frames.shape[2], options={"crf": "15"})
        for frame in (frames * 255).round().astype(np.uint8):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        file.mux(stream.encode())


def compare(pipeline: Any, call: dict[str, Any], settings: dict[str, Any], seed: int, out: Path) -> None:
    """`call` has the pipeline's arguments, and `settings` those of `enable_approximate_attention`."""
    enable_approximate_attention(pipeline, dense_steps=1, **settings)
    cli.make_out(out)
    generate(pipeline, seed, **call | {"num_inference_steps": 2})  # so that neither side pays for compiling
    control = enable_approximate_attention(pipeline, **settings)
    ours, our_seconds = generate(pipeline, seed, **call)
    disable_approximate_attention(pipeline)
    dense, dense_seconds = generate(pipeline, seed, **call)

    save(out / "approximate.mp4", ours)
    save(out / "dense.mp4", dense)
    control.report().save(out / "report.png")
    print(control.report(), end="\n\n")
    print(f"{out / 'dense.mp4'}: {dense_seconds:.1f} s")
    psnr = -10 * torch.tensor(ours - dense).square().mean().log10()
    print(f"{out / 'approximate.mp4'}: {our_seconds:.1f} s, PSNR {psnr:.1f} dB")


def main(
    checkpoint: str,
    prompt: str,
    max_error: Annotated[float | None, typer.Option(help="Of each head. By default 0.05.")] = None,
    density: Annotated[float | None, typer.Option(help="In place of --max-error.")] = None,
    steps: int | None = None,
    frames: int | None = None,
    height: int | None = None,
    width: int | None = None,
    seed: int = 0,
    out: Annotated[Path, cli.path_option(help="Folder for the videos.")] = Path("attn-results"),
) -> None:
    pipeline = DiffusionPipeline.from_pretrained(checkpoint, torch_dtype=torch.bfloat16)
    if torch.cuda.is_available():
        pipeline.enable_model_cpu_offload()
    call = {"prompt": prompt, "num_inference_steps": steps, "num_frames": frames, "height": height, "width": width}
    given = {name: value for name, value in call.items() if value is not None}
    compare(pipeline, given, {"max_error": max_error, "density": density}, seed, out)


if __name__ == "__main__":
    typer.run(main)
