"""What each rank of gpu/test_distributed.py checks against one process. All share the first GPU."""

import sys

import torch
import torch.distributed as dist

from attn_core import KVPool, sparse_mla
from attn_sparse_mla_v4.distributed import sharded_sparse_mla

dist.init_process_group(sys.argv[1])
RANK, RANKS = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
q, rows = (torch.randn(shape).to("cuda", torch.bfloat16) for shape in ((32, 64, 512), (1024, 512)))
indices, sink = torch.randint(1024, (32, 256), dtype=torch.int32).to("cuda"), torch.randn(64).to("cuda")
shard = KVPool(rows.chunk(RANKS)[RANK], indices - RANK * len(rows) // RANKS)

out, lse = sharded_sparse_mla(q, shard, sink=sink, return_lse=True)
exact, exact_lse = sparse_mla(q.float(), KVPool(rows.float(), indices), sink=sink, return_lse=True, backend="reference")
assert (out - exact).norm() < 2**-7 * exact.norm()
torch.testing.assert_close(lse, exact_lse, rtol=0, atol=1e-3)

print("passed", flush=True)
dist.destroy_process_group()
