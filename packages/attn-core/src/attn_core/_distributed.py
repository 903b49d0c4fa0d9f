"""What the plugins' collective functions share."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


def process_group(group: dist.ProcessGroup | DeviceMesh | None) -> dist.ProcessGroup | None:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("torch.distributed is not initialised; call torch.distributed.init_process_group first")
    if not isinstance(group, DeviceMesh):
        return group
    if group.ndim != 1:
        raise ValueError(f"group is a mesh of {group.ndim} dimensions; it takes one of them, as mesh[name]")
    return group.get_group()


def checked_together(
    check: Callable[[], tuple[T, Mapping[str, object], object]], group: dist.ProcessGroup | None
) -> tuple[T, list[Any]]:
    """Runs `check` on every rank. If any rank's call is bad, all raise, so that none is left waiting.

    It returns a result, the facts that all ranks must agree on, and a value to tell the others.
    This returns the result, and every rank's value.
    """
    reports: list[Any] = [None] * dist.get_world_size(group)
    report: object
    try:
        result, facts, told = check()
        report = (facts, told)
    except (TypeError, ValueError) as error:
        report = str(error)
    dist.all_gather_object(reports, report, group)

    for rank, each in enumerate(reports):
        if isinstance(each, str):
            raise ValueError(f"on rank {rank}, {each}")
        for name, value in each[0].items():
            if value != (first := reports[0][0][name]):
                raise ValueError(f"{name} is {value!r} on rank {rank} and {first!r} on rank 0; all must pass the same")
    return result, [told for _, told in reports]
