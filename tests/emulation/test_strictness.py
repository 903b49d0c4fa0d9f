"""Each mistake of misuse.cu ends in its own error, or in NaN."""

import subprocess

import pytest
from emulated import TIMINGS, built

pytestmark = pytest.mark.gpu
BOTH = {
    "none": "sum 16",
    "unwritten": "sum nan",
    "unallocated": "used where it is not allocated",
    "lanes": "outside the warp's lanes",
    "not_freed": "is not freed",
    "part_freed": "what is freed is not one allocation",
    "relinquished": "after the permit was relinquished",
    "shape": "illegal shape: .ws takes M = 64, and N = 64, 128 or 256",
    "version": "illegal descriptor: it takes version 1",
    "start": "illegal descriptor: it starts inside a swizzle pattern",
    "count": "deadlock",
    "named_barrier": "deadlock",
}


@pytest.mark.parametrize(
    ("timing", "mistake", "wanted"),
    [
        *((TIMINGS[i % 2], *each) for i, each in enumerate(BOTH.items())),
        ("delayed", "none", "sum 16"),
        ("immediate", "store_wait", "sum 16"),
        ("delayed", "store_wait", "sum nan"),
        ("immediate", "commit", "sum 16"),
        ("delayed", "commit", "freed before all products are complete"),
    ],
)
def test_mistakes(timing, mistake, wanted):
    result = subprocess.run([built(f"misuse-{timing}"), mistake], capture_output=True, text=True, timeout=60)
    assert wanted in result.stdout + result.stderr
    assert bool(result.returncode) != wanted.startswith("sum")
