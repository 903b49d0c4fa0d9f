"""Which form of an FP8 matrix a GPU needs, and the forms for PyTorch's own GEMMs where we have none."""

import torch
from torch import Tensor

from attn_core.plugin import caches, device_facts
from attn_sparse_mla_v4._ops import quantized


def are_needed(device: torch.device) -> bool:
    capability = device_facts(device).capability
    return capability is not None and capability[0] not in (9, 10)


def has_scaling_tensor_cores(device: torch.device) -> bool:
    return (device_facts(device).capability or (0, 0))[0] == 10


def prepare(weight: quantized.Quantized, is_grouped: bool) -> tuple[Tensor, Tensor]:
    """As integers, which a cast of the module leaves alone: codes with a scale for each row, or bf16 with none.

    Groups are always widened, since PyTorch has no batched FP8 GEMM for these GPUs.
    """
    wide = quantized.widened(weight.values, weight.scales)
    if is_grouped or (device_facts(wide.device).capability or (0, 0)) < (8, 9):
        return wide.bfloat16().view(torch.int16), wide.new_empty(0, dtype=torch.int32)
    # Under a power of two, a code keeps its bits unless it is 2^14 times smaller than its row's largest.
    codes, exponents = caches.to_fp8(wide, wide.shape[1], caches.OUTPUT_FLOOR)
    return codes.view(torch.uint8), caches.scale_of(exponents).view(torch.int32)


def widened(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.view(torch.bfloat16).to(dtype)


def linear(x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    if not len(scales):
        return torch.nn.functional.linear(x, widened(values, x.dtype))
    largest = torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True)
    of_rows = (largest / caches.FP8_MAX).clamp_(min=torch.finfo(x.dtype).tiny)
    codes, weight, of_columns = (x / of_rows).to(quantized.FP8), values.view(quantized.FP8), scales.view(torch.float32)
    return torch._scaled_mm(codes, weight.T, of_rows.float(), of_columns.T, out_dtype=torch.bfloat16).to(x.dtype)
