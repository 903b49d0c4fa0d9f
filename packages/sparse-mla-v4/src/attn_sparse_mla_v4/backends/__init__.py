"""One module per implementation of `sparse_mla`. Not public: call them through attn_core."""
