"""Suites for training."""

import copy
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor

from attn_core import KVPool, sparse_mla
from attn_core.plugin import Race, Suite, bench
from attn_sparse_mla_v4 import indexer_loss
from attn_sparse_mla_v4._bench import peers
from attn_sparse_mla_v4._bench.workloads import Shape, Workload
from attn_sparse_mla_v4._ops.indexer_loss.api import listed
from attn_sparse_mla_v4.integrations.transformers import enable_v4

_SHAPES = [Shape(heads=64, topk=640, keys=16384), Shape(heads=128, topk=1152, keys=16384)]
_POPULAR = 4  # rows that every query of a causal selection chooses
# V4's selection, V3.2's, and the warm-up.
_LOSSES = [
    (Shape(heads=64, topk=512, keys=4096, tokens=16384), False),
    (Shape(heads=64, topk=2048, keys=16384), False),
    (Shape(heads=64, topk=1, keys=4096), True),
]
_MOST_FOR_STOCK = 8192  # tokens, at which it takes 83 GiB
_cudnn = partial(peers.find, "cudnn.deepseek_sparse_attention", "cuDNN frontend")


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
    library, note = _cudnn()
    return Suite.of(backward_race, [(shape, x, library) for shape in _SHAPES for x in (False, True)], device, note)


def _cudnn_loss(
    library: Any, learners: list[Tensor], q: Tensor, rows: Tensor, lse: Tensor, indices: Tensor | None
) -> Any:
    """Its three steps, which give the gradients but not the loss."""
    index_q, keys, weights, q, rows, lse = (x[None] for x in (*learners, q, rows, lse))
    dsa, scale, count = library.DSA, q.shape[3] ** -0.5, lse.new_full((), q.shape[1])

    def sparse() -> Any:
        chosen = cast("Tensor", indices)[None]
        predicted = dsa.sparse_indexer_score_recompute_wrapper(index_q, keys, weights, chosen)["predict"]
        target = dsa.sparse_attn_score_recompute_wrapper(q, rows, lse, chosen, scale)["target"]
        return dsa.indexer_backward_wrapper(index_q, weights, keys, target, predicted, chosen, count)

    def dense() -> Any:
        both = itemgetter("out", "denom")
        predicted = both(dsa.dense_indexer_score_recompute_wrapper(index_q, keys[:, :, None], weights))
        target = both(dsa.dense_attn_score_recompute_wrapper(q, rows[:, :, None], lse, scale))
        return dsa.dense_indexer_backward_wrapper(index_q, weights, keys, *target, *predicted, count)

    run = dense if indices is None else sparse
    return lambda: [x[0] for x in itemgetter("d_index_q", "d_index_k", "d_weights")(run())]


def loss_race(shape: Shape, is_dense: bool, library: Any, device: torch.device) -> Race:
    """Every contender is given attention's lse. The dense form takes as many keys as queries."""
    workload = Workload(shape, device)
    q, rows, indices = workload.q, workload.pools[0].cache[:, 0], workload.pools[0].indices
    sizes = (shape.tokens, 64, 128), (shape.keys, 128), (shape.tokens, 64)
    learners = [torch.randn(size, device=device, dtype=q.dtype) for size in sizes]
    learners[2] /= 64
    ends = torch.arange(1, shape.tokens + 1, dtype=torch.int32, device=device)
    seen = listed(0 * ends, ends, shape.tokens) if is_dense else indices
    form: dict[str, Any] = {"row_ends": ends} if is_dense else {"indices": indices}
    lse = sparse_mla(q, KVPool(rows, seen), return_lse=True)[1]

    def run(dtype: torch.dtype, backend: str | None) -> Any:
        leaves = index_q, keys, weights = [x.to(dtype).detach().requires_grad_() for x in learners]
        losses = indexer_loss(index_q, keys, weights, q, rows, **form, lse=lse, backend=backend)
        return torch.autograd.grad(losses.sum(), leaves)

    contenders = {"ours": partial(run, q.dtype, None)}
    if library:
        contenders["cudnn"] = _cudnn_loss(library, learners, q, rows, lse, form.get("indices"))
    return Race(
        label=f"{shape.tokens} queries, " + ("causal" if is_dense else f"top {shape.topk}") + f" of {shape.keys}",
        contenders=contenders,
        error=partial(_error, run(torch.float32, "reference")),
        replays=False,
    )


def loss(device: torch.device) -> Suite:
    library, note = _cudnn()
    return Suite.of(loss_race, [(*each, library) for each in _LOSSES], device, note)


def _training_step(model: Any, x: Tensor) -> Callable[[], Tensor]:
    """Of the first attention layer alone, with the arguments that the model gives it."""
    attention, given = model.layers[0].self_attn, dict[str, Any]()

    def keep(module: Any, arguments: object, options: dict[str, Any]) -> None:
        given.update(options)

    with torch.no_grad(), attention.register_forward_pre_hook(keep, with_kwargs=True):
        model(inputs_embeds=x, use_cache=False)
    given.pop("hidden_states", None)

    def run() -> Tensor:
        out = attention(x, **given)[0]
        torch.autograd.grad(out, [x, *attention.parameters()], out.detach(), allow_unused=True)
        return out.detach()[:, : 4 * model.config.index_topk]

    return run


def layer_race(library: Any, tokens: int, device: torch.device, **sizes: int) -> Race:
    """The error is against the stock layer's output for the first tokens, which select every entry."""
    torch.manual_seed(0)
    small = {"vocab_size": 128, "moe_intermediate_size": 128, "n_routed_experts": 8, "num_hash_layers": 0}
    config = library.DeepseekV4Config(num_hidden_layers=1, compress_ratios=[4], **small, **sizes)
    with device:
        stock = library.AutoModel.from_config(config, dtype=torch.bfloat16).train()
        x = torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    models = {"enable_v4": copy.deepcopy(stock), "with quantize": copy.deepcopy(stock)}
    enable_v4(models["enable_v4"])
    enable_v4(models["with quantize"], quantize=True)
    if tokens <= _MOST_FOR_STOCK:
        models["stock"] = stock
    exact = _training_step(stock, x[:, : 4 * config.index_topk])()
    return Race(
        label=f"training at {tokens} tokens",
        contenders={name: _training_step(model, x) for name, model in models.items()},
        error=lambda _, out: bench.relative_error(out, exact),
        replays=False,
        memory_unit=2**30,
        most_rounds=3,
    )


def layer(device: torch.device) -> Suite:
    library, note = peers.find("transformers", "transformers")
    return Suite.of(
        layer_race,
        [(library, tokens) for tokens in (8192, 16384, 32768, 65536) if library],
        device,
        note,
        "Memory is in GiB.",
    )
