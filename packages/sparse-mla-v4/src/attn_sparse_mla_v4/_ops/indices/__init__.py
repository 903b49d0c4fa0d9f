"""`entry_slots` and `combine_indices`: from a selection to the indices of `sparse_mla`."""
