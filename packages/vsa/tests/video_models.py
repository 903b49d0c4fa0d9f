"""A tiny transformer of each of diffusers' families, with inputs whose grid is GRID."""

import math
from typing import Any, NamedTuple

import pytest
import torch
from wan_models import wan

diffusers = pytest.importorskip("diffusers")

GRID, TEXT = (3, 10, 14), 7
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
ROPE, IN_OUT = (4, 6, 6), {"in_channels": 4, "out_channels": 4}
LIKE_WAN = {**HEADS, **IN_OUT, "text_dim": 16, "freq_dim": 32, "ffn_dim": 32, "num_layers": 2, "rope_max_seq_len": 32}


class Tiny(NamedTuple):
    model: Any
    inputs: dict
    grid: tuple = GRID
    prefix: int = 0
    suffix: int = 0

    @torch.no_grad()
    def __call__(self, time=500, **changes):
        timestep = torch.full_like(self.inputs["timestep"], time)
        out = self.model(**self.inputs | {"timestep": timestep} | changes, return_dict=False)
        return (out[0] if isinstance(out, tuple) else out).float()


def common(*latent, **more):
    return {
        "hidden_states": torch.randn(2, *latent),
        "timestep": torch.zeros(2),
        "encoder_hidden_states": torch.randn(2, TEXT, 16),
        **more,
    }


def padding(length=TEXT):
    return torch.arange(length) < torch.tensor([[length - 4], [length - 1]])


def places(grid=GRID):
    return torch.cartesian_prod(*map(torch.arange, grid)).float()


def video(**more):
    return common(4, 3, 20, 28, **more)


def tokens(**more):
    return common(math.prod(GRID), 4, encoder_attention_mask=padding(), **more)


def ltx(**more):
    sizes = {"cross_attention_dim": 32, "caption_channels": 16, "num_layers": 2}
    return Tiny(diffusers.LTXVideoTransformer3DModel(**HEADS, **IN_OUT, **sizes), tokens(**more))


