"""cuDNN builds a plan for each length, so it gets only those that recur."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attn_backend_select._ranking import priorities
from attn_core import attention, explain
from attn_core._ops.attention import recurrence

WORK = 4 * 41 * 8 * 41


@pytest.fixture(autouse=True)
def counted_on_a_cpu(monkeypatch):
    monkeypatch.setattr(recurrence, "_is_counted", lambda args: True)
    monkeypatch.setattr(recurrence, "_WORK_OF_A_PLAN", 3 * WORK)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(recurrence, "_shapes", {})
    monkeypatch.setattr(recurrence, "_kinds", set())


def call(x, **options):
    return attention(x, x, x, **options)


def recurs(tokens, **options):
    return explain(call, torch.zeros(1, tokens, 1, 8), **options).call.details.lengths_recur


def test_the_first_length_of_a_kind_recurs_and_others_once_they_have_earned_a_plan():
    assert [recurs(tokens) for tokens in (40, 42, 43, 40, 64)] == [True, False, False, True, True]
    for _ in range(10):
        assert not recurs(41)
    for _ in range(3):
        assert not recurs(41)
        call(torch.zeros(1, 41, 1, 8))
    assert recurs(41)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_nothing_changes_between_a_call_and_its_repeat(use_reentrant):
    assert recurs(40, dropout=0.5)
    x = torch.randn(1, 41, 1, 8, requires_grad=True)
    for _ in range(8):
        x = checkpoint(partial(call, dropout=0.5), x, use_reentrant=use_reentrant)
    assert not recurs(41, dropout=0.5)
    x.sum().backward()
    assert recurs(41, dropout=0.5)


def test_cudnn_goes_behind_the_kernels_that_need_no_plan(pretend):
    pretend("H100")
    for tokens, leads in ((2048, True), (2049, False)):
        found = priorities(explain(call, torch.zeros(1, tokens, 1, 128).half()).call)
        assert (found["sdpa-cudnn"] > found["sdpa-flash"]) == leads
