"""`attn demo`. Not public."""
