"""Whether our kernels should take an engine's place on the current GPU."""

import functools

import torch

from attn_core import KVPool, explain, sparse_mla
from attn_core.plugin import default_device, device_facts
from attn_core.plugin.engines import Engine


def _objection(device: torch.device) -> str | None:
    facts = device_facts(device)
    if facts.type == "rocm" or (facts.capability or (0, 0)) >= (10, 0):
        return f"on {facts.arch} the engine has kernels of its own, which ours have not been timed against"
    q = torch.empty(1, 64, 512, dtype=torch.bfloat16, device=device)
    chosen = explain(sparse_mla, q, KVPool(q[0], q.new_empty(1, 64, dtype=torch.int32))).selected
    if facts.arch == "sm90" and chosen != "mla.sm90":
        return f"sparse_mla would run on {chosen}, which is no faster than the engine's kernels; see `attn doctor`"
    return None


@functools.cache
def serves(engine: Engine) -> bool:
    """Asked in a worker, once it has its GPU."""
    if objection := _objection(default_device()):
        engine.log.warning("attn-kernels leaves every call to %s: %s.", engine.name, objection)
    else:
        engine.log.info("attn-kernels replaces %s.", engine.replaces)
    return objection is None
