"""Reads a launcher's annotations, and converts between its records and the flat arguments of `torch.library`."""

import enum
import itertools
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Union

from torch import Tensor

_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str", Sequence[int]: "SymInt[]"}


class Mark(enum.Enum):
    WRITTEN = enum.auto()
    ALIGNED = enum.auto()
    RESULT_FLAG = enum.auto()


class Field(NamedTuple):
    name: str
    """As errors give it."""
    schema_type: str
    marks: tuple[object, ...]


def _hints(owner: object) -> dict[str, Any]:
    return typing.get_type_hints(owner, include_extras=True)


def _field(name: str, kind: Any, marks: tuple[object, ...] = (), suffix: str = "") -> Field:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return _field(name, inner[0], (*marks, *inner[1:]), suffix)
    if origin in (Union, types.UnionType) and inner[1:] == (type(None),):
        return _field(name, inner[0], marks, "?")
    if kind not in _SCHEMA_TYPES:
        raise TypeError(
            f"{name} has type {kind}; a custom op takes tensors, numbers, strings, lists of ints and records"
        )
    return Field(next((each for each in marks if isinstance(each, str)), name), _SCHEMA_TYPES[kind] + suffix, marks)


def _is_record(kind: Any) -> bool:
    return hasattr(kind, "_fields")


def _fields(hints: Mapping[str, Any]) -> Iterator[Field]:
    for name, kind in hints.items():
        yield from _fields(_hints(kind)) if _is_record(kind) else [_field(name, kind)]


def _builder(kind: Any) -> Callable[[Iterator[Any]], Any]:
    if not _is_record(kind):
        return next
    builders = [_builder(each) for each in _hints(kind).values()]
    if set(builders) == {next}:
        return lambda values: kind(*itertools.islice(values, len(builders)))
    return lambda values: kind(*[build(values) for build in builders])


def flattened(arguments: Iterable[Any]) -> list[Any]:
    values: list[Any] = []
    for each in arguments:
        values += flattened(each) if isinstance(each, tuple) and _is_record(each) else (each,)
    return values


class Signature:
    def __init__(self, launcher: Callable[..., Any]) -> None:
        hints = _hints(launcher)
        returned = hints.pop("return")
        self.fields, self._builders = list(_fields(hints)), [_builder(kind) for kind in hints.values()]
        self.results = 1 if returned is Tensor else len(typing.get_args(returned))
        self.tensors = [place for place, each in enumerate(self.fields) if "Tensor" in each.schema_type]
        first = next(iter(hints.values()))
        self.is_flat_record = len(hints) == 1 and len(getattr(first, "_fields", ())) == len(self.fields)

    def places(self, mark: Mark) -> list[int]:
        return [place for place, each in enumerate(self.fields) if mark in each.marks]

    def unflattened(self, values: Iterable[Any]) -> list[Any]:
        rest = iter(values)
        return [build(rest) for build in self._builders]

    def schema(self) -> str:
        written = self.places(Mark.WRITTEN)
        arguments = [
            f"{each.schema_type.replace('Tensor', f'Tensor(a{place}!)') if place in written else each.schema_type} "
            f"{each.name.replace('.', '_')}_{place}"
            for place, each in enumerate(self.fields)
        ]
        return f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * self.results)})"
