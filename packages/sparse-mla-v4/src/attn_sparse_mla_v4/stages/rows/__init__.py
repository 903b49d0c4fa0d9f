"""Rows on their way into a cache or a product, and out of a cache."""
