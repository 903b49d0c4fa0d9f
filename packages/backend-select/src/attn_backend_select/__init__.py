"""Outside backends and their ranking. Installing this package is enough: `attn_core.attention` then uses both."""
