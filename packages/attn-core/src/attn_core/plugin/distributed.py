"""What the plugins' collective functions share."""

import hashlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")

_FAILED = -1
_on_hosts: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def process_group(group: dist.ProcessGroup | DeviceMesh | None) -> dist.ProcessGroup:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("torch.distributed is not initialised; call torch.distributed.init_process_group first")
    if not isinstance(group, DeviceMesh):
        return dist.group.WORLD if group is None else group  # type: ignore[return-value]
    if group.ndim != 1:
        raise ValueError(f"group is a mesh of {group.ndim} dimensions; it takes one of them, as mesh[name]")
    return group.get_group()


def _gather_on_hosts(numbers: list[int], group: dist.ProcessGroup) -> list[list[int]]:
    """Through a gloo group of the same ranks, so that nothing waits for a device or enters a CUDA graph."""
    if group not in _on_hosts:
        # Not `new_group`, which the ranks outside this group would have to call too.
        store = torch._C._distributed_c10d.PrefixStore("attn_kernels", group.get_group_store())
        _on_hosts[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), dist.default_pg_timeout)
    gathered = torch.empty(group.size(), len(numbers), dtype=torch.int64, device="cpu")
    _on_hosts[group].allgather([list(gathered)], [torch.tensor(numbers, device="cpu")]).wait()
    return gathered.tolist()


def _raise_for_differences(report: Mapping[str, object] | str, group: dist.ProcessGroup) -> None:
    reports: list[Any] = [None] * group.size()
    dist.all_gather_object(reports, report, group)
    for rank, each in enumerate(reports):
        if isinstance(each, str):
            raise ValueError(f"on rank {rank}, {each}")
        for name, value in each.items():
            if value != (first := reports[0].get(name)):
                raise ValueError(f"{name} is {value!r} on rank {rank} and {first!r} on rank 0; all must pass the same")


def checked_together(
    check: Callable[[], tuple[T, Mapping[str, object], int]], group: dist.ProcessGroup
) -> tuple[T, list[int]]:
    """Runs `check` on every rank. If any rank's call is bad, all raise, so that none is left waiting.

    It returns a result, the facts that all ranks must agree on, and a number to tell the others.
    This returns the result, and every rank's number. The facts themselves travel only if their fingerprints differ.
    """
    try:
        result, facts, told = check()
    except Exception as error:
        _gather_on_hosts([_FAILED, 0], group)
        is_about_input = type(error) in (TypeError, ValueError)
        try:
            _raise_for_differences(str(error) if is_about_input else f"{type(error).__name__}: {error}", group)
        except ValueError:
            if is_about_input:
                raise
        raise
    fingerprint = int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest(), "big")
    gathered = _gather_on_hosts([fingerprint, told], group)
    if any(theirs != fingerprint for theirs, _ in gathered):
        _raise_for_differences(facts, group)
    return result, [number for _, number in gathered]
