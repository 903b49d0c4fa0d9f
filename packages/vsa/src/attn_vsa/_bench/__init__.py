"""The suites of `attn bench`. Not public."""
