"""For a plugin that has rules about other libraries, or ranks backends by what it has measured."""

from attn_core._dispatch.choice import forget_choices
from attn_core._dispatch.details import Details
from attn_core._dispatch.discovery import registry
from attn_core._dispatch.errors import warn_once
from attn_core._dispatch.libraries import Versions, versions_of
from attn_core._dispatch.resolution import Explanation
from attn_core._dispatch.settings import cache_dir, pinned_backend

__all__ = [
    "Details",
    "Explanation",
    "Versions",
    "cache_dir",
    "forget_choices",
    "library_versions",
    "pinned_backend",
    "plugin_versions",
    "versions_of",
    "warn_once",
]


def library_versions() -> Versions:
    """Of the libraries that the installed backends call. A ranking receives the same."""
    return registry().versions


def plugin_versions() -> dict[str, str]:
    """By distribution, for the plugins that have loaded."""
    return dict(each.distribution.rpartition(" ")[::2] for each in registry().installed if each.plugin)
