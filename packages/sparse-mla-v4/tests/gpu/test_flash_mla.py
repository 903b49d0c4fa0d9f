"""Our FlashMLA interface against the real package, where that is installed."""

import inspect

import pytest
import torch

from attn_core import use_backend
from attn_core._ops.sparse_mla.problem import LSE_LIMITS, OUT_LIMITS, judge
from attn_sparse_mla_v4 import allocate_cache, write_cache
from attn_sparse_mla_v4.compat import flash_mla as ours

pytestmark = pytest.mark.gpu


@pytest.fixture
def theirs():
    return pytest.importorskip("flash_mla")


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 10


def ints(low, high, *shape):
    return torch.randint(low, high, shape, device="cuda", dtype=torch.int32)


def assert_same(got, expected):
    """Each side may be off by the limit, so they may differ by twice that."""
    for name, one, other in zip(("out", "first statistic", "second statistic"), got, expected, strict=False):
        assert one.dtype == other.dtype
        judge(name, one, other, tuple(2 * x for x in (OUT_LIMITS if name == "out" else LSE_LIMITS)))


def test_signatures(theirs):
    for name in ("flash_mla_sparse_fwd", "flash_mla_with_kvcache"):
        mine, real = (
            [(each.name, bool(each.default)) for each in inspect.signature(getattr(module, name)).parameters.values()]
            for module in (ours, theirs)
        )
        assert mine[: len(real)] == real


@pytest.mark.parametrize(("heads", "dim"), [(64, 512), (128, 576)])
def test_prefill(theirs, backend, heads, dim):
    indices, lengths = ints(-20, 1020, 200, 1, 256), ints(0, 257, 200)
    indices[3] = -1
    arguments = (normal(200, heads, dim), normal(1000, 1, dim), indices, 0.5, 512, normal(heads).float() * 10, lengths)
    with use_backend(backend):
        assert_same(ours.flash_mla_sparse_fwd(*arguments), theirs.flash_mla_sparse_fwd(*arguments))


@pytest.mark.parametrize(("layout", "dim", "heads"), [("v4", 512, 64), ("v4", 512, 128), ("v3.2", 576, 128)])
def test_decode_on_caches_that_we_wrote(theirs, backend, layout, dim, heads):
    def cache(page):
        result = allocate_cache(1024 // page, page, layout, device="cuda")
        write_cache(result, torch.arange(1024, device="cuda"), normal(1024, dim))
        return result

    q, main = normal(5, 2, heads, dim) * 5, cache(64)
    options = {"is_fp8_kvcache": True, "indices": ints(-1, 1024, 5, 2, 128), "attn_sink": normal(heads).float() * 10}
    if layout == "v4":
        options |= {"extra_k_cache": cache(2), "extra_indices_in_kvcache": ints(-1, 1024, 5, 2, 512)}
        options |= {"topk_length": ints(0, 129, 5), "extra_topk_length": ints(0, 513, 5)}
    with use_backend(backend):
        assert_same(
            *(
                x.flash_mla_with_kvcache(q, main, None, None, 512, x.get_mla_metadata()[0], **options)
                for x in (ours, theirs)
            )
        )
