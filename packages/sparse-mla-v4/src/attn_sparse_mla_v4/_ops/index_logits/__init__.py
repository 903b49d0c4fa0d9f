"""`index_logits`: the indexer's scores."""
