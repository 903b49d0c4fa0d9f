"""What each gloo rank of test_distributed.py checks against one process. It runs under torchrun."""

import copy
import importlib.util
import logging
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from attn_vsa import video_sparse_attention
from attn_vsa.distributed import ulysses_attention

dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
GRID = (5, 7, 9)


def draw(*heads):
    torch.manual_seed(0)
    return [torch.randn(2, 315, count, 8, dtype=torch.float64, requires_grad=True) for count in heads]


def check_equals_one_process(lengths, heads, /, grid=GRID, prefix=0, **options):
    *whole, grad = draw(*heads, heads[0])
    mine = [x.detach().split(lengths, dim=1)[RANK].requires_grad_() for x in whole]
    call = {"grid": grid, "prefix": prefix, "topk": 3}
    expected = video_sparse_attention(*whole[:3], gate=(whole[3:] or [None])[0], **call)
    out = ulysses_attention(*mine[:3], gate=(mine[3:] or [None])[0], **call, **options)
    got = (out, *torch.autograd.grad(out, mine, grad.split(lengths, dim=1)[RANK]))
    torch.testing.assert_close(
        got, [x.split(lengths, dim=1)[RANK] for x in (expected, *torch.autograd.grad(expected, whole, grad))]
    )


def check_ranks_fail_together():
    (x,) = (each.tensor_split(RANKS, dim=1)[RANK] for each in draw(4))
    last = RANK == RANKS - 1
    faults = [
        (
            {"q": x[:, :, :3], "k": x[:, :, :3], "v": x[:, :, :3]},
            f"q has 3 heads and k 3; the {RANKS} ranks must divide",
        ),
        ({"gate": x[:, :, :2] if last else x}, f"on rank {RANKS - 1}, gate has shape"),
        ({"topk": 2 + last}, f"topk is 3 on rank {RANKS - 1} and 2 on rank 0"),
        (dict.fromkeys("qkv", x.detach() if last else x), "the need for gradients is False"),
        (dict.fromkeys("qkv", x[:, last:]), "adding up to the 315 tokens|that the ranks' q have"),
        ({"topk": None, "sparsity": 0.5 + last / 4}, "sparsity is 0.75"),
        (dict.fromkeys("qkv", x.float() if last else x), "dtype is 'torch.float32'"),
        ({"backend": "vsa.sm90" if last else None}, "vsa.sm90"),
        ({"lengths": [315] if last else even}, "lengths is"),
    ]
    for lengths in (None, even):
        good = {"q": x, "k": x, "v": x, "grid": GRID, "topk": 2, "lengths": lengths}
        expected = ulysses_attention(**good)
        for change, message in faults:
            with pytest.raises(ValueError, match=message):
                ulysses_attention(**good | change)
            assert torch.equal(ulysses_attention(**good), expected)


def check_a_compiled_call_compares_every_time():
    (x,) = (each.tensor_split(RANKS, dim=1)[RANK].detach() for each in draw(4))
    compiled = torch.compile(ulysses_attention, fullgraph=True, backend="aot_eager")
    call = {"grid": GRID, "lengths": even}
    torch.testing.assert_close(compiled(x, x, x, topk=2, **call), ulysses_attention(x, x, x, topk=2, **call))
    with pytest.raises(ValueError, match="topk is 2 on rank 1 and 3 on rank 0"):
        compiled(x, x, x, topk=2 + (RANK == 0), **call)


def wan():
    import wan_models

    return wan_models.wan(head_dim=16, heads=4)


def step(model, latent):
    torch.manual_seed(1)
    out = model(torch.randn(1, 4, *latent), torch.tensor([500]), torch.randn(1, 7, 16), return_dict=False)[0]
    out.square().mean().backward()
    return out


def gather_uneven(tensor, dim, group):
    """Stands in for the gather at the end of diffusers' model, which gloo cannot do on uneven shares."""
    shares = [None] * RANKS
    dist.all_gather_object(shares, tensor.detach(), group)
    return torch.cat(shares, dim)


