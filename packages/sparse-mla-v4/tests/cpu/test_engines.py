"""The drop-ins inside the modules of vLLM, SGLang and Megatron that call them. Only compiled code is stubbed."""

import libraries
import pytest

PRELUDE = """
import importlib.util
from unittest import mock
import pytest, torch
from libraries import hollow, stub
from attn_core import KVPool, sparse_mla
from attn_sparse_mla_v4 import allocate_cache, write_cache

torch.manual_seed(0)
q, rows, indices = torch.randn(3, 64, 512), torch.randn(8, 1, 512), torch.randint(8, (3, 1, 4)).int()
cache, sink = allocate_cache(2, 4), torch.randn(64)
write_cache(cache, torch.arange(8), rows[:, 0])
prefilled, lse = sparse_mla(q, KVPool(rows, indices[:, 0]), scale=0.1, sink=sink, return_lse=True)
decoded = sparse_mla(q[:, None], KVPool(cache, indices), scale=0.1)
decode = dict(
    q=q[:, None], k_cache=cache, block_table=None, cache_seqlens=None, head_dim_v=512, softmax_scale=0.1,
    is_fp8_kvcache=True, indices=indices,
)
"""

SGLANG = """
stub("flash_mla._loader")
hollow("sglang", "sglang.kernels", "sglang.kernels.ops", "sglang.kernels.ops.attention")
from sglang.kernels.ops.attention import flash_mla_interface as engine

out, _, base_2 = engine.flash_mla_sparse_fwd(q, rows, indices, 0.1, attn_sink=sink)
torch.testing.assert_close(out, prefilled)
_, lse = sparse_mla(q, KVPool(rows, indices[:, 0]), scale=0.1, return_lse=True)
torch.testing.assert_close(base_2 * 0.6931472, lse)
plan, _ = engine.get_mla_metadata()
out, _ = engine.flash_mla_with_kvcache(**decode, tile_scheduler_metadata=plan, kv_format="V4")
torch.testing.assert_close(out, decoded)

import flash_mla
dense = decode | {"indices": None, "is_fp8_kvcache": False}
dense |= {"block_table": indices[:, 0], "cache_seqlens": indices[:, 0, 0]}
if hasattr(flash_mla, "has_legacy"):
    kernels = flash_mla.flash_mla_interface.get_ops.return_value
    kernels.dense_decode_fwd.return_value = ("theirs", None, None, None)
    assert engine.flash_mla_with_kvcache(**dense, tile_scheduler_metadata=plan)[0] == "theirs"
else:
    with pytest.raises(ValueError, match="selects FlashMLA's dense decode"):
        engine.flash_mla_with_kvcache(**dense, tile_scheduler_metadata=plan)
"""


@pytest.mark.parametrize("beside", [(), ("sgl-flash-mla",)])
def test_sglangs_flash_mla(beside):
    libraries.run(PRELUDE + SGLANG, "sglang", *beside, ATTN_REPLACE="flash_mla")


MEGATRON = """
hollow("megatron.core", "megatron.core.transformer", "megatron.core.transformer.experimental_attention_variant")
variants = "megatron.core.transformer.experimental_attention_variant"
stub("megatron.core.utils", f"{variants}.dsa_indexer_loss", f"{variants}.dsa_layout", f"{variants}.dsa_masking")
engine = importlib.import_module(f"{variants}.dsa_cudnn_kernels")
engine.round_up_to_nearest_multiple = lambda count, step: count + -count % step
engine._current_sm = lambda: (9, 0)
with mock.patch("torch.cuda.nvtx.range"):
    out, _ = engine._dsa_fwd_flash_mla(q, rows[:, 0], indices[:, 0], 0.1, 512, sink, torch.full((3,), 4).int())
torch.testing.assert_close(out, prefilled)
"""


def test_megatrons_flash_mla():
    libraries.run(PRELUDE + MEGATRON, "megatron-core", ATTN_REPLACE="flash_mla")


