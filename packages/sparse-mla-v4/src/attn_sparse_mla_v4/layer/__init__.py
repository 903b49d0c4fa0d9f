"""A whole DeepSeek-V4 attention layer over paged state. It is private; `integrations.transformers` uses it."""
