"""Cuts a call into tiles, from its shapes and the device's SMs and shared memory."""

import functools
from typing import NamedTuple

import torch

_RESERVED, _BOOKKEEPING = 1024, 128  # bytes of shared memory, for each block
_MOST_SPLITS, _L2_SHARE = 64, 16 * 2**20


class Tiling(NamedTuple):
    dim: int
    rows: int
    keys: int
    resident: int
    """The blocks that an SM's registers hold."""

    @property
    def shared_bytes(self) -> int:
        return 2 * self.dim * (self.rows + 2 * self.keys) + _BOOKKEEPING + _RESERVED


# In the order of csrc/attention/sm80/tiling.cuh.
TILINGS = (
    Tiling(64, 128, 128, 2),
    Tiling(64, 64, 64, 3),
    Tiling(128, 128, 64, 2),
    Tiling(128, 128, 32, 2),
    Tiling(128, 64, 64, 2),
    Tiling(256, 64, 32, 2),
)


class Machine(NamedTuple):
    sms: int
    shared_bytes: int
    """Of an SM."""
    padded_from: int = 0
    """For measuring: the device really has so many bytes, and blocks are padded until no more of them fit."""

    def resident(self, tiling: Tiling) -> int:
        return min(tiling.resident, self.shared_bytes // tiling.shared_bytes)


@functools.cache
def machine_of(device: torch.device) -> Machine:
    facts = torch.cuda.get_device_properties(device)
    return Machine(facts.multi_processor_count, facts.shared_memory_per_multiprocessor)


class Cut(NamedTuple):
    """The launcher's last arguments."""

    tiling: int
    pack: int
    """The query heads that share a tile."""
    tiles: int
    splits: int
    section: int
    padded_bytes: int


@functools.lru_cache(maxsize=4096)
def cut(machine: Machine, shape: tuple[int, ...], pack: int, group: int, keys: int, packed: int) -> Cut:
    """`shape` is q's, and `keys` the most that a query may see. `packed` counts the sequences if q has no batch."""
    batch, queries, heads, dim = shape
    units, padded_dim = batch * heads // pack, next(tiling.dim for tiling in TILINGS if tiling.dim >= dim)

    def tiles_of(tiling: Tiling) -> int:
        return queries * pack // tiling.rows + packed if packed else -(-queries * pack // tiling.rows)

    def slots_of(tiling: Tiling) -> int:
        return machine.sms * machine.resident(tiling)

    *tall, short = (tiling for tiling in TILINGS if tiling.dim == padded_dim)
    # A tall tile needs two blocks on an SM, so that one multiplies while the other takes its softmax.
    is_tall = queries * pack > short.rows * max(packed, 1)
    fitting = (x for x in tall if is_tall and machine.resident(x) >= 2 and units * tiles_of(x) >= slots_of(x) // 2)
    tiling = next(fitting, short)
    splits = max(1, min(slots_of(tiling) // (units * tiles_of(tiling)), keys // 128, _MOST_SPLITS))
    section = min(units, max(1, _L2_SHARE // (4 * dim * keys)) * group // pack)
    padded_bytes = machine.padded_from // (machine.resident(tiling) + 1) if machine.padded_from else 0
    return Cut(TILINGS.index(tiling), pack, tiles_of(tiling), splits, section, min(padded_bytes, 99 * 1024))
