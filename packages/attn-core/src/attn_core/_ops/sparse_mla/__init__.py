"""The `sparse_mla` op: latent attention over the cache rows that each query selects."""
