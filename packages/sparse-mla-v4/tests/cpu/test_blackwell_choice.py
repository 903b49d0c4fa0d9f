"""What needs no GPU of the Blackwell backends."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from attn_core import KVPool, Signals, explain, sparse_mla
from attn_core._dispatch import devices, resolution
from attn_core._ops.sparse_mla.args import SparseMlaArgs
from attn_sparse_mla_v4 import V4Attention, V4Config, V4State
from attn_sparse_mla_v4._backends import schedule
from attn_sparse_mla_v4._backends.cuda.sparse_mla import SM100_TILINGS
from attn_sparse_mla_v4._layer.checkpoint import random_checkpoint

pytestmark = pytest.mark.usefixtures("fresh_state")
NARROW = replace(V4Config.flash(), hidden_size=128, heads=8, o_groups=1, q_rank=128, o_rank=128, index_topk=4)


def served_on(gpu, call, **facts):
    return resolution.explain_call(replace(call, device=replace(devices.describe(gpu), **facts)), None)


@pytest.mark.parametrize(("ratio", "mxfp4"), [(4, False), (4, True), (128, False)])
def test_a_whole_layer_resolves_ahead_of_time(ratio, mxfp4, monkeypatch):
    """Its calls are recorded on the CPU. No choice depends on the widths that are narrowed here."""
    monkeypatch.setenv("ATTN_AOT_ONLY", "1")
    config = replace(NARROW, ratios=(ratio,))
    layer = V4Attention(config, 0, device="cpu")
    layer.load_checkpoint(random_checkpoint(config, 0, torch.device("cpu")))
    state = V4State(config, sequences=1, pages=1, max_length=256, max_batch=256, mxfp4=mxfp4, device="cpu")
    with mock.patch.object(resolution, "explain_call", wraps=resolution.explain_call) as asked:
        for tokens in (100, 30, 1):
            state.advance({0: tokens})
            layer(torch.randn(tokens, config.hidden_size).bfloat16(), state)
    calls = [each.args[0] for each in asked.call_args_list]
    ops = {call.op for call in calls}
    assert ops >= {"sparse_mla", "fp8_linear", "compress"}
    assert (ops >= {"root_fusion", "index_logits", "learned_topk"}) == (ratio == 4)
    for gpu in ("10.0", "10.3"):
        assert {served_on(gpu, call).selected for call in calls} == {"mla.sm100", "v4.sm100", "v4.cuda"}


@pytest.mark.parametrize(("max_sms", "starves"), [(None, True), (148, True), (147, False), (1, False)])
def test_a_waiting_launch_must_leave_an_sm(max_sms, starves):
    q, flags = torch.zeros(2, 64, 512, dtype=torch.bfloat16), torch.ones(2, dtype=torch.int32)
    kv = KVPool(q[0], torch.zeros(2, 1, dtype=torch.int32))
    call = explain(sparse_mla, q, kv, signals=Signals(q_ready=flags, status=flags[:1] * 0), max_sms=max_sms).call
    explanation = served_on("B200", call, multiprocessors=148)
    assert explanation.selected == ("mla.triton" if starves else "mla.sm100")
    assert (
        f"max_sms is {max_sms}; with signals.q_ready it takes fewer than all SMs (148)" in str(explanation)
    ) == starves
    announcing = explain(sparse_mla, q, kv, signals=Signals(o_ready=flags.repeat(2)), max_sms=max_sms).call
    assert served_on("B200", announcing, multiprocessors=148).selected == "mla.sm100"


@pytest.mark.parametrize(
    ("heads", "max_sms", "blocks", "group"), [(128, 0, 148, 128), (128, 5, 4, 128), (64, 5, 5, 64)]
)
def test_a_pair_is_launched_whole(heads, max_sms, blocks, group, monkeypatch):
    monkeypatch.setattr(schedule, "multiprocessors", lambda _: 148)
    call = mock.Mock(
        SparseMlaArgs, q=torch.empty(4096, heads, 512, device="meta"), max_sms=max_sms, batch_invariant=True
    )
    assert schedule.schedule(call, SM100_TILINGS)[:3] == (blocks, group, 1)
