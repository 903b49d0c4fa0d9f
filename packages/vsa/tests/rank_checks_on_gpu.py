"""What each rank of gpu/test_distributed.py checks against one process. All share the first GPU."""

import sys

import torch
import torch.distributed as dist

from attn_vsa import video_sparse_attention
from attn_vsa.distributed import ulysses_attention

dist.init_process_group(sys.argv[1])
RANK, RANKS = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
*whole, grad = (torch.randn(1, 5 * 13 * 21, 4, 128).to("cuda", torch.bfloat16).requires_grad_() for _ in range(5))
mine = [x.detach().tensor_split(RANKS, dim=1)[RANK].requires_grad_() for x in whole]
call = {"grid": (5, 13, 21), "topk": 8, "deterministic": True}

out = ulysses_attention(*mine[:3], gate=mine[3], **call)
got = out, *torch.autograd.grad(out, mine, grad.tensor_split(RANKS, dim=1)[RANK])
alone = video_sparse_attention(*whole[:3], gate=whole[3], **call)
for ours, expected in zip(got, (alone, *torch.autograd.grad(alone, whole, grad)), strict=True):
    share = expected.tensor_split(RANKS, dim=1)[RANK].float()
    assert (ours - share).norm() < 2**-8 * share.norm()

print("passed", flush=True)
dist.destroy_process_group()
