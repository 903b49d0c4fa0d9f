"""The indexer and attention of one token, restated for the engines' checks."""

import torch


def index_queries(tokens, heads):
    return torch.randn(tokens, heads, 128).to(torch.float8_e4m3fn), torch.randn(tokens, heads)


def selected(q, weights, keys, k):
    return (weights @ (q.float() @ keys.T).relu()).topk(min(k, len(keys))).indices


def attended(q, rows, scale, sink=None):
    logits = q @ rows.T * scale
    logits = logits if sink is None else torch.cat([logits, sink[:, None]], 1)
    return logits.softmax(1)[:, : len(rows)] @ rows[:, :512]


def assert_near(got, exact, limit):
    assert (got.float() - exact).norm() <= limit * exact.norm(), ((got.float() - exact).norm(), exact.norm())
