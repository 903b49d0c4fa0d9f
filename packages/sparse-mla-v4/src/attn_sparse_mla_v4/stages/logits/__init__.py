"""The scores by which the indexer chooses entries."""
