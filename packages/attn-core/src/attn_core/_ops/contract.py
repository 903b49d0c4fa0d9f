"""What defines an op."""

from collections.abc import Mapping
from dataclasses import dataclass

from attn_core._declarations import Implementation, Support

REFERENCE = "reference"


@dataclass(frozen=True, kw_only=True)
class Op:
    name: str
    dims: Mapping[str, int]
    """The sizes that describe a call, each with a typical value."""
    features: tuple[str, ...]
    reference: str
    """The implementation in plain PyTorch, as "module:function"."""
    cases: str | None = None
    """A mapping from names to conformance scenarios, as "module:attribute"."""
    differentiable: bool = True
    auxiliary: bool = False
    """A step around another op. `use_backend` and ATTN_BACKEND pin it only to a backend that implements it."""

    def features_used(self, *used: bool) -> tuple[str, ...]:
        """Takes one flag for each of `features`."""
        return tuple(name for name, is_used in zip(self.features, used, strict=True) if is_used)

    def reference_implementation(self) -> Implementation:
        supports = Support(features=self.features, backward=self.differentiable)
        return Implementation(name=REFERENCE, op=self.name, forward=self.reference, supports=supports)
