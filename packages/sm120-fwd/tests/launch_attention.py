"""Launches each tile shape on some conformance scenarios and on bad contents, for compute-sanitizer."""

import torch

from attn_core import Sequences, attention, masks
from attn_core._conformance import cases_of
from attn_sm120_fwd._backends.mma import tiling
from attn_sm120_fwd._plugin import MMA

GPU, TOKENS = torch.device("cuda", 0), 300
NAMES = "short_query_long_keys", "mask", "slices", "sink", "packed_and_paged", "packed_window_alibi", "padded"
WILD = torch.tensor([-(2**31), -70, -1, 0, 1, 2, 3, 64, 299, 300, 2000, 2**31 - 1], dtype=torch.int32, device=GPU)


def wild(*shape):
    return WILD[torch.randint(len(WILD), shape)]


torch.manual_seed(0)
real, large, small = tiling.machine_of(GPU), tiling.Machine(1, 228 * 1024), tiling.Machine(1, 100 * 1024)
for machine, dim in ((real, 64), (real, 72), (real, 256), (large, 64), (large, 128), (small, 128)):
    tiling.machine_of = lambda _, machine=machine: machine
    for case in cases_of(MMA):
        if case.name in NAMES and case.dtype == torch.bfloat16 and case.dims["head_dim"] == dim:
            problem = case.scenario(case.inputs(GPU))
            problem.function(*problem.qkv, **problem.options, backend=MMA.name)

    q, k = (torch.randn(3, TOKENS, heads, dim, device=GPU).half() for heads in (2, 1))
    for mask in (
        masks.Slices(wild(50, 2), wild(50, 2), wild(50)),
        masks.Intervals(wild(3, TOKENS)),
        masks.BlockLists(wild(1, 2, 3, 4), wild(1, 2, 3)),
    ):
        attention(q[:1], k[:1], k[:1], mask=mask)
    for _ in range(4):
        lengths = {name: wild(3) for name in ("q_lengths", "k_lengths", "k_starts")}
        attention(q[0], k[0], k[0], causal=True, sequences=Sequences(q_offsets=wild(4), k_offsets=wild(4), **lengths))
        attention(q[:, :40], k, k, sequences=Sequences(page_table=wild(3, 2), **lengths))
torch.cuda.synchronize()
print("launched")
