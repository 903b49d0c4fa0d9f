from unittest import mock

from attn_sparse_mla_v4._backends import schedule

NARROWEST, WIDEST = 0, -1


def forcing(tiling, splits):
    """Small calls would never reach the wide kernels by themselves."""
    return mock.patch.object(
        schedule, "best_cut", lambda queries, heads, widths, tilings, sms: (tilings[tiling], splits)
    )