@mock.patch("diffusers.hooks.context_parallel._all_gather_anything", gather_uneven)
def check_context_parallelism(latent, vsa_first, **config):
    from diffusers import ContextParallelConfig

    from attn_vsa.integrations.diffusers import enable_vsa

    alone, model = wan(), wan()
    gates = {
        f"blocks.{n}.to_gate_compress.{name}": torch.randn(shape)
        for n in (0, 1)
        for name, shape in (("weight", (64, 64)), ("bias", (64,)))
    }
    enable_vsa(alone, sparsity=0.5, gates=gates, trainable_gates=True)
    actions = [
        lambda: enable_vsa(model, sparsity=0.5, gates=gates, trainable_gates=True),
        lambda: model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=RANKS, **config)),
    ]
    with mock.patch("torch.accelerator.device_count", return_value=1):  # diffusers divides by it
        for action in actions if vsa_first else actions[::-1]:
            action()
    torch.testing.assert_close(step(model, latent), step(alone, latent), rtol=1e-4, atol=1e-4)
    for shared, whole in zip(model.blocks.parameters(), alone.blocks.parameters(), strict=True):
        dist.all_reduce(shared.grad)
        torch.testing.assert_close(shared.grad, whole.grad, rtol=1e-3, atol=1e-5)


@mock.patch("diffusers.hooks.context_parallel._all_gather_anything", gather_uneven)
def check_approximation_under_context_parallelism(name, **config):
    import video_models
    from diffusers import ContextParallelConfig

    from attn_vsa.integrations.diffusers import enable_approximate_attention

    torch.manual_seed(0)
    run = video_models.flux(text=8) if name == "Flux" else video_models.tiny(name)
    control = enable_approximate_attention(run.model, max_error=0.3, dense_steps=0, dense_layers=0, min_tokens=0)
    alone = run()
    with mock.patch("torch.accelerator.device_count", return_value=1):
        run.model.enable_parallelism(config=ContextParallelConfig(**config))
    torch.testing.assert_close(run(), alone, rtol=1e-3, atol=1e-3)
    assert all(each.density < 0.95 and each.grid == run.grid for each in control.report().entries)


def check_fsdp2():
    from attn_vsa.integrations.diffusers import enable_vsa

    alone, mesh = wan(), init_device_mesh("cpu", (RANKS,))
    enable_vsa(alone, sparsity=0.5, trainable_gates=True)
    model = copy.deepcopy(alone)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    torch.testing.assert_close(step(model, (5, 12, 20)), step(alone, (5, 12, 20)))
    sharded, whole = (each.blocks[1].to_gate_compress.weight.grad for each in (model, alone))
    assert whole.any()
    torch.testing.assert_close(sharded.full_tensor(), whole)
    assert "blocks.1.to_gate_compress.bias" in model.state_dict()


even = [len(each) for each in torch.arange(315).tensor_split(RANKS)]
check_equals_one_process(even, (4, 4, 4))
check_equals_one_process(even, (4, 4, 4, 4), grid=(5, 5, 9), prefix=(80, 10), deterministic=True)
check_equals_one_process(even, (8, 4, 4, 8), lengths=even, group=init_device_mesh("cpu", (RANKS,)))
check_equals_one_process([0, *[7] * (RANKS - 2), 315 - 7 * (RANKS - 2)], (4, 4, 4, 4))
check_ranks_fail_together()
check_a_compiled_call_compares_every_time()
if importlib.util.find_spec("diffusers"):
    logging.Logger.warning_once = logging.Logger.warning  # diffusers relies on transformers to add this
    check_context_parallelism((5, 12, 20), vsa_first=True)
    check_context_parallelism((5, 14, 18), vsa_first=False, ulysses_anything=True)
    check_fsdp2()
    if RANKS == 2:  # the tiny models have two heads
        check_approximation_under_context_parallelism("Wan", ulysses_degree=2)
        check_approximation_under_context_parallelism("Flux", ulysses_degree=2)
        check_approximation_under_context_parallelism("Wan", ring_degree=2)
print(f"rank {RANK} passed", flush=True)
dist.barrier()
dist.destroy_process_group()
# A device mesh keeps gloo's threads alive, and now and then one aborts the interpreter while that shuts down.
os._exit(0)
