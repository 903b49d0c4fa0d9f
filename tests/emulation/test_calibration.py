"""Kernels that others wrote for real Blackwell GPUs give right results under the emulator."""

import ctypes

import pytest
import torch
from emulated import TIMINGS, built
from triton_products import FORMS, Form

from attn_core import block_sparse_attention

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("timing", TIMINGS)]
_MAX_DYNAMIC_SHARED_SIZE = 8
CUTE = {
    "cute_product": Form("bf16", 128, 128, 64, ctas=2),
    "cute_scaled_product": Form("fp8e4nv", 256, 256, 128, ctas=2, is_scaled=True),
}


def pointers(*tensors):
    return [ctypes.c_void_p(x.data_ptr()) for x in tensors]


def launch(cubin, name, blocks, arguments, shared_bytes=64 * 1024):
    driver, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuModuleLoadData(ctypes.byref(module), cubin.read_bytes()) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(kernel), module, name.encode()) == 0
    assert driver.cuFuncSetAttribute(kernel, _MAX_DYNAMIC_SHARED_SIZE, shared_bytes) == 0
    addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    assert driver.cuLaunchKernel(kernel, blocks, 1, 1, 128, 1, 1, shared_bytes, None, addresses, None) == 0
    torch.cuda.synchronize()
    assert driver.cuModuleUnload(module) == 0


@pytest.mark.parametrize("major", ["k", "mn"])
@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_tritons_products(name, dtype, major, timing, record_property):
    """Small integers make every sum exact. There are more CTAs than the emulator has states."""
    cubin, blocks = built(f"triton-{name}-{major}-{timing}.cubin"), 300
    torch.manual_seed(0)
    sizes = (blocks * 128, 64), (64, 128), (128, 64)
    a, b, c = (torch.randint(-2, 3, size, device="cuda").to(dtype) for size in sizes)
    stored, out = [x.T.contiguous() if major == "k" else x for x in (b, c)], torch.full_like(a, torch.nan).float()
    launch(
        cubin, "chain", blocks, [*pointers(a, *stored, out), ctypes.c_void_p(), ctypes.c_void_p()]
    )  # no scratch buffers
    record_property("error", error := (out - a.double() @ b.double() @ c.double()).abs().max().item())
    assert error == 0


def operand(form, rows):
    """Its values, and what is stored of them: codes and scales."""
    if form.dtype == "u8":
        nibbles = torch.randint(16, (rows, form.k))
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles % 8] * (1 - nibbles // 8 * 2)
        codes = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).byte()
    else:
        values = torch.randint(-15, 16, (rows, form.k)) / 4
        codes = values.to(torch.bfloat16 if form.dtype == "bf16" else torch.float8_e4m3fn)
    powers = torch.randint(-1, 2, (rows, form.k // 32)) * form.is_scaled
    return values * 2.0 ** powers.repeat_interleave(32, 1), codes.cuda(), (powers + 127).byte().cuda()


@pytest.mark.parametrize("name", [*FORMS, *CUTE])
def test_single_products(name, timing, record_property):
    """The numbers have so few bits that every sum is exact."""
    (_, m, n, _, ctas, is_scaled), clusters = (form := (FORMS | CUTE)[name]), 150
    cubin, kernel = built(f"{name}-{timing}.cubin"), "pair" if name in CUTE else "scaled" if is_scaled else "plain"
    torch.manual_seed(0)
    (a, a_codes, a_scales), (b, b_codes, b_scales) = operand(form, clusters * m), operand(form, n)
    out = torch.full((clusters * m, n), torch.nan, device="cuda")
    arguments = pointers(a_codes, b_codes, a_scales, b_scales, out)
    launch(cubin, kernel, clusters * ctas, [*arguments, ctypes.c_void_p(), ctypes.c_void_p()])
    record_property("error", error := (out.cpu() - a.double() @ b.double().T).abs().max().item())
    assert error == 0


@pytest.mark.parametrize("block_size", [64, 128])
def test_fastvideos_attention(block_size, timing, record_property):
    """Blocks of 64 take the .ws products. Rising scores make it rescale, and each CTA has several items."""
    path, heads, blocks, width = built(f"fastvideo-{block_size}-{timing}.so"), 20, 16, 13
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, blocks * block_size, heads, 128, device="cuda", dtype=torch.bfloat16)
    q[..., 0], k[..., 0] = 128**0.5, torch.linspace(-10, 10, k.shape[1], device="cuda")[:, None]
    indices = torch.rand(1, heads, blocks, blocks, device="cuda").topk(width).indices.sort().values.int()
    counts = torch.randint(1, width + 1, (1, heads, blocks), device="cuda", dtype=torch.int32)
    lengths = torch.randint(20, block_size + 1, (blocks,), device="cuda", dtype=torch.int32)
    out = torch.full_like(q, torch.nan)
    assert ctypes.CDLL(str(path)).launch(*pointers(q, k, v, out, indices, counts, lengths), heads, blocks, width) == 0
    options = {"block_size": block_size, "block_lengths": lengths, "backend": "reference"}
    exact = block_sparse_attention(q.float(), k.float(), v.float(), indices, counts, **options)
    record_property("error", error := ((out - exact).norm() / exact.norm()).item())
    assert error < 5e-3
