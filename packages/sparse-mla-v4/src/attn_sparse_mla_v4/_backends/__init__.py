"""Launchers of this package's kernels."""
