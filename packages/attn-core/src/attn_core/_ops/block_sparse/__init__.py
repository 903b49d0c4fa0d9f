"""`block_sparse_attention`: each block of queries sees the key blocks that it lists."""
