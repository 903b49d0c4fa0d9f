"""A denoising step through two blocks of diffusers' models, with random weights."""

import copy
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_core.plugin import Race, Suite, bench
from attn_vsa.integrations.diffusers import enable_approximate_attention, enable_vsa

# The latent, and for Wan its heads and the width of its feed-forward layers.
_MODELS: dict[str, tuple[tuple[int, int, int], tuple[int, int] | None]] = {
    "Wan 1.3B at 480p": ((21, 60, 104), (12, 8960)),
    "Wan 14B at 720p": ((21, 90, 160), (40, 13824)),
    "HunyuanVideo at 720p": ((33, 90, 160), None),
}


def _built(name: str, device: torch.device) -> tuple[Any, dict[str, Tensor]]:
    from diffusers import HunyuanVideoTransformer3DModel, WanTransformer3DModel

    (latent, wan), normal = _MODELS[name], partial(torch.randn, device=device, dtype=torch.bfloat16)
    torch.manual_seed(0)
    inputs = {"hidden_states": normal(1, 16, *latent), "timestep": torch.full((1,), 500.0, device=device)}
    inputs["encoder_hidden_states"] = normal(1, 512 if wan else 256, 4096)
    with device:
        if wan:
            model = WanTransformer3DModel(num_attention_heads=wan[0], ffn_dim=wan[1], num_layers=2)
        else:
            model = HunyuanVideoTransformer3DModel(num_layers=1, num_single_layers=1, guidance_embeds=False)
            inputs |= {"encoder_attention_mask": torch.arange(256)[None] < 60, "pooled_projections": normal(1, 768)}
    return torch.nn.Module.to(model, torch.bfloat16).eval(), inputs


def _race(name: str, is_compiled: bool, device: torch.device) -> Race:
    stock, inputs = _built(name, device)
    approximate = partial(enable_approximate_attention, density=0.2, dense_layers=0)
    changes: dict[str, Callable[[Any], object]] = {
        "approximate": partial(approximate, dense_steps=0),
        "a dense step": partial(approximate, dense_steps=1),
        **({"vsa": partial(enable_vsa, sparsity=0.8, gates=False)} if name.startswith("Wan") else {}),
        "stock": lambda _: None,
    }
    models = {label: copy.deepcopy(stock) for label in changes}
    torch.compiler.reset()
    for label, model in models.items():
        changes[label](model)
        if is_compiled:
            model.compile_repeated_blocks(fullgraph=True)
    step = torch.no_grad()(lambda model: model(**inputs).sample)
    exact = step(stock)
    return Race(
        label=f"{name}, {'compiled' if is_compiled else 'eager'}",
        contenders={label: partial(step, model) for label, model in models.items()},
        error=lambda _, out: bench.relative_error(out, exact),
        error_limit=0.2,
        replays=False,
        most_rounds=3,
    )


def steps(device: torch.device) -> Suite:
    if importlib.util.find_spec("diffusers") is None:
        return Suite(notes=["It needs diffusers."])
    return Suite.of(_race, [(name, is_compiled) for name in _MODELS for is_compiled in (False, True)], device)
