"""`insert_rows`, `gather_rows` and `gather_index_keys`: rows into and out of a paged cache."""
