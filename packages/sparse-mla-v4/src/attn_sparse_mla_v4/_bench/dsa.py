"""The suite for `enable_dsa`."""

import copy
from functools import partial
from typing import Any

import torch

from attn_core.plugin import Race, Suite, bench
from attn_sparse_mla_v4._bench import peers
from attn_sparse_mla_v4.integrations.transformers import enable_dsa

# Beside these, the config classes' defaults are the released sizes.
_ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 1, "intermediate_size": 128, "vocab_size": 128}


def race(library: Any, kind: str, tokens: int, device: torch.device, **sizes: int) -> Race:
    """The error is that of the first tokens, which select every key."""
    torch.manual_seed(0)
    config = library.AutoConfig.for_model(kind, **_ONE_LAYER, **sizes)
    with device:
        stock = library.AutoModel.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
        ids = torch.randint(128, (1, tokens))
    exact = copy.deepcopy(stock).float()(ids[:, : config.index_topk], use_cache=False).last_hidden_state
    models = {"enable_dsa": copy.deepcopy(stock), "with quantize": copy.deepcopy(stock), "stock": stock}
    enable_dsa(models["enable_dsa"])
    enable_dsa(models["with quantize"], quantize=True)
    return Race(
        label=f"{kind}, prefill {tokens}",
        contenders={name: partial(model, ids, use_cache=False) for name, model in models.items()},
        error=lambda _, result: bench.relative_error(result.last_hidden_state[:, : exact.shape[1]], exact),
        replays=False,
        memory_unit=2**30,
        most_rounds=3,
    )


def prefill(device: torch.device) -> Suite:
    library, note = peers.find("transformers", "transformers")
    shapes = [
        (library, kind, tokens) for kind in ("glm_moe_dsa", "deepseek_v32") for tokens in (8192, 16384) if library
    ]
    return Suite.of(race, shapes, device, note, "Memory is in GiB.")
