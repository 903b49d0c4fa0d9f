"""Pools tokens into entries."""
