"""`compress` and `save_state`: the compressor."""
