"""Helpers that FastVideo writes in Triton. Here they are PyTorch, and run on any device."""

__all__: list[str] = []
