"""Suites for training."""

import contextlib
import copy
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from attn_core import KVPool, sparse_mla
from attn_core.plugin import Race, Suite, bench
from attn_sparse_mla_v4 import indexer_loss
from attn_sparse_mla_v4._bench import peers
from attn_sparse_mla_v4._bench.workloads import Shape, Workload
from attn_sparse_mla_v4.integrations.transformers import enable_v4

_SHAPES = [Shape(heads=64, topk=640, keys=16384), Shape(heads=128, topk=1152, keys=16384)]
_POPULAR = 4  # rows that every query of a causal selection chooses


def _causal(workload: Workload) -> Tensor:
    """The queries are the pool's last. Each takes a window, the first rows, and others from before it."""
    shape, indices = workload.shape, workload.pools[0].indices
    own = shape.keys - shape.tokens + torch.arange(shape.tokens, dtype=torch.int32, device=indices.device)[:, None]
    counted = torch.arange(shape.topk // 5, dtype=torch.int32, device=indices.device)
    return torch.cat(
        [own - counted, counted[:_POPULAR].expand(len(own), -1), indices[:, len(counted) + _POPULAR :] % own], 1
    )


def _error(exact: Any, _: str, got: Any) -> float:
    return max(map(bench.relative_error, got, exact))


def backward_race(shape: Shape, is_causal: bool, library: Any, device: torch.device) -> Race:
    workload = Workload(shape, device)
    indices = _causal(workload) if is_causal else workload.pools[0].indices
    q, rows, sink = workload.q, workload.pools[0].cache[:, 0], workload.sink
    grad_out = torch.randn_like(q[..., :512])

    def backward_of(*inputs: Tensor, **options: Any) -> Any:
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = sparse_mla(leaves[0], KVPool(leaves[1], indices), sink=sink, **options)
        return partial(torch.autograd.grad, out, leaves, grad_out.to(out.dtype), retain_graph=True)

    contenders = {"ours": backward_of(q, rows), "deterministic": backward_of(q, rows, deterministic=True)}
    if device.type == "cuda":
        contenders["mla.triton (pinned)"] = backward_of(q, rows, backend="mla.triton")
    if library:
        out, lse = sparse_mla(q, KVPool(rows, indices), sink=sink, return_lse=True)
        theirs = partial(library.DSA.sparse_attention_backward_wrapper, q, rows, out, grad_out, lse, sink, indices)
        contenders["cudnn"] = lambda: itemgetter("dq", "dkv")(theirs(softmax_scale=shape.d_qk**-0.5))
    return Race(
        label=shape.label.replace("prefill", "causal" if is_causal else "random"),
        contenders=contenders,
        error=partial(_error, backward_of(q.float(), rows.float(), backend="reference")()),
        flops=2.5 * shape.flops,
        replays=False,
    )


def backward(device: torch.device) -> Suite:
    library, note = peers.find("cudnn.deepseek_sparse_attention", "cuDNN frontend")
    return Suite.of(backward_race, [(shape, x, library) for shape in _SHAPES for x in (False, True)], device, note)


def loss_race(shape: Shape, is_dense: bool, device: torch.device) -> Race:
    workload = Workload(shape, device)
    q, (pool,) = workload.q, workload.pools
    sizes = (shape.tokens, 64, 128), (shape.keys, 128), (shape.tokens, 64)
    index_q, keys, weights = (torch.randn(size, device=device, dtype=q.dtype) for size in sizes)
    form: dict[str, Any] = {
        "row_ends": torch.arange(1, shape.tokens + 1, device=device).int() * shape.keys // shape.tokens
    }
    if not is_dense:
        form = {"indices": pool.indices, "lse": sparse_mla(q, pool, return_lse=True)[1]}

    def run(dtype: torch.dtype, backend: str | None) -> Any:
        leaves = [x.to(dtype).detach().requires_grad_() for x in (index_q, keys, weights / 64)]
        losses = indexer_loss(*leaves, q, pool.cache[:, 0], **form, backend=backend)  # type: ignore[call-arg]
        return torch.autograd.grad(losses.sum(), leaves)

    return Race(
        label=f"{shape.tokens} queries, " + ("causal" if is_dense else f"top {shape.topk}") + f" of {shape.keys}",
        contenders={"ours": partial(run, q.dtype, None)},
        error=partial(_error, run(torch.float32, "reference")),
        replays=False,
    )


loss = partial(Suite.of, loss_race, [(Shape(heads=64, topk=512, keys=4096), is_dense) for is_dense in (False, True)])


def layer_race(library: Any, tokens: int, device: torch.device, **sizes: int) -> Race:
    """The error is against the stock layer's output for the first tokens, which select every entry."""
    torch.manual_seed(0)
    small = {"vocab_size": 128, "moe_intermediate_size": 128, "n_routed_experts": 8, "num_hash_layers": 0}
    config = library.DeepseekV4Config(num_hidden_layers=1, compress_ratios=[4], **small, **sizes)
    with device:
        stock = library.AutoModel.from_config(config, dtype=torch.bfloat16).train()
        x = torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    given: dict[str, Any] = {}

    def keep(module: Any, arguments: object, options: dict[str, Any]) -> None:
        given.update(options)
        raise StopIteration

    hook = stock.layers[0].self_attn.register_forward_pre_hook(keep, with_kwargs=True)
    with contextlib.suppress(StopIteration):
        stock(inputs_embeds=x, use_cache=False)
    hook.remove()
    given.pop("hidden_states", None)
    models = {"enable_v4": copy.deepcopy(stock), "with quantize": copy.deepcopy(stock), "stock": stock}
    enable_v4(models["enable_v4"])
    enable_v4(models["with quantize"], quantize=True)

    def run(model: Any) -> Tensor:
        attention = model.layers[0].self_attn
        out = attention(x, **given)[0]
        torch.autograd.grad(out, [x, *attention.parameters()], out.detach(), allow_unused=True)
        return out.detach()[:, : 4 * config.index_topk]

    exact = run(stock)
    return Race(
        label=f"training at {tokens} tokens",
        contenders={name: partial(run, model) for name, model in models.items()},
        error=lambda _, out: bench.relative_error(out, exact),
        replays=False,
        memory_unit=2**30,
        most_rounds=3,
    )


def layer(device: torch.device) -> Suite:
    library, note = peers.find("transformers", "transformers")
    return Suite.of(layer_race, [(library, 8192)] if library else [], device, note, "Memory is in GiB.")
