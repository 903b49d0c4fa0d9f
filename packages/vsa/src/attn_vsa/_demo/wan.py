"""A few denoising steps through diffusers' Wan transformer, with and without VSA."""

import importlib.util
import time
from typing import Annotated, Any

import torch
import typer

from attn_core import explain
from attn_core.plugin import bench, cli, default_device

# The latent's frames, height and width, then heads, head_dim and ffn_dim. The GPU's are those of Wan 1.3B at 480p.
_SIZES = {"cuda": ((21, 60, 104), 12, 128, 8960), "cpu": ((5, 24, 40), 2, 64, 256)}
_LAYERS = 2


def _denoise(model: Any, noise: torch.Tensor, text: torch.Tensor, steps: int) -> tuple[torch.Tensor, float]:
    """The final latent, and the seconds a step."""
    from diffusers import FlowMatchEulerDiscreteScheduler

    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(steps, device=noise.device)
    model(noise, scheduler.timesteps[:1], text).sample.sum().item()  # warm up, and wait for it
    latent, start = noise, time.perf_counter()
    for timestep in scheduler.timesteps:
        latent = scheduler.step(model(latent, timestep[None], text).sample, timestep, latent).prev_sample
    return latent.float().cpu(), (time.perf_counter() - start) / steps


def demo(
    sparsity: Annotated[float, typer.Option(help="The share of tiles to drop.")] = 0.8,
    steps: Annotated[int, typer.Option(min=1)] = 4,
) -> None:
    """Denoise with two layers of a Wan transformer with random weights, with VSA and with dense attention."""
    if importlib.util.find_spec("diffusers") is None:
        raise ValueError("this demo needs diffusers, which is not installed; run `pip install diffusers`")
    from diffusers import WanTransformer3DModel

    from attn_vsa.integrations.diffusers import disable_vsa, enable_vsa

    device = default_device()
    (size, heads, head_dim, ffn_dim), dtype = (
        _SIZES[device.type],
        torch.bfloat16 if device.type == "cuda" else torch.float32,
    )
    torch.manual_seed(0)
    with device, torch.no_grad():
        model = WanTransformer3DModel(
            num_attention_heads=heads, attention_head_dim=head_dim, ffn_dim=ffn_dim, num_layers=_LAYERS, text_dim=64
        )
        model = torch.nn.Module.to(model, dtype).eval()
        noise, text = torch.randn(1, 16, *size, dtype=dtype), torch.randn(1, 8, 64, dtype=dtype)
    with torch.no_grad():
        enable_vsa(model, sparsity=sparsity)
        selected = explain(model, noise, torch.ones(1, device=device), text).selected
        sparse, sparse_seconds = _denoise(model, noise, text, steps)
        disable_vsa(model)
        dense, dense_seconds = _denoise(model, noise, text, steps)

    cli.report(
        f"{steps} denoising steps through {_LAYERS} Wan layers with random weights",
        input=f"latent {size}, {heads} heads of {head_dim}, {dtype}",
        backend=f"{selected}, at sparsity {sparsity:g}",
        time=f"{bench.duration(sparse_seconds)} a step; with dense attention {bench.duration(dense_seconds)}",
        error=f"{(sparse - dense).norm() / dense.norm():.2%} in the final latent (relative L2)",
    )
