"""`learned_topk`: the indexer's selection."""
