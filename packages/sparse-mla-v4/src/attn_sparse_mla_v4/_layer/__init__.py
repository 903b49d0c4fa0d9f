"""A whole DeepSeek-V4 attention layer over paged state."""
