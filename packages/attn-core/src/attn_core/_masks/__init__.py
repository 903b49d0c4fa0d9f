"""The mask types of `attention`. `attn_core.masks` exports them."""
