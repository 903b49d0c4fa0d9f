"""Exact selection of the highest logits."""
