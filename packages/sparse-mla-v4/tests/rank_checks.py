"""What each gloo rank of test_distributed.py checks against one process. It runs under torchrun."""

import os
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from attn_core import KVPool, QueryRope, sparse_mla
from attn_sparse_mla_v4 import V4Attention, V4Config, V4State, allocate_cache, write_cache
from attn_sparse_mla_v4._layer.checkpoint import random_checkpoint
from attn_sparse_mla_v4.distributed import sharded_sparse_mla

dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
q, window, sink = torch.randn(4, 2, 3, 512), torch.randn(10, 512), torch.tensor([2, torch.inf, -torch.inf])
cache = allocate_cache(7, 4)
write_cache(cache, torch.arange(28), torch.randn(28, 512))
indices, near = torch.randint(28, (4, 2, 9)).int(), torch.randint(10, (4, 2, 3)).int()
indices[0], near[0], indices[1] = -1, -1, 27  # nothing anywhere, and nothing on most ranks

pages = torch.arange(7).tensor_split(RANKS)[RANK].tolist()
shard = KVPool(cache[pages[0] : pages[-1] + 1], indices - 4 * pages[0])
rope = QueryRope(torch.arange(8), torch.rand(8, 64))
for options, how in (
    ({"sink": sink, "q_rope": rope}, {}),
    ({}, {"group": init_device_mesh("cpu", (RANKS,)), "check": False}),
):
    expected = sparse_mla(q, KVPool(cache, indices), KVPool(window, near), **options, return_lse=True)
    only_here = KVPool(window, near) if RANK == 0 else None
    torch.testing.assert_close(sharded_sparse_mla(q, shard, only_here, **options, **how, return_lse=True), expected)

is_last = RANK == RANKS - 1
with pytest.raises(ValueError, match=f"on rank {RANKS - 1}, sink has shape"):
    sharded_sparse_mla(q, shard, sink=sink[is_last:])
with pytest.raises(ValueError, match=f"scale is 2.0 on rank {RANKS - 1} and 1.0 on rank 0"):
    sharded_sparse_mla(q, shard, scale=1 + is_last)

config = V4Config(
    hidden_size=16,
    heads=12,
    q_rank=8,
    o_groups=6,
    o_rank=4,
    head_dim=16,
    rope_dim=4,
    index_heads=16,
    index_dim=8,
    index_topk=3,
    window=4,
    ratios=(4,),
)
wide = replace(config, hidden_size=128, heads=6, q_rank=128, o_rank=128, head_dim=512, rope_dim=64, index_dim=128)
for each, fp8 in ((config, False), (wide, True)):
    checkpoint, x, outputs = (
        random_checkpoint(each, 0, torch.device("cpu"), fp8=fp8),
        torch.randn(40, each.hidden_size),
        [],
    )
    for group in (None, dist.group.WORLD):
        layer = V4Attention(each, 0, fp8=fp8, dtype=torch.float32, group=group)
        layer.load_checkpoint(checkpoint)
        state = V4State(each, sequences=1, pages=1, max_length=40, max_batch=40, quantize=fp8, dtype=torch.float32)
        state.advance({0: 40})
        outputs.append(layer(x, state))
    torch.testing.assert_close(*outputs)
    assert len(layer.sink) == each.heads // RANKS

print("passed", flush=True)
dist.barrier()
dist.destroy_process_group()
# A device mesh keeps gloo's threads alive, and now and then one aborts the interpreter while that shuts down.
os._exit(0)
