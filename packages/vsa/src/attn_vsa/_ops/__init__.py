"""The three steps of Video Sparse Attention: pool, select and attend."""