def ltx2():
    audio = {"in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 8}
    sizes = {"cross_attention_dim": 32, "audio_cross_attention_dim": 16, "caption_channels": 16, "num_layers": 2}
    model = diffusers.LTX2VideoTransformer3DModel(
        **HEADS, **IN_OUT, **sizes, **{f"audio_{k}": v for k, v in audio.items()}
    )
    sound = {"audio_hidden_states": torch.randn(2, 9, 4), "audio_encoder_hidden_states": torch.randn(2, TEXT, 16)}
    return Tiny(
        model, tokens(**sound, audio_num_frames=9, video_coords=model.rope.prepare_video_coords(2, *GRID, "cpu"))
    )


def kandinsky():
    sizes = {"in_text_dim": 16, "in_text_dim2": 8, "time_dim": 16, "model_dim": 32, "ff_dim": 32, "axes_dims": ROPE}
    model = diffusers.Kandinsky5Transformer3DModel(**sizes, num_text_blocks=1, num_visual_blocks=2)
    ropes = {"visual_rope_pos": [torch.arange(side) for side in GRID], "text_rope_pos": torch.arange(TEXT)}
    return Tiny(model, common(3, 20, 28, 4, pooled_projections=torch.randn(2, 8), **ropes))


def hunyuan():
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    sizes = {"text_embed_dim": 16, "pooled_projection_dim": 8, "rope_axes_dim": ROPE, "guidance_embeds": False}
    inputs = video(encoder_attention_mask=padding(), pooled_projections=torch.randn(2, 8))
    return Tiny(diffusers.HunyuanVideoTransformer3DModel(**HEADS, **IN_OUT, **layers, **sizes), inputs, suffix=TEXT)


def hunyuan15():
    sizes = {"text_embed_dim": 16, "text_embed_2_dim": 8, "image_embed_dim": 8, "rope_axes_dim": ROPE}
    model = diffusers.HunyuanVideo15Transformer3DModel(**HEADS, **IN_OUT, **sizes, num_layers=2, num_refiner_layers=1)
    second = {"encoder_hidden_states_2": torch.randn(2, 5, 8), "encoder_attention_mask_2": padding(5)}
    inputs = common(4, *GRID, encoder_attention_mask=padding(), image_embeds=torch.randn(2, 3, 8), **second)
    return Tiny(model, inputs, suffix=TEXT + 5 + 3)


def flux(text=TEXT):
    sizes = {"in_channels": 4, "joint_attention_dim": 16, "pooled_projection_dim": 8, "axes_dims_rope": ROPE}
    model = diffusers.FluxTransformer2DModel(**HEADS, **sizes, num_layers=1, num_single_layers=1)
    inputs = common(
        420, 4, img_ids=places((1, 20, 21)), txt_ids=torch.zeros(text, 3), pooled_projections=torch.randn(2, 8)
    )
    return Tiny(model, inputs | {"encoder_hidden_states": torch.randn(2, text, 16)}, (1, 20, 21), prefix=text)


def cogvideox():
    sizes = {"text_embed_dim": 16, "time_embed_dim": 8, "max_text_seq_length": TEXT, "num_layers": 2}
    model = diffusers.CogVideoXTransformer3DModel(
        **HEADS, **IN_OUT, **sizes, sample_height=20, sample_width=28, sample_frames=9
    )
    return Tiny(model, common(3, 4, 20, 28), prefix=TEXT)


def mochi():
    sizes = {"in_channels": 4, "pooled_projection_dim": 16, "text_embed_dim": 16, "time_embed_dim": 8, "num_layers": 2}
    return Tiny(diffusers.MochiTransformer3DModel(**HEADS, **sizes), video(encoder_attention_mask=padding()), suffix=6)


def cosmos():
    sizes = {"text_embed_dim": 16, "adaln_lora_dim": 4, "max_size": (4, 32, 32), "concat_padding_mask": False}
    return Tiny(diffusers.CosmosTransformer3DModel(**HEADS, **IN_OUT, **sizes, num_layers=2), video())


def animate():
    more = {"pose_hidden_states": torch.randn(2, 4, 2, 20, 28), "face_pixel_values": torch.randn(2, 3, 5, 8, 8)}
    return Tiny(wan(16, "Animate"), common(12, 3, 20, 28, **more))


MODELS = {
    "Wan": lambda: Tiny(wan(16), video()),
    "VACE": lambda: Tiny(wan(16, "VACE"), video(control_hidden_states=torch.randn(2, 4, 3, 20, 28))),
    "Animate": animate,
    "ChronoEdit": lambda: Tiny(diffusers.ChronoEditTransformer3DModel(**LIKE_WAN), video()),
    "SkyReels": lambda: Tiny(diffusers.SkyReelsV2Transformer3DModel(**LIKE_WAN), video()),
    "Cosmos": cosmos,
    "LTX": lambda: ltx(num_frames=3, height=10, width=14),
    "LTX by coordinates": lambda: ltx(video_coords=places().T.expand(2, -1, -1) * 8),
    "LTX-2": ltx2,
    "Kandinsky": kandinsky,
    "Hunyuan": hunyuan,
    "Hunyuan 1.5": hunyuan15,
    "Flux": flux,
    "CogVideoX": cogvideox,
    "Mochi": mochi,
}


def tiny(name):
    torch.manual_seed(0)
    built = MODELS[name]()
    built.model.eval()
    for parameter in built.model.parameters():  # some start as zeros, which would hide their attention
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    return built


def wan_pipeline(transformers=1):
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    vae = diffusers.AutoencoderKLWan(
        base_dim=3, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, latents_mean=[0] * 4, latents_std=[1] * 4
    )
    second = {"transformer_2": wan(16), "boundary_ratio": 0.8} if transformers == 2 else {}
    pipeline = diffusers.WanPipeline(
        tokenizer=None, text_encoder=None, vae=vae, scheduler=scheduler, transformer=wan(16), **second
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def prompt():
    embeds = torch.randn(2, 1, TEXT, 16, generator=torch.Generator().manual_seed(0))
    return {
        "prompt_embeds": embeds[0],
        "negative_prompt_embeds": embeds[1],
        "num_frames": 9,
        "height": 160,
        "width": 224,
    }


def generate(pipeline, steps=5, **options):
    options = prompt() | {"output_type": "latent", "generator": torch.Generator().manual_seed(0)} | options
    return pipeline(num_inference_steps=steps, **options).frames
