"""What each page's examples take for granted: the reader's tensors and models. Given a page, this runs its examples."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

import attn_sparse_mla_v4 as v4
from attn_core import AttentionArgs, KVPool, QueryRope, attention, masks, sparse_mla
from attn_sparse_mla_v4._layer.checkpoint import random_checkpoint
from attn_sparse_mla_v4._ops.quantized import by_block

ROOT, DEVICE = Path(__file__).resolve().parents[2], torch.device("cuda" if torch.cuda.is_available() else "cpu")
PAGES = sorted(
    str(page.relative_to(ROOT))
    for pattern in ("*.md", "docs/**/*.md", "packages/*/README.md")
    for page in ROOT.glob(pattern)
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def integers(below, *shape):
    return torch.randint(below, shape, dtype=torch.int32, device=DEVICE)


def is_close(got, exact):
    return (got.float() - exact.float()).norm() < 1e-2 * exact.float().norm()


# Each yields the names that the examples use, gets all names back as attributes, and yields whether they are right.
def sparse_mla_page():
    x = yield {}
    yield is_close(x.out, sparse_mla(x.q.float(), x.window, backend="reference")) and not x.flags.any()


def indexer_page():
    x = yield {}
    yield torch.equal(x.chosen.long(), x.logits.topk(512).indices.sort().values)


def video_page():
    x = yield {}
    yield is_close(x.out[:, :64], attention(x.q[:, :64], x.k[:, :64], x.v[:, :64]))


def approximate_page():
    x = yield {}
    exact = attention(x.q, x.k, x.v).float()
    yield (x.out - exact).norm() < 0.05 * exact.norm()


def backends_page():
    x = yield {}
    yield is_close(x.out, attention(x.q, x.k, x.v, causal=True))


def stages_page():
    latent, wq_b = v4.quantize(normal(512, 1024)), by_block(normal(64 * 512, 1024))
    kv = KVPool(normal(1024, 512), integers(1024, 512, 128))
    rope = QueryRope(torch.arange(512, device=DEVICE), v4.V4Config.flash().rope(4).cos_sin(512, 64, DEVICE))
    expected = sparse_mla(v4.fp8_linear(latent, wq_b).view(512, 64, 512), kv, q_rope=rope)
    x = yield {
        "latent": latent,
        "wq_b": wq_b,
        "q": normal(512, 64, 512),
        "kv": kv,
        "rope": rope,
        "flags": integers(1, 4),
        "status": integers(1, 1),
    }
    yield is_close(x.out, expected) and not x.status.any() and x.projected.shape == (16, 256)


def layer_page():
    """Layers of one kind share their weights."""
    config, tensors = v4.V4Config.pro(), {}
    drawn = {config.ratios[number]: random_checkpoint(config, number, DEVICE) for number in (1, 2)}
    for number, ratio in enumerate(config.ratios):
        tensors |= {f"layers.{number}.{name.split('.', 2)[2]}": each for name, each in drawn[ratio].items()}
    x = yield {"tensors": tensors, "x": normal(4100, config.hidden_size)}
    yield x.out.shape == (4, config.hidden_size) and x.out.isfinite().all() and x.state.lengths[0] == 4097


def masks_page():
    x = yield {}
    q, k, v = (each.float() for each in (x.q, x.k, x.v))
    yield is_close(x.out, attention(q, k, v, mask=masks.documents(x.offsets), softcap=30.0, backend="reference"))


def transformers_page():
    from transformers import LlamaConfig, LlamaForCausalLM
    from v4_models import small_dsa_model, small_model

    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    (stock := LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1))).save_pretrained("llama")
    model, ids = small_model(), torch.arange(3, 23)[None]
    inputs = {"input_ids": ids, "max_new_tokens": 4, "pad_token_id": 0}
    models = {"model": model, "glm": small_dsa_model("glm_moe_dsa")}
    expected = [each.generate(**inputs).tolist() for each in models.values()]
    x = yield {**models, "inputs": inputs, "name": "llama"}
    yield [each.generate(**inputs).tolist() for each in models.values()] == expected and is_close(
        x.llama(ids).logits, stock(ids).logits
    )


def diffusers_page():
    from video_models import prompt, wan_pipeline

    pipeline = wan_pipeline()
    gates = {
        f"blocks.{number}.to_gate_compress.{name}": torch.randn_like(like)
        for number, block in enumerate(pipeline.transformer.blocks)
        for name, like in block.attn1.to_q.named_parameters()
    }
    (folder := Path("path/to/FastWan/transformer")).mkdir(parents=True)
    save_file(gates, folder / "diffusion_pytorch_model.safetensors")
    x = yield {"pipeline": pipeline, "inputs": prompt() | {"num_inference_steps": 2, "height": 96, "width": 128}}
    yield all(torch.equal(x.gates[name], gates[name]) for name in gates) and Path("report.png").is_file()


def fastvideo_page():
    yield {}
    yield __import__("fastvideo_kernel").video_sparse_attn.__module__.startswith("attn_vsa")


def transformer_engine_page():
    x = yield {}
    yield x.use_flash and str(x.version) == "2.8.3"


def plugins_page():
    x, (q, k, v) = (yield {}), normal(3, 1, 20, 2, 64)
    is_scaled = torch.equal(x.reference(x.ScaleArgs(q, 2.0)), 2 * q)
    yield is_scaled and is_close(x.forward(AttentionArgs(q, k, v, 0.125))[0], attention(q, k, v, backend="reference"))


def training_page():
    x = yield {}
    yield all(each.grad.isfinite().all() and each.grad.any() for each in (x.q, x.rows, x.index_q, x.weights))


def readme_page():
    x = yield {}
    yield x.out.isfinite().all()


if __name__ == "__main__":
    for page in sys.argv[1:]:
        torch.manual_seed(0)
        torch.set_default_device(None)
        inputs = globals()[f"{Path(page).stem.lower().replace('-', '_')}_page"]()
        names = next(inputs)
        for block in blocks(page, "python"):
            if "conformance_test(" not in block:  # that needs the plugin installed, as in test_packaging.py
                exec(compile(block, page, "exec"), names)
        print(page, "is right:", bool(inputs.send(SimpleNamespace(**names))))
