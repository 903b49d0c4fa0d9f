"""VSA on a sequence that is sharded over the ranks: torchrun --standalone --nproc-per-node 2 ulysses.py

It uses one GPU a rank if there are enough, and the CPU otherwise.
"""

import os

import torch
import torch.distributed as dist

from attn_vsa import video_sparse_attention
from attn_vsa.distributed import ulysses_attention

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)  # every rank draws the whole clip, so that it can check its share
grid = (5, 13, 21)
whole = torch.randn(3, 1, 5 * 13 * 21, 2 * ranks, 64).to(device, torch.bfloat16).requires_grad_()
q, k, v = (x.tensor_split(ranks, dim=1)[rank] for x in whole)

out = ulysses_attention(q, k, v, grid=grid, sparsity=0.8)
out.sum().backward()

alone = video_sparse_attention(whole[0], whole[1], whole[2], grid=grid, sparsity=0.8).tensor_split(ranks, dim=1)[rank]
print(f"rank {rank}: {out.shape[1]} tokens, largest difference from one process {(out - alone).abs().max():.3f}")
dist.destroy_process_group()
