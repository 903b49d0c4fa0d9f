"""Tiny transformers of diffusers' Wan family."""

import pytest
import torch

diffusers = pytest.importorskip("diffusers")

KINDS = {
    "": {"in_channels": 4},
    "VACE": {"in_channels": 4, "vace_in_channels": 4, "vace_layers": [0, 1]},
    "Animate": {
        "in_channels": 12,
        "latent_channels": 4,
        "image_dim": None,
        "motion_encoder_channel_sizes": {"4": 8, "8": 8},
        "motion_encoder_size": 8,
        "motion_style_dim": 8,
        "motion_dim": 4,
        "motion_encoder_dim": 8,
        "face_encoder_hidden_dim": 8,
        "face_encoder_num_heads": 2,
        "inject_face_latents_blocks": 2,
    },
}


def wan(head_dim=64, kind="", heads=2):
    torch.manual_seed(0)
    return getattr(diffusers, f"Wan{kind}Transformer3DModel")(
        num_attention_heads=heads,
        attention_head_dim=head_dim,
        out_channels=4,
        text_dim=16,
        freq_dim=32,
        ffn_dim=64,
        num_layers=2,
        rope_max_seq_len=32,
        **KINDS[kind],
    )


def call(model, latent=(5, 12, 20)):
    generator = torch.Generator().manual_seed(1)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(
            model.device if model.device.type != "meta" else "cpu", model.dtype
        )

    x, text, more = draw(1, model.config.in_channels, *latent), draw(1, 7, 16), {}
    if "vace_layers" in model.config:
        more = {"control_hidden_states": draw(1, 4, *latent)}
    if "latent_channels" in model.config:
        frames = latent[0] - 1
        more = {
            "pose_hidden_states": draw(1, 4, frames, *latent[1:]),
            "face_pixel_values": draw(1, 3, 4 * frames - 3, 8, 8),
        }
    return model(x, torch.tensor([500], device=x.device), text, **more).sample


def with_gradients(model, *outs):
    model.zero_grad()
    outs = outs or (call(model),)
    sum(out.float().square().mean() for out in outs).backward()
    return outs, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def gate_weights(blocks=2, width=128):
    shapes = {"weight": (width, width), "bias": (width,)}
    return {
        f"blocks.{n}.to_gate_compress.{name}": torch.randn(shape) / 8
        for n in range(blocks)
        for name, shape in shapes.items()
    }