MEGATRON_V4 = """
variants = "megatron.core.transformer.experimental_attention_variant"
hollow("megatron.core", "megatron.core.transformer", variants, f"{variants}.csa_utils")
stub("megatron.core.utils", "megatron.core.ops")
stub(f"{variants}.dsa_indexer_loss", f"{variants}.dsa_layout", f"{variants}.dsa_masking")
with mock.patch("torch.cuda.nvtx.range"), mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
    engine = importlib.import_module(f"{variants}.csa_utils.fused_sparse_attention")
    engine._get_head_padding = lambda heads: heads
    results = engine._csa_fwd_flash_mla(q, rows[:, 0], indices[:, 0], 0.1, attn_sink=sink, indexer_topk=3)
torch.testing.assert_close(results[:2], (prefilled, lse))
torch.testing.assert_close(results[2], (q @ rows[indices[:, 0, :3].long(), 0].mT * 0.1).logsumexp(2))
"""


def test_megatrons_v4_caller_gets_the_lse_of_the_indexers_entries():
    libraries.run(PRELUDE + MEGATRON_V4, "megatron-core", ATTN_REPLACE="flash_mla")


VLLM = """
hollow("vllm", "vllm.utils", "vllm.v1", "vllm.v1.attention", "vllm.v1.attention.ops")
stub("vllm._flashmla_C", "vllm._flashmla_extension_C", "vllm.third_party.deep_gemm._C", "vllm.platforms")
stub("vllm.logger", "vllm.model_executor", "vllm.utils.import_utils")
"""
VLLM_ATTENTION = """
from vllm.v1.attention.ops import flashmla as engine

torch.testing.assert_close(engine.flash_mla_sparse_fwd(q, rows, indices, 0.1, attn_sink=sink)[0], prefilled)
plan, _ = engine.get_mla_metadata()
torch.testing.assert_close(engine.flash_mla_with_kvcache(**decode, tile_scheduler_metadata=plan)[0], decoded)
assert engine.flash_attn_varlen_func.__module__.startswith("vllm.third_party")
"""


def test_vllms_own_copy_of_flash_mla():
    libraries.run(PRELUDE + VLLM + VLLM_ATTENTION, "vllm", ATTN_REPLACE="flash_mla")


VLLM_INDEXER = """
from vllm.utils import deep_gemm as engine

queries, keys = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((2, 32, 128), (24, 128)))
scales, weights = torch.rand(24), torch.randn(2, 32)
exact = torch.einsum("th,thn->tn", weights, (queries.float() @ keys.float().T).relu()) * scales
starts, ends = torch.tensor([[3, 18], [9, 24]]).int()
logits = engine.fp8_fp4_mqa_logits((queries, None), (keys, scales), weights, starts, ends, 6)
torch.testing.assert_close(logits, torch.stack([exact[0, 3:9], exact[1, 18:]]), rtol=1e-4, atol=1e-3)

import vllm.third_party.deep_gemm as bundled
assert engine._fp8_gemm_nt_impl is bundled.fp8_gemm_nt
"""


def test_vllms_indexer_and_its_own_deep_gemm(tmp_path):
    libraries.run(PRELUDE + VLLM + VLLM_INDEXER, "vllm", ATTN_REPLACE="deep_gemm", VLLM_CACHE_ROOT=str(tmp_path))


def test_an_installed_deep_gemm_keeps_its_other_functions():
    program = """
    from unittest import mock
    import torch
    from attn_sparse_mla_v4.compat import deep_gemm as ours

    ours.install()
    with mock.patch.object(torch.ops, "load_library"), mock.patch.object(torch.ops, "deep_gemm", create=True):
        import deep_gemm
    assert deep_gemm.fp8_mqa_logits is ours.fp8_mqa_logits
    assert deep_gemm.fp8_gemm_nt is not None and deep_gemm.utils.per_token_cast_to_fp8
    """
    libraries.run(program, "sgl-deep-gemm", PYTHONWARNINGS="error::UserWarning")
