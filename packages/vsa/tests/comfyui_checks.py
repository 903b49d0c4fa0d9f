"""Loads the node through ComfyUI's own loader, and samples from its tiny Wan. It takes ComfyUI's folder."""

import asyncio
import sys
from pathlib import Path

import torch

sys.path.insert(0, sys.argv[1])
sys.argv[1:] = ["--cpu"]
__import__("comfy.options").options.enable_args_parsing()
nodes, comfy = __import__("nodes"), __import__("comfy.supported_models")
attention = __import__("comfy.ldm.modules.attention", fromlist=["optimized_attention"])
assert asyncio.run(nodes.load_custom_node(str(Path(__file__).parents[1] / "comfyui/attn-kernels")))
Node, CPU = nodes.NODE_CLASS_MAPPINGS["ApproximateAttention"], torch.device("cpu")


def tiny_wan():
    sizes = {"dim": 64, "ffn_dim": 32, "num_heads": 2, "num_layers": 2, "text_dim": 16, "in_dim": 16, "out_dim": 16}
    config = comfy.supported_models.WAN21_T2V({"image_model": "wan2.1", "model_type": "t2v", **sizes})
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({}, device=CPU)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return comfy.model_patcher.ModelPatcher(model, CPU, CPU)


def patched(model, **changes):
    defaults = {name: kind[1]["default"] for name, kind in Node.INPUT_TYPES()["required"].items() if name != "model"}
    (result,) = getattr(Node(), Node.FUNCTION)(model=model, **defaults | {"min_tokens": 0} | changes)
    return result, result.model_options["transformer_options"]["optimized_attention_override"].run


def sample(model, sampler="euler"):
    text = torch.randn(2, 1, 7, 16, generator=torch.Generator().manual_seed(0))
    latent = {"samples": torch.zeros(1, 16, 3, 20, 27)}
    with torch.inference_mode():
        return nodes.common_ksampler(model, 0, 5, 4, sampler, "simple", [[text[0], {}]], [[text[1], {}]], latent)[0][
            "samples"
        ]


def sparse(run):
    return sorted({(each.step, each.layer, each.grid) for each in run.report().entries if each.reason is None})


torch.manual_seed(0)
model, seen = tiny_wan(), []
stock = sample(model)
torch.testing.assert_close(
    sample(patched(model, density=1, dense_steps=0, dense_layers=0)[0]), stock, atol=1e-4, rtol=1e-4
)


def earlier(function, q, k, *args, **kwargs):
    seen.append(k.shape[1])
    return function(q, k, *args, **kwargs)


model.model_options["transformer_options"]["optimized_attention_override"] = earlier
ours, run = patched(patched(model, density=0.9)[0], density=0.3, dense_steps=0.4)
first = sample(ours)
assert sparse(run) == [(step, 1, (3, 10, 14)) for step in (2, 3, 4)]
assert seen.count(420) + sum(each.reason is None for each in run.report().entries) == seen.count(7) > 0
assert not torch.equal(first, stock)
assert torch.equal(sample(ours.clone()), first)
sample(ours, "heun")
assert sparse(run) == [(step, 1, (3, 10, 14)) for step in (2, 3, 4)]
assert torch.equal(sample(model), stock)

# Joint attention, heads first, with padded text at either end; and a mask that must run dense.
ours, run = patched(model, density=1, dense_steps=0, dense_layers=0)
sample(ours)
q, k, v = torch.randn(3, 2, 2, 430, 32)
for hidden, reason in (
    (slice(4, 10), None),
    (slice(425, 430), None),
    (slice(200, 205), "a mask that is more than padded text"),
):
    mask = torch.zeros(1, 1, 430)
    mask[..., hidden] = -torch.inf
    call = {"mask": mask, "skip_reshape": True, "skip_output_reshape": reason is None}
    out = attention.optimized_attention(
        q, k, v, 2, **call, transformer_options=ours.model_options["transformer_options"]
    )
    torch.testing.assert_close(out, attention.attention_pytorch(q, k, v, 2, **call), atol=1e-5, rtol=0)
    assert run.report().entries[-1].reason == reason
print("passed")
