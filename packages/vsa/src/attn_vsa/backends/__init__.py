"""One module per implementation of `block_sparse_attention`. Not public: call them through attn_core."""
